"""What --model stands for: a new small model, one from Hugging Face, or that of a run."""

import json
from dataclasses import replace
from pathlib import Path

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
from fp8fn.cli.language_model import RECORD, LanguageModel
from fp8fn.cli.origin import Origin

__all__ = ["LanguageModel", "load", "pretrained", "read_config", "read_saved", "small_llama"]

BYTES_IN_SAMPLE = 160
TOKENS_IN_SAMPLE = 32


def load(name: str | None) -> LanguageModel:
    return small_llama() if name is None else pretrained(name)


def small_llama() -> LanguageModel:
    """A Llama over bytes, sized to train in about a minute on two cores."""
    config = llama_config((128, 384, 3, 4, 2, 256), bos_token_id=None, eos_token_id=None)
    vocabulary = {f"<0x{byte:02X}>": byte for byte in range(256)}
    by_bytes = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    by_bytes.decoder = tokenizers.decoders.ByteFallback()
    tokenizer = transformers.TokenizersBackend(tokenizer_object=by_bytes)
    module = weightless(config)
    return LanguageModel("a small Llama", module, tokenizer, BYTES_IN_SAMPLE, is_pretrained=False)


def pretrained(name: str) -> LanguageModel:
    """The model with this Hugging Face id or in this folder. Its own code is never run."""
    origin, config = Origin.of(name), read_config(name)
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
            return replace(source, is_pretrained=False, sample_length=BYTES_IN_SAMPLE)
        origin = Origin(**record["origin"])
        adapters = record["adapters"] and Adapters(**record["adapters"])
    module = adapters.added_to(source.module, origin.name) if adapters else source.module
    return replace(source, module=module, origin=origin, adapters=adapters)


def _build(name: str, config: transformers.PretrainedConfig) -> LanguageModel:
    with loading(name):
        module = weightless(config)
        for tower in towers(module):
            module.get_submodule(tower).requires_grad_(False)
        module.config.name_or_path = str(Path(name).resolve()) if Path(name).is_dir() else name
        module.generation_config = read_generation_config(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer files.")
    return LanguageModel(name, module, tokenizer, TOKENS_IN_SAMPLE)
