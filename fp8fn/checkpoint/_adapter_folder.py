"""An adapter without its base, as the folder that `peft.PeftModel.from_pretrained` loads."""

import copy
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor

from fp8fn._checks import some
from fp8fn.checkpoint._adapters import PREFIX, base_of, is_peft
from fp8fn.checkpoint._companions import local_folder
from fp8fn.checkpoint._module import aliases
from fp8fn.checkpoint._stored import stored_config


def names_in_file(module: Any) -> dict[str, str]:
    """For each key of the adapter's file, the name of that tensor in `module`."""
    import peft

    adapter = _active(module)
    blanks = {name: x.detach().to("meta") for name, x in module.state_dict().items()}
    first = {alias: name for name, group in aliases(module).items() for alias in group}
    names = {id(x): first[alias] for alias, x in blanks.items()}
    stored = peft.get_peft_model_state_dict(
        module, dict(blanks), adapter, save_embedding_layers=_is_resized(module, adapter)
    )
    if computed := [repr(key) for key, x in stored.items() if id(x) not in names]:
        raise ValueError(f"export: PEFT computes {some(computed)}. Use its save_pretrained.")
    prefix = PREFIX if base_of(module) is module else ""
    found = {prefix + key: names[id(x)] for key, x in stored.items()}
    others, kept = module.peft_config.keys() - {adapter}, set(found.values())
    trained = (name for name, x in module.named_parameters() if x.requires_grad)
    if lost := [repr(n) for n in trained if n not in kept and others.isdisjoint(n.split("."))]:
        raise ValueError(
            f"export: an adapter has no place for the trained {some(lost)}. List their modules in "
            "modules_to_save, or merge with format='hf'."
        )
    return found


def write(folder: Path, module: Any, tensors: Mapping[str, Tensor]) -> None:
    """`tensors` are under the keys of the file."""
    stored = {key: x.contiguous().to("cpu", copy=True) for key, x in tensors.items()}
    save_file(stored, folder / "adapter_model.safetensors", {"format": "pt"})
    config, cls = (
        copy.deepcopy(module.peft_config[adapter := _active(module)]),
        type(base_of(module)),
    )
    config.inference_mode, config.base_model_name_or_path = True, _base_name(module, adapter)
    mapping = {"base_model_class": cls.__name__, "parent_library": cls.__module__}
    config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else mapping)


def _active(module: Any) -> str:
    if not getattr(module, "peft_config", None):
        raise ValueError(f"export: {type(module).__name__} has no adapter. Use another format.")
    layers = (m for m in base_of(module).modules() if is_peft(m))
    active = sorted({name for m in layers for name in getattr(m, "active_adapters", ())})
    if len(active) != 1:
        raise ValueError(
            f"export: a folder holds one adapter, but the model has {some(map(repr, active))} "
            "active. Choose one with set_adapter."
        )
    return active[0]


def _base_name(module: Any, adapter: str) -> str | None:
    """A hub id, or a folder's absolute path."""
    name = module.peft_config[adapter].base_model_name_or_path or module.config.name_or_path
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name or None


def _is_resized(module: Any, adapter: str) -> bool:
    """Whether the vocabulary is not that of the base's files, so that the embeddings go along."""
    folder = local_folder(_base_name(module, adapter))
    stored = stored_config(folder) if folder else {}
    size = (stored.get("text_config") or stored).get("vocab_size")
    return size is not None and size != module.config.get_text_config().vocab_size
