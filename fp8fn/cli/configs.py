"""A model's config: reading it, building from it, and comparing it. No model's own code is run."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from fp8fn.checkpoint._architecture import without_hub_kernels
from fp8fn.cli import UserError

# What may differ between two copies of one model's config.
_INCIDENTAL = (
    *("_name_or_path", "architectures", "dtype", "transformers_version", "transformers_weights"),
    "use_cache",
)


def read_config(name: str, **options: Any) -> Any:
    """From a hub id, a folder or a config.json. It names no kernel that the hub would supply."""
    if (Path(name) / "adapter_config.json").is_file():
        raise UserError(
            f"{name} holds an adapter, not a whole model. Merge it into its base first."
        )
    with loading(name):
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False, **options)
    return without_hub_kernels(config)


def read_generation_config(name: str) -> Any:
    """As transformers reads it: an older model has these settings in its config.json."""
    read = transformers.GenerationConfig.from_pretrained
    try:
        return read(name)
    except OSError:
        return read(name, config_file_name="config.json", _from_model_config=True)


def llama_config(sizes: tuple[int, ...], **options: Any) -> Any:
    """From the width, the hidden width, blocks, heads, key-value heads and the vocabulary."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    options |= dict(zip((*names, "num_key_value_heads", "vocab_size"), sizes, strict=True))
    return transformers.LlamaConfig(max_position_embeddings=2**20, **options)


def weightless(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            without_hub_kernels(config), dtype=dtype, trust_remote_code=False
        )


def settings(config: Any) -> dict[str, Any]:
    """As JSON values, those that make the model what it is. A sub-config's have dotted keys."""
    found: dict[str, Any] = {}
    for key, value in json.loads(json.dumps(config.to_dict())).items():
        if isinstance(part := vars(config).get(key), transformers.PretrainedConfig):
            found |= {f"{key}.{inner}": x for inner, x in settings(part).items()}
        elif key not in _INCIDENTAL:
            found[key] = value
    return found


def check_fp8(name: str, quantization: dict[str, Any]) -> None:
    """A `quantization_config` must be for one of the two layouts that `export` writes."""
    method = quantization.get("quant_method", "bitsandbytes")  # which once went unnamed
    if method == "compressed-tensors":
        kinds = _weight_kinds(quantization)
        read = {("float", 8, strategy) for strategy in ("tensor", "channel", "block")}
        others = [f"{kind}{bits} by {strategy}" for kind, bits, strategy in kinds - read]
        others += ["transforms"] if quantization.get("transform_config") else []
        if not others:
            return
        method = f"{method} ({', '.join(sorted(others))})"
    if method != "fp8":
        raise UserError(
            f"{name} is quantized with {method}. Training needs its weights in high precision, or "
            "in FP8 with a scale for each tensor, row or tile."
        )


def recipe_of_scales(quantization: dict[str, Any]) -> str | None:
    """The recipe that gives weights the scales which they have in FP8 files, if one does."""
    strategies = {strategy for _, _, strategy in _weight_kinds(quantization)}
    if strategies == {"block"} or quantization.get("weight_block_size"):
        return "blockwise_exact"
    return "rowwise_exact" if strategies == {"channel"} else None


def _weight_kinds(quantization: dict[str, Any]) -> set[tuple[Any, Any, Any]]:
    """The type, bits and strategy of the weights in each of compressed-tensors' groups."""
    groups = (quantization.get("config_groups") or {}).values()
    weights = [group.get("weights") or {} for group in groups]
    return {(x.get("type"), x.get("num_bits"), x.get("strategy")) for x in weights}


@contextlib.contextmanager
def loading(name: str) -> Iterator[None]:
    """Around calls that read a model, whose errors are then the user's."""
    transformers.logging.set_verbosity_error()
    try:
        yield
    except (UserError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # the hub, the formats and each architecture have their own kinds
        reason = " ".join(line.strip() for line in str(error).strip().splitlines()[:2])[:400]
        reason = reason or type(error).__name__
        if "trust_remote_code" in str(error):
            reason = "it needs code of its own, which fp8fn never runs."
        raise UserError(f"cannot load the model {name!r}: {reason}") from None
