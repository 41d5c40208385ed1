"""What the sequence-parallel layers of a model do under `overlap=True`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._layers.weights import Weight
from fp8fn._model.context import mix_in
from fp8fn._model.huggingface.adapters import adapter_modules
from fp8fn.kernels.cast.specs import Casts
from fp8fn.parallel._comm.mesh import Axis, resized
from fp8fn.parallel._linear.layers import overlapped_columns
from fp8fn.parallel._linear.overlap import can_overlap
from fp8fn.parallel._linear.route import overlapping
from fp8fn.parallel._model.mixins import GatherInput, OnMesh, ShardedLinear, sharded_layers


class Overlapped(ShardedLinear):
    @property
    def fp8_length(self) -> int:
        assert self.fp8_context.sequence is not None
        return self.fp8_context.sequence.shape[0]

    def fp8_weight(self) -> Weight:
        return overlapping(super().fp8_weight(), self.fp8_length)


class OverlappedColumn(Overlapped):
    """It gathers its tokens itself. The first of several siblings to be called runs them all."""

    fp8_siblings: tuple[
        "OverlappedColumn", ...
    ]  # during the call of a module that gathers for them
    fp8_result: Tensor | None

    def forward(self, input: Tensor) -> Tensor:
        x = self._own(input)
        if self.fp8_result is None:
            recipe = self.fp8_config.recipe
            alike = [m for m in self.fp8_siblings or (self,) if m.fp8_config.recipe == recipe]
            weights = [layer.fp8_weight() for layer in alike]
            results = overlapped_columns(x, weights, self.fp8_length)
            for layer, result in zip(alike, results, strict=True):
                layer.fp8_result = result
        y, self.fp8_result, bias = self.fp8_result, None, self.fp8_bias()
        assert y is not None
        return y if bias is None else y + bias.to(y.dtype)

    def fp8_input(self, x: Tensor, readers: Sequence[Weight]) -> tuple[Tensor, Casts | None]:
        if self.fp8_siblings and self.fp8_gathered is None:  # for that module to read its shape
            shape = resized(x.shape, x.ndim - 2, self.fp8_length)
            return x.new_full((), torch.nan).expand(shape), None
        return self._own(x), None

    def _own(self, x: Tensor) -> Tensor:
        return x if self.fp8_gathered and x is self.fp8_gathered[2] else self.fp8_own_tokens(x)


class OverlappedGather(OnMesh):
    """Around `GatherInput`, which then sends nothing."""

    fp8_columns: tuple[OverlappedColumn, ...]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            for layer in self.fp8_columns:
                layer.fp8_siblings = self.fp8_columns
            return super().forward(*args, **kwargs)
        finally:
            for layer in self.fp8_columns:
                layer.fp8_siblings, layer.fp8_result = (), None


def has_transfers(tp: Axis, sequence_parallel: bool) -> bool:
    """Whether there is anything to overlap. Raises if "tp" sends only sums, which cannot be."""
    if tp.size > 1 and not sequence_parallel:
        raise ValueError(
            "parallelize: overlap hides the transfers of sequence parallelism, but this model's "
            "plan has no 'split'. Leave overlap out."
        )
    return tp.size > 1


def overlap_layers(copy: nn.Module) -> None:
    """Call it after `shard_modules`. An adapter's tokens are too narrow to be worth the steps."""
    adapters = adapter_modules(copy)
    layers = [
        layer
        for layer in sharded_layers(copy).values()
        if layer.fp8_mesh.sequence_parallel and can_overlap(layer.fp8_config.recipe)
        if layer not in adapters
    ]
    for module in [m for m in copy.modules() if isinstance(m, GatherInput)]:
        if all(layer in layers for layer in module.fp8_columns):
            mix_in(module, OverlappedGather)
        else:
            layers = [layer for layer in layers if layer not in module.fp8_columns]
    for layer in layers:
        if layer.fp8_mesh.style == "column":
            mix_in(layer, OverlappedColumn, fp8_siblings=(), fp8_result=None)
        elif layer.fp8_mesh.style == "row":
            mix_in(layer, Overlapped)
