"""The language model to train: what it is, its first parameters, and its record in a run."""

import json
import math
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn import checkpoint
from fp8fn._checks import some
from fp8fn.checkpoint import _architecture, _companions, _merge
from fp8fn.checkpoint._adapters import base_of
from fp8fn.checkpoint._module import Sharder
from fp8fn.checkpoint._pretrained import fill, read_stored
from fp8fn.cli import UserError, as_user_error, configs
from fp8fn.cli.adapters import Adapters, choose_targets
from fp8fn.cli.origin import Origin

RECORD = "fp8fn-model.json"
BYTES = {f"<0x{byte:02X}>": byte for byte in range(256)}  # as a vocabulary

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class LanguageModel:
    """A transformers model in fp32 without weights, or a PeftModel around one, and its tokenizer.

    Attributes:
        origin: where its pretrained weights are.
        dtype: the one that transformers would load those in.
        quantization: the `quantization_config` of files in FP8.
        notes: what a user should know about it before training.
    """

    name: str
    module: Any
    tokenizer: Any
    sample_length: int = 0
    is_pretrained: bool = True
    origin: Origin | None = None
    dtype: torch.dtype = torch.float32
    quantization: dict[str, Any] | None = None
    notes: list[str] = field(default_factory=list)
    adapters: Adapters | None = None

    def __str__(self) -> str:
        total = sum(x.numel() for x in self.module.parameters())
        trained = sum(x.numel() for x in self.module.parameters() if x.requires_grad)
        if self.adapters is None:
            return f"{self.name}, {total:,} parameters"
        return f"{self.name}, {total - trained:,} frozen parameters and {trained:,} in adapters"

    def with_adapters(
        self, rank: int, alpha: float, targets: Sequence[str] | None
    ) -> "LanguageModel":
        """With a frozen base, and LoRA on the layers with these names or that these globs match."""
        if self.origin is None:
            raise UserError(f"--lora needs a pretrained --model, and {self.name} is new.")
        if rank < 1 or not 0 < alpha < math.inf:
            raise UserError(f"LoRA's rank and alpha must be positive, not {rank} and {alpha}.")
        adapters = Adapters(rank, float(alpha), choose_targets(self.module, targets))
        module = adapters.added_to(self.module, self.origin.name)
        return replace(self, module=module, adapters=adapters, origin=self.origin.pinned())

    def with_base_at(self, name: str) -> "LanguageModel":
        """With its adapters' base in another place. A hub's is checked only once it is read."""
        assert self.adapters is not None
        assert self.origin is not None
        origin = Origin.of(name)._replace(fingerprint=self.origin.fingerprint)
        if origin.is_local:
            origin.check()
        module = self.adapters.added_to(_merge.unwrapped(self.module), origin.name)
        return replace(self, module=module, origin=origin)

    def init(
        self,
        seed: int,
        specs: Any = None,
        mesh: Any = None,
        *,
        dtype: torch.dtype = torch.float32,
        dither: bool = False,
        quantize: Any = None,
    ) -> tuple[dict[str, Any], Tensors]:
        """The initial parameters, on a mesh this rank's shards of them, and the buffers.

        They are in `dtype`, but for the frozen base of adapters. That is `Quantized` in the FP8
        layers of the model `quantize`, and otherwise bf16 if it was stored so, or else fp32.
        """
        if not self.is_pretrained:
            params, buffers = checkpoint.from_seed(self.module, seed, specs, mesh)
            return {name: param.to(dtype) for name, param in params.items()}, buffers
        if self.origin is None:
            raise UserError(f"{self.name} does not say where its first weights came from.")
        casts = {} if quantize is None else quantize._frozen_casts()
        with configs.loading(self.name):
            entries, unused = self.origin.entries(self.module)
            if unused:
                text = f"these tensors of {self.name} are left out: {some(map(repr, unused))}."
                warnings.warn(text, stacklevel=2)

            def frozen(name: str) -> torch.dtype:
                narrow = name not in casts and entries[name][0].dtype == "BF16"
                return torch.bfloat16 if narrow else torch.float32

            saved = self.weights(dtype)["params"]
            dtypes = {
                n: dtype if n in saved else frozen(n) for n, _ in self.module.named_parameters()
            }
            sharder = Sharder("from_pretrained", self.module, specs, mesh)
            return fill(sharder, entries, dtypes, dither=dither, quantize=quantize, seed=seed)

    def takes_dither(self, recipe: str) -> bool:
        """The dither of FP8 files rounds away under their own scales. To others it is noise."""
        if self.quantization:
            return recipe == configs.recipe_of_scales(self.quantization)
        return recipe != "none"

    def stored_base(self) -> dict[str, Any]:
        """The frozen parameters as the origin's files hold them."""
        assert self.origin is not None
        frozen = [name for name, x in self.module.named_parameters() if not x.requires_grad]
        with configs.loading(self.origin.name):
            entries, _ = self.origin.entries(self.module)
            return {name: read_stored(name, entries[name], torch.float32) for name in frozen}

    def save(self, folder: Path) -> None:
        """Write all that an export needs but the weights, for `models.read_saved`."""
        with as_user_error(f"{self.name} could not be exported after training. "):
            _architecture.as_loaded(_merge.unwrapped(self.module))
        if self.origin is not None:
            self.origin.fetch_companions()
        self.config.save_pretrained(folder)
        _companions.write(folder, base_of(self.module), self.tokenizer)
        record = {
            "name": self.name,
            "origin": self.origin and self.origin._asdict(),
            "dtype": str(self.dtype).removeprefix("torch."),
            "notes": self.notes,
            "adapters": self.adapters and self.adapters._asdict(),
        }
        (folder / RECORD).write_text(json.dumps(record, indent=2) + "\n")

    def identity(self) -> dict[str, object]:
        """What must not differ between the ranks of a job, or when a run is resumed."""
        rank, alpha, targets = self.adapters or (None, None, None)
        return {f"the model's {key}": x for key, x in configs.settings(self.config).items()} | {
            "the adapters' rank": rank,
            "the adapters' alpha": alpha,
            "the list of the adapters' targets": targets,
            "the fingerprint of the base's weights": self.origin and self.origin.fingerprint,
        }

    def decode(self, tokens: list[int]) -> str:
        if not self.reads_bytes:
            return self.tokenizer.decode(tokens)
        return bytes(tokens).decode(errors="replace")  # the tokenizer gives up on one bad byte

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
        """What a checkpoint holds, without values. It leaves out the frozen base of adapters."""
        params = {
            name: x.detach().to(dtype)
            for name, x in self.module.named_parameters()
            if x.requires_grad or self.adapters is None
        }
        return {"params": params, "buffers": self.persistent(dict(self.module.named_buffers()))}

    @property
    def config(self) -> Any:
        return base_of(self.module).config

    @property
    def reads_bytes(self) -> bool:
        """Whether it is a new model that came without a tokenizer."""
        return not self.is_pretrained and self.tokenizer.get_vocab() == BYTES

    @property
    def context(self) -> int | None:
        """The most tokens that the model takes at once, if it says."""
        limit = getattr(self.config.get_text_config(), "max_position_embeddings", None)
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
