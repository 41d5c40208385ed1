"""What converted modules do on a mesh.

Values in flight, such as a prefetched weight, wait on the modules, which are one call's own.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8fn._layers.weights import Weight
from fp8fn._model.context import Converted, LayerInputs
from fp8fn._model.huggingface.loss import Head
from fp8fn._model.linear import Fp8Linear
from fp8fn._quantized import Quantized, extents, refined
from fp8fn.kernels.cast.specs import Casts
from fp8fn.parallel._comm.collectives import gather_over, sum_over
from fp8fn.parallel._comm.mesh import Axis, span
from fp8fn.parallel._linear.layers import gather_input
from fp8fn.parallel._linear.prefetch import finish_gather, start_gather
from fp8fn.parallel._linear.route import Sharded, sharded
from fp8fn.parallel._plan.assignment import Spans, with_first
from fp8fn.parallel._sharding.parts import take
from fp8fn.parallel._sharding.reductions import local_index

SHARD = "fp8_shard_{}"  # the name under which a module holds its shard of a parameter
_CHANGED = (
    "apply: a module in the style 'gather' must hand its input unchanged to its column layers. "
    "Leave that style out, and each layer gathers for itself."
)


class MeshConfig(NamedTuple):
    """How one module is laid out.

    Attributes:
        sequence_parallel: whether its input, or a row layer's result, is a shard of the tokens.
        style: its style in the plan, or "".
        shards: for each parameter that FSDP shards, the dim and that dim's whole size.
        rows: the rows of its weight that this rank uses, for an embedding or for heads that ranks
            share.
        slices: for each parameter with entries for each head, the dim and this rank's entries.
    """

    dp: Axis
    tp: Axis
    sequence_parallel: bool
    style: str
    shards: dict[str, tuple[int, int]]
    rows: Spans | None
    slices: dict[str, tuple[int, Spans]]


class OnMesh(Converted):
    fp8_mesh: MeshConfig


@functools.cache
def gathering(name: str) -> type[OnMesh]:
    """A mixin under which reading the parameter `name` gathers it, and takes this rank's heads."""

    def gathered(self: OnMesh) -> Tensor:
        shard, mesh = getattr(self, SHARD.format(name)), self.fp8_mesh
        if name in mesh.shards or name not in mesh.slices:
            shard = gather_over(shard, mesh.dp, *mesh.shards.get(name, (0, None)))
        return take(shard, *mesh.slices[name]) if name in mesh.slices else shard

    return type("Gathering", (OnMesh,), {name: property(gathered)})


class ShardedLinear(Fp8Linear, OnMesh):
    """A linear layer with a shard of its weight. It gathers whatever was not gathered for it."""

    fp8_weight_name = SHARD.format("weight")
    fp8_shard_weight: Tensor
    # No class defaults: Dynamo would compile again once its first call had set them on the module.
    fp8_prefetched: Tensor | None
    fp8_gathered: tuple[Tensor, Casts | None, Tensor] | None  # all tokens, casts, this rank's

    def fp8_weight(self) -> Weight:
        return self.sharded_weight(self.fp8_shard_weight, self.fp8_inputs)

    def sharded_weight(self, values: Tensor, inputs: LayerInputs) -> Weight:
        config, mesh = self.fp8_config, self.fp8_mesh
        shard: Tensor | Quantized
        if inputs.stored is None:
            shard = self._own_rows(values.mT if config.transposed else values)
        else:
            shard = inputs.stored if mesh.rows is None else _rows_of(inputs.stored, mesh.rows)
        style = mesh.style if mesh.style in ("column", "row") else ""
        dim, scatter = int(style == "column"), style == "row" and mesh.sequence_parallel
        size = mesh.shards["weight"][1] if mesh.shards else shard.shape[dim]
        ahead = inputs.amaxes, self.fp8_prefetched
        source = Sharded(mesh.dp, dim, size, mesh.tp, style, scatter, *ahead)
        return sharded(shard, source, config.recipe, inputs.bins)

    def fp8_bias(self) -> Tensor | None:
        return None if (bias := self.bias) is None else self._own_rows(bias)

    def _own_rows(self, x: Tensor) -> Tensor:
        return x if self.fp8_mesh.rows is None else take(x, 0, self.fp8_mesh.rows)

    def fp8_input(self, x: Tensor, readers: Sequence[Weight]) -> tuple[Tensor, Casts | None]:
        if self.fp8_gathered is not None:
            whole, casts, own = self.fp8_gathered
            x = whole if x is own else x
            if casts and x is not whole:
                raise ValueError(_CHANGED)
            return x, casts
        mesh, sequence = self.fp8_mesh, self.fp8_context.sequence
        if mesh.style != "column" or sequence is None or not mesh.sequence_parallel:
            return x, None
        return gather_input(x, readers, sequence.shape[0])

    def fp8_own_tokens(self, x: Tensor) -> Tensor:
        if self.fp8_gathered is None:
            return x
        whole, _, own = self.fp8_gathered
        if x is not whole:
            raise ValueError(_CHANGED)
        return own


