"""The language model to train: a new small one, or one from Hugging Face."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from fp8fn.cli import UserError

BYTES_IN_SAMPLE = 160
TOKENS_IN_SAMPLE = 32


@dataclass(frozen=True)
class LanguageModel:
    """A transformers model in fp32 with its tokenizer. `encode` ends a text with a separator."""

    name: str
    module: Any
    encode: Callable[[str], list[int]]
    decode: Callable[[list[int]], str]
    sample_length: int

    def tokenize(self, documents: list[str]) -> Tensor:
        """The documents as one stream of tokens."""
        tokens = torch.tensor(
            [t for text in documents for t in self.encode(text)], dtype=torch.long
        )
        vocabulary = self.module.get_input_embeddings().num_embeddings
        if len(tokens) and tokens.max() >= vocabulary:
            raise UserError(
                f"the tokenizer of {self.name} gives the token {int(tokens.max())}, but the model "
                f"has only {vocabulary}."
            )
        return tokens

    @property
    def context(self) -> int | None:
        """The most tokens that the model takes at once, if it says."""
        limit = getattr(self.module.config, "max_position_embeddings", None)
        return limit if limit and limit > 0 else None

    @property
    def head(self) -> list[str]:
        """The name of the layer that gives the logits, if there is one."""
        head = self.module.get_output_embeddings()
        return [name for name, layer in self.module.named_modules() if layer is head]

    @property
    def blocks(self) -> list[str]:
        """The names of the lists that hold the model's blocks."""
        return [name for name, m in self.module.named_modules() if isinstance(m, nn.ModuleList)]


def small_llama() -> LanguageModel:
    """A Llama over bytes with random weights, sized to train in about a minute on two cores."""
    config = transformers.LlamaConfig(
        vocab_size=256,
        hidden_size=128,
        intermediate_size=384,
        num_hidden_layers=3,
        num_attention_heads=4,
        num_key_value_heads=2,
        max_position_embeddings=2**20,
        bos_token_id=None,
        eos_token_id=None,
    )
    return LanguageModel(
        "a small Llama",
        transformers.LlamaForCausalLM(config),
        encode=lambda text: list(f"{text}\n".encode()),
        decode=lambda tokens: bytes(tokens).decode(errors="replace"),
        sample_length=BYTES_IN_SAMPLE,
    )


def pretrained(name: str) -> LanguageModel:
    """The model with this Hugging Face id or in this folder. Its own code is never run."""
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UserError(f"cannot load the model {name!r}: there is no such folder.")
    transformers.logging.set_verbosity_error()
    try:
        module, loading = transformers.AutoModelForCausalLM.from_pretrained(
            name,
            dtype=torch.float32,
            trust_remote_code=False,
            use_kernels=False,  # they are code from the hub too
            output_loading_info=True,
        )
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    except Exception as error:  # the hub, the formats and each architecture have their own kinds
        raise UserError(f"cannot load the model {name!r}: {_reason(error)}") from None
    if missing := sorted(loading["missing_keys"]):
        raise UserError(f"{name} lacks {len(missing)} of its weights, such as {missing[0]}.")
    if getattr(module.config, "quantization_config", None):
        raise UserError(f"{name} is quantized. Training needs the high-precision weights.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer files.")
    if not _is_causal(module):
        raise UserError(f"{name} sees later tokens, so it cannot learn to predict the next one.")

    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return LanguageModel(
        name,
        module,
        encode=lambda text: tokenizer(text, add_special_tokens=False)["input_ids"] + end,
        decode=tokenizer.decode,
        sample_length=TOKENS_IN_SAMPLE,
    )


def _reason(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which fp8fn never runs."
    return str(error).strip().partition("\n")[0][:300] or type(error).__name__


@torch.no_grad()
def _is_causal(module: Any) -> bool:
    first, second = module(torch.tensor([[1, 2], [1, 3]]), use_cache=False).logits[:, 0]
    return torch.allclose(first, second, rtol=1e-3, atol=1e-3, equal_nan=True)
