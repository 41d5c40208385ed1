"""What --model stands for: a new model, one from Hugging Face, or that of a run."""

import json
from dataclasses import replace
from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from fp8fn.checkpoint._architecture import all_configs, drop_quantization, towers, untie
from fp8fn.cli import UserError
from fp8fn.cli.adapters import Adapters
from fp8fn.cli.configs import (
    check_fp8,
    llama_config,
    loading,
    read_config,
    read_generation_config,
    weightless,
)
from fp8fn.cli.flags import names_config
from fp8fn.cli.language_model import BYTES, RECORD, LanguageModel
from fp8fn.cli.origin import Origin

__all__ = ["LanguageModel", "load", "pretrained", "read_config", "read_saved", "small_llama"]

BYTES_IN_SAMPLE = 160
TOKENS_IN_SAMPLE = 32

_CONFIGS = {"config.json", "generation_config.json"}


def load(name: str | None) -> LanguageModel:
    if name is None:
        return small_llama()
    return from_config(Path(name)) if names_config(name) else pretrained(name)


def small_llama() -> LanguageModel:
    """A Llama over bytes, sized to train in about a minute on two cores."""
    config = llama_config((128, 384, 3, 4, 2, 256), bos_token_id=None, eos_token_id=None)
    return _as_new(LanguageModel("a small Llama", weightless(config), _byte_tokenizer()))


def from_config(file: Path) -> LanguageModel:
    """A new model, with the tokenizer in the folder of its config or else over bytes."""
    if not file.is_file():
        raise UserError(f"cannot load the model {str(file)!r}: there is no such file.")
    config, folder = read_config(str(file)), file.absolute().parent
    drop_quantization(config)
    if any((folder / name).is_file() for name in ("tokenizer.json", "tokenizer_config.json")):
        tokenizer, note = _read_tokenizer(str(folder)), f"the tokenizer in {folder}"
    elif (size := getattr(config.get_text_config(), "vocab_size", None)) == len(BYTES):
        tokenizer, note = _byte_tokenizer(), "bytes as tokens"
    else:
        raise UserError(
            f"{file} has a vocab_size of {size}, and no tokenizer beside it. Put one there, or "
            f"set vocab_size to {len(BYTES)} to train on bytes."
        )
    notes = [f"The model began with random weights, and has {note}."]
    return _as_new(LanguageModel(str(file), _module(str(file), config), tokenizer, notes=notes))


def pretrained(name: str) -> LanguageModel:
    """The model with this Hugging Face id or in this folder. Its own code is never run."""
    origin, config = Origin.of(name), read_config(name)
    if origin.is_local and {file.name for file in Path(name).iterdir()} <= _CONFIGS:
        raise UserError(
            f"{name} has only a config. For a new model, give --model {Path(name, 'config.json')}."
        )
    if quantization := drop_quantization(config):
        check_fp8(name, quantization)
    source, notes = _build(name, config), []
    if origin.stores_own_head(source.module):
        untie(config)
        source = _build(name, config)
        notes.append(f"{name} stores a head of its own, so it is not tied to the embedding.")
    if type(source.config) is not type(config):
        parts = [key.removesuffix("_config") for key in config.sub_configs if key != "text_config"]
        notes.append(
            f"Only the language model of {name} is trained and exported. Its other parts "
            f"({', '.join(parts)}) are left out, so load an export with AutoModelForCausalLM."
        )
    if frozen := towers(source.module):
        notes.append(f"Frozen, since text does not pass through them: {', '.join(frozen)}")
    dtype = next((x.dtype for x in all_configs(config) if isinstance(x.dtype, torch.dtype)), None)
    dtype = dtype or origin.dtype()
    return replace(source, origin=origin, dtype=dtype, quantization=quantization, notes=notes)


def read_saved(folder: Path) -> LanguageModel:
    """What `LanguageModel.save` wrote. Nothing is read from the model's origin."""
    name = str(folder.absolute())
    if not folder.is_dir():
        raise UserError(f"{name} is missing. It holds the run's config and tokenizer.")
    source = _build(name, read_config(name))
    if not (folder / RECORD).exists():  # a run of version 1
        return source
    with loading(name):
        record = json.loads((folder / RECORD).read_bytes())
        dtype = getattr(torch, record["dtype"])
        source = replace(source, name=record["name"], dtype=dtype, notes=record["notes"])
        if record["origin"] is None:
            return _as_new(source)
        origin = Origin(**record["origin"])
        adapters = record["adapters"] and Adapters(**record["adapters"])
    module = adapters.added_to(source.module, origin.name) if adapters else source.module
    return replace(source, module=module, origin=origin, adapters=adapters)


def _as_new(source: LanguageModel) -> LanguageModel:
    source = replace(source, is_pretrained=False)
    return replace(
        source, sample_length=BYTES_IN_SAMPLE if source.reads_bytes else TOKENS_IN_SAMPLE
    )


def _build(name: str, config: transformers.PretrainedConfig) -> LanguageModel:
    module = _module(name, config)
    with loading(name):
        module.config.name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
        module.generation_config = read_generation_config(name)
    return LanguageModel(name, module, _read_tokenizer(name), TOKENS_IN_SAMPLE)


def _module(name: str, config: transformers.PretrainedConfig) -> Any:
    with loading(name):
        module = weightless(config)
        for tower in towers(module):
            module.get_submodule(tower).requires_grad_(False)
    return module


def _read_tokenizer(name: str) -> Any:
    with loading(name):
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer files.")
    return tokenizer


def _byte_tokenizer() -> Any:
    by_bytes = tokenizers.Tokenizer(tokenizers.models.BPE(BYTES, [], byte_fallback=True))
    by_bytes.decoder = tokenizers.decoders.ByteFallback()
    return transformers.TokenizersBackend(tokenizer_object=by_bytes)
