"""What the modules of a skeleton do on a mesh. `parallelize` sets the attributes named fp8_*."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fp8fn._layers.linear import apply_linear
from fp8fn._layers.memo import Memo
from fp8fn._layers.mlp import apply_mlp
from fp8fn._layers.weights import Weight
from fp8fn.parallel._comm.collectives import gather_over, sum_over
from fp8fn.parallel._comm.mesh import span
from fp8fn.parallel._linear.layers import gather_input
from fp8fn.parallel._linear.prefetch import finish_gather, start_gather
from fp8fn.parallel._linear.route import Sharded, sharded
from fp8fn.parallel._sharding.reductions import local_index

PIECE = "fp8_piece_{}"  # the name under which a module holds its piece of a parameter
AMAX_SLOTS = ("fp8_amax", "fp8_amax_t")
SEQUENCE_SLOT = "fp8_sequence"  # an empty tensor that is as long as the whole sequence


@functools.cache
def gathering(name: str) -> type:
    """A mixin under which reading the parameter `name` gathers it."""

    def whole(self: Any) -> Tensor:
        return gather_over(getattr(self, PIECE.format(name)), *self.fp8_cuts[name])

    return type("Gathering", (), {name: property(whole)})


class MeshLinear:
    """A linear layer whose weight is cut. It gathers for itself whatever was not given to it."""

    def forward(self: Any, input: Tensor) -> Tensor:
        bias = self.bias
        if bias is not None and self.fp8_rows is not None:
            bias = bias.narrow(0, *self.fp8_rows)
        input, casts = self.gathered(input, [self])
        followers = [other.described() for other in self.fp8_followers]
        return apply_linear(input, self.described(), bias, Memo(self.fp8_scope), followers, casts)

    def gated(self: Any, x: Tensor, up: Any, down: Any) -> Tensor:
        x, casts = self.gathered(x, [self, up])
        memo = Memo(self.fp8_scope)
        return apply_mlp(x, self.described(), up.described(), down.described(), memo, casts)

    def gathered(self: Any, x: Tensor, users: list[Any]) -> Any:
        if self.fp8_gathered is not None:
            stand_in, casts = self.fp8_gathered
            if casts and x is not stand_in:
                raise ValueError(
                    "apply: a module in the style 'gather' must hand its input unchanged to its "
                    "column layers. Leave that style out, and each layer gathers for itself."
                )
            return x, casts
        if self.fp8_sequence is None:
            return x, None
        return gather_input(x, [layer.described() for layer in users], self.fp8_sequence.shape[0])

    def described(self: Any) -> Weight:
        return self.describe(self.fp8_piece_weight, self.bins(), (self.fp8_amax, self.fp8_amax_t))

    def describe(self: Any, piece: Tensor, bins: Any, amaxes: Any) -> Weight:
        piece = piece.mT if self.fp8_transposed else piece
        piece = piece if self.fp8_rows is None else piece.narrow(0, *self.fp8_rows)
        fsdp, dim, size, tp, style = self.fp8_place
        source = Sharded(fsdp, dim, size, tp, style, self.fp8_scatter, amaxes, self.fp8_bytes)
        return sharded(piece, source, self.fp8_recipe, bins)


class Block:
    """Waits for one gather of its layers' weights, and starts the next block's before it runs."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        inputs = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        # A head that is to take the loss gathers its weight in another way.
        following = [b for b in self.fp8_following if getattr(b, "fp8_target", None) is None]
        started = [block.prefetch(inputs[0] if inputs else None) for block in (self, *following)]
        self.receive(started[1] if following else None)
        try:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        finally:
            self.release()

    def prefetch(self: Any, earlier: Tensor | None) -> Tensor:
        if self.fp8_pending is None:
            weights = [layer.described() for layer in self.fp8_layers]
            self.fp8_pending = start_gather(weights, earlier)
        return self.fp8_pending

    def receive(self: Any, following: Tensor | None = None) -> None:
        pending, self.fp8_pending = self.fp8_pending, None
        weights = [layer.described() for layer in self.fp8_layers]
        parts = finish_gather(pending, weights, following)
        for layer, part in zip(self.fp8_layers, parts, strict=True):
            layer.fp8_bytes = part

    def release(self: Any) -> None:
        for layer in self.fp8_layers:
            layer.fp8_bytes = None


class Root:
    """Collects the gather of a block that was then not called."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        finally:
            for block in self.fp8_blocks:
                if block.fp8_pending is not None:
                    block.receive()
                    block.release()


class Vocabulary:
    """An embedding that holds some of the rows. Its result is summed, and so replicated."""

    def forward(self: Any, input: Tensor) -> Tensor:
        index, mine = local_index(input, *self.fp8_rows)
        rows = super().forward(index)  # type: ignore[misc]
        return sum_over(rows.where(mine.unsqueeze(-1), 0), [self.fp8_tp])


class Split:
    """Keeps this rank's tokens of its first tensor argument, which is replicated."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if self.fp8_splits is None:
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        _, ranks, rank, _ = self.fp8_splits

        def mine(x: Tensor) -> Tensor:
            """With the strides of every later block's input, so that one graph serves them all."""
            part = x.narrow(-2, *span(x.shape[-2], ranks, rank))
            return part.clone(memory_format=torch.contiguous_format)

        args, kwargs = _with_first(args, kwargs, mine)
        return super().forward(*args, **kwargs)  # type: ignore[misc]


class GatherInput:
    """Gathers its first tensor argument once for all the column layers inside it."""

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        columns = self.fp8_columns

        def gather(x: Tensor) -> Any:
            weights = [layer.described() for layer in columns]
            gathered = gather_input(x, weights, self.fp8_sequence.shape[0])
            for layer in columns:
                layer.fp8_gathered = gathered
            return gathered[0]

        try:
            args, kwargs = _with_first(args, kwargs, gather)
            return super().forward(*args, **kwargs)  # type: ignore[misc]
        finally:
            for layer in columns:
                layer.fp8_gathered = None


def _with_first(args: Any, kwargs: Any, change: Callable[[Tensor], Tensor]) -> tuple[Any, Any]:
    """The arguments, with the first tensor among them changed."""
    if args and isinstance(args[0], Tensor):
        return (change(args[0]), *args[1:]), kwargs
    names = [name for name, value in kwargs.items() if isinstance(value, Tensor)]
    name = "hidden_states" if "hidden_states" in names else names[0]
    return args, {**kwargs, name: change(kwargs[name])}
