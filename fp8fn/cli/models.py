"""The language model to train, on the meta device: a new small one, or one from Hugging Face."""

import contextlib
import copy
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import huggingface_hub
import tokenizers
import torch
import transformers
from torch import Tensor, nn

from fp8fn import checkpoint, parallel
from fp8fn._model.dither import dithered
from fp8fn._model.linear import linear_weights
from fp8fn.cli import UserError
from fp8fn.cli.batches import Batches
from fp8fn.cli.documents import builtin_documents, read_documents

BYTES_IN_SAMPLE = 160
TOKENS_IN_SAMPLE = 32

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class LanguageModel:
    """A transformers model in fp32 without weights, and its tokenizer."""

    name: str
    module: Any
    tokenizer: Any
    sample_length: int = 0
    is_pretrained: bool = True

    def __str__(self) -> str:
        return f"{self.name}, {self.module.num_parameters():,} parameters"

    def read_batches(self, data: Path | None, **options: int) -> Batches:
        """What --data stands for, in this model's tokens. `options` are those of `Batches`."""
        self.check_length(options["seq_len"])
        documents = self.tokenize(builtin_documents() if data is None else read_documents(data))
        return Batches(documents, str(data or "the built-in text"), **options)

    def tokenize(self, documents: list[str]) -> list[list[int]]:
        """Each document's tokens, after any that the tokenizer puts first, and one for its end."""
        end = self.tokenizer.eos_token_id
        texts = [f"{text}\n" for text in documents] if end is None else documents
        encoded = self.tokenizer(texts, add_special_tokens=False)["input_ids"] if texts else []
        start = self.tokenizer("a")["input_ids"][:1]
        start = start if start == [self.tokenizer.bos_token_id] else []
        encoded = [start + tokens + ([] if end is None else [end]) for tokens in encoded]
        vocabulary = self.module.get_input_embeddings().num_embeddings
        largest = max((max(tokens, default=0) for tokens in encoded), default=0)
        if largest >= vocabulary:
            raise UserError(
                f"the tokenizer of {self.name} gives the token {largest}, but the model has only "
                f"{vocabulary}."
            )
        return encoded

    def decode(self, tokens: list[int]) -> str:
        if self.is_pretrained:
            return self.tokenizer.decode(tokens)
        return bytes(tokens).decode(errors="replace")  # the tokenizer gives up on one bad byte

    def init(
        self,
        seed: int,
        specs: Any = None,
        mesh: Any = None,
        *,
        dtype: torch.dtype = torch.float32,
        dither: bool = False,
    ) -> tuple[Tensors, Tensors]:
        """The initial parameters, on a mesh this rank's shards of them, and the buffers."""
        if not self.is_pretrained:
            params, buffers = checkpoint.from_seed(self.module, seed, specs, mesh)
            return {name: param.to(dtype) for name, param in params.items()}, buffers
        module = copy.deepcopy(self.module)
        for param in module.parameters():  # buffers stay as they are
            param.data = param.data.to(dtype)
        with _loading(self.name):
            folder = self.name
            if not Path(folder).is_dir():
                wanted = ["model*.safetensors", "model.safetensors.index.json"]
                folder = huggingface_hub.snapshot_download(self.name, allow_patterns=wanted)
            with contextlib.suppress(FileNotFoundError, NotImplementedError):
                return checkpoint.from_pretrained(module, folder, specs, mesh, dither=dither)
            # The files are in a layout that only transformers can read, and it reads them whole.
            full, loading = transformers.AutoModelForCausalLM.from_pretrained(
                self.name,
                dtype=torch.float32,
                trust_remote_code=False,
                use_kernels=False,  # they are code from the hub too
                output_loading_info=True,
            )
        if missing := sorted(loading["missing_keys"]):
            raise UserError(
                f"{self.name} lacks {len(missing)} of its weights, such as {missing[0]}."
            )
        params = {name: param.detach().to(dtype) for name, param in full.named_parameters()}
        for name in linear_weights(full) if dither else ():
            params[name].copy_(dithered(name, params[name]))
        shards = params if mesh is None else parallel.shard(params, specs, mesh)
        return shards, dict(full.named_buffers())

    def check_length(self, seq_len: int) -> None:
        if self.context and seq_len > self.context:
            raise UserError(
                f"--seq-len is {seq_len}, but {self.name} takes at most {self.context}."
            )

    def persistent(self, buffers: Tensors) -> Tensors:
        """The buffers that belong in a checkpoint."""
        stored = self.module.state_dict()
        return {name: buffer for name, buffer in buffers.items() if name in stored}

    def weights(self, dtype: torch.dtype) -> dict[str, Any]:
        """The parameters, in `dtype`, and the buffers that a checkpoint holds, without values."""
        params = {name: param.detach().to(dtype) for name, param in self.module.named_parameters()}
        return {"params": params, "buffers": self.persistent(dict(self.module.named_buffers()))}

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


def load(name: str | None) -> LanguageModel:
    """What --model stands for."""
    return small_llama() if name is None else pretrained(name)


def llama_config(sizes: tuple[int, ...], **options: Any) -> Any:
    """From the width, the hidden width, blocks, heads, key-value heads and the vocabulary."""
    names = ("hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    options |= dict(zip((*names, "num_key_value_heads", "vocab_size"), sizes, strict=True))
    return transformers.LlamaConfig(max_position_embeddings=2**20, **options)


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
    if not Path(name).is_dir() and (name.startswith((".", "/", "~")) or name.count("/") > 1):
        raise UserError(f"cannot load the model {name!r}: there is no such folder.")
    config = read_config(name)
    with _loading(name):
        module = weightless(config)
        with contextlib.suppress(OSError):  # not every model has one
            module.generation_config = transformers.GenerationConfig.from_pretrained(name)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=False)
    if getattr(config, "quantization_config", None):
        raise UserError(f"{name} is quantized. Training needs the high-precision weights.")
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UserError(f"{name} has no tokenizer files.")
    return LanguageModel(name, module, tokenizer, TOKENS_IN_SAMPLE)


def read_config(name: str) -> Any:
    with _loading(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)


def weightless(config: Any, dtype: torch.dtype = torch.float32) -> Any:
    with torch.device("meta"):
        return transformers.AutoModelForCausalLM.from_config(
            config, dtype=dtype, trust_remote_code=False
        )


@contextlib.contextmanager
def _loading(name: str) -> Iterator[None]:
    transformers.logging.set_verbosity_error()
    try:
        yield
    except Exception as error:  # the hub, the formats and each architecture have their own kinds
        reason = " ".join(line.strip() for line in str(error).strip().splitlines()[:2])[:400]
        reason = reason or type(error).__name__
        if "trust_remote_code" in str(error):
            reason = "it needs code of its own, which fp8fn never runs."
        raise UserError(f"cannot load the model {name!r}: {reason}") from None