class GatheredLora(OnMesh):
    """LoRA within a module that gathers its input, perhaps as a stand-in that holds no values.

    A multiplies this rank's tokens, and B, as a column layer, gathers that narrow result.
    """

    base_layer: ShardedLinear

    def forward(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return super().forward(self.base_layer.fp8_own_tokens(x), *args, **kwargs)


class FsdpUnit(OnMesh):
    """Waits for one gather of its layers' weights, and starts the next unit's before it runs."""

    fp8_layers: tuple[ShardedLinear, ...]
    fp8_next: "tuple[FsdpUnit] | tuple[()]"
    fp8_pending: Tensor | None

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        # A head that is to take the loss gathers its weight in another way.
        takes_loss = self.fp8_context.head is not None
        later = [unit for unit in self.fp8_next if not (takes_loss and isinstance(unit, Head))]
        started = [unit.prefetch(inputs[0] if inputs else None) for unit in (self, *later)]
        self.receive(*started)
        try:
            return super().forward(*args, **kwargs)
        finally:
            self.release()

    def prefetch(self, earlier: Tensor | None) -> Tensor:
        if self.fp8_pending is None:
            self.fp8_pending = start_gather(_weights(self.fp8_layers), earlier)
        return self.fp8_pending

    def receive(self, pending: Tensor, following: Tensor | None = None) -> None:
        self.fp8_pending = None
        parts = finish_gather(pending, _weights(self.fp8_layers), following)
        for layer, part in zip(self.fp8_layers, parts, strict=True):
            layer.fp8_prefetched = part

    def release(self) -> None:
        for layer in self.fp8_layers:
            layer.fp8_prefetched = None


class FsdpRoot(OnMesh):
    """Collects the gather of a unit that was then not called."""

    fp8_units: tuple[FsdpUnit, ...]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().forward(*args, **kwargs)
        finally:
            for unit in self.fp8_units:
                if unit.fp8_pending is not None:
                    unit.receive(unit.fp8_pending)
                    unit.release()


class Vocabulary(OnMesh):
    """An embedding that holds some of the rows. Its result is summed, and so replicated."""

    num_embeddings: int

    def forward(self, input: Tensor) -> Tensor:
        assert self.fp8_mesh.rows is not None
        index, mine = local_index(input, *self.fp8_mesh.rows[0], self.num_embeddings)
        rows = super().forward(index)
        return sum_over(rows.where(mine.unsqueeze(-1), 0), [self.fp8_mesh.tp])


class Split(OnMesh):
    """In the style "split", keeps this rank's tokens of its first tensor argument."""

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        tp = self.fp8_mesh.tp

        def mine(x: Tensor) -> Tensor:
            """With the strides of every later block's input, so that one graph serves them all."""
            part = x.narrow(-2, *span(x.shape[-2], tp.size, tp.rank))
            return part.clone(memory_format=torch.contiguous_format)

        if self.fp8_mesh.style == "split":
            args, kwargs = with_first(args, kwargs, mine)
        return super().forward(*args, **kwargs)


class GatherInput(OnMesh):
    """Gathers its first tensor argument once for all the column layers inside it."""

    fp8_columns: tuple[ShardedLinear, ...]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        def gather(x: Tensor) -> Any:
            gathered = self.fp8_columns[0].fp8_input(x, _weights(self.fp8_columns))
            for layer in self.fp8_columns:
                layer.fp8_gathered = *gathered, x
            return gathered[0]

        try:
            args, kwargs = with_first(args, kwargs, gather)
            return super().forward(*args, **kwargs)
        finally:
            for layer in self.fp8_columns:
                layer.fp8_gathered = None


class GatherValues(OnMesh):
    """Gathers the tokens of its first tensor argument in high precision, for any code inside it."""

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = with_first(args, kwargs, self.fp8_all_tokens)
        return super().forward(*args, **kwargs)

    def fp8_all_tokens(self, x: Tensor) -> Tensor:
        assert self.fp8_context.sequence is not None
        return gather_over(x, self.fp8_mesh.tp, -2, self.fp8_context.sequence.shape[0])


class SpanningNorm(OnMesh):
    """A norm over the features of all ranks. It gathers them, and keeps this rank's results."""

    fp8_width: int

    def forward(self, x: Tensor) -> Tensor:
        tp, width = self.fp8_mesh.tp, self.fp8_width
        whole = super().forward(gather_over(x, tp, -1, width))
        return whole.narrow(-1, *span(width, tp.size, tp.rank)).contiguous()


class OwnItems(OnMesh):
    """A list with a module for each head. It holds them all, and shows this rank's."""

    fp8_items: tuple[nn.Module, ...]

    def __len__(self) -> int:
        return len(self.fp8_items)

    def __iter__(self) -> Iterator[nn.Module]:
        return iter(self.fp8_items)

    def __getitem__(self, index: int) -> nn.Module:
        return self.fp8_items[index]


def sharded_layers(module: nn.Module) -> dict[str, ShardedLinear]:
    return {name: m for name, m in module.named_modules() if isinstance(m, ShardedLinear)}


def _rows_of(weight: Quantized, rows: Spans) -> Quantized:
    q = refined(weight, (math.gcd(*[n for pair in rows for n in pair]), 0))
    extent, _ = extents(q)
    blocks = [(start // extent, length // extent) for start, length in rows]
    scale = q.scale if extent == -1 else take(q.scale, 0, blocks)
    return Quantized(
        take(q.data, 0, rows), scale, take(q.carrier, 0, rows), q.block, q.power_of_two
    )


def _weights(layers: Sequence[ShardedLinear]) -> list[Weight]:
    return [layer.fp8_weight() for layer in layers]
