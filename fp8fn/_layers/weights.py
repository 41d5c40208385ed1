"""A layer's weight, wherever its FP8 operands come from."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from torch import Tensor

from fp8fn._autodiff.custom_vjp import without_gradient
from fp8fn._checks import check_same_device, check_source
from fp8fn._internals import in_graph
from fp8fn._layers.plan import Plan, RecipeConstants, plan_for
from fp8fn._layers.route import Route, autocast_dtype
from fp8fn._quantized import Quantized, check_quantized, dequantize, extents
from fp8fn._recipe import MATMULS, Recipe, to_constants
from fp8fn._state import LINEAR_TENSORS, bins_of
from fp8fn.kernels import blocks
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.recast import recast
from fp8fn.kernels.cast.specs import Casts, Operand
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.gemm import matmul
from fp8fn.kernels.gemm.matmul import Matmul
from fp8fn.kernels.ops import after

# The state of delayed scaling for a layer's input, weight and output gradient.
Bins = tuple[Tensor | None, Tensor | None, Tensor | None]
NO_BINS: Bins = (None, None, None)


class Source(Protocol):
    """Where a weight is, if not whole and in high precision. A NamedTuple, like `Weight`."""

    def bind(self, route: Route, weight: "Weight", gathered: bool) -> tuple[Route, "Weight"]:
        """What `Weight.bind` returns, from what it would be for a fresh weight."""

    def whole(self, weight: "Weight") -> Tensor:
        """What `Weight.whole` returns."""


class Weight(NamedTuple):
    """A linear layer without its bias. It holds only tensors and constants, so a graph can take it.

    Make one with `fresh`, `stored`, `precast` or `parallel._linear.route.sharded`. Code that Dynamo
    traces must not call `_replace`, whose result torch 2.11 cannot pass to a graph.

    Attributes:
        values: what gets the gradient: W [N, K], a shard of it, or a `Quantized` carrier.
        bins: the scale state, whose gradient is the observations.
        casts: the operands that exist already. Any other is cast when it is needed.
    """

    values: Tensor
    bins: Bins = NO_BINS
    recipe: RecipeConstants = ()
    source: Source | None = None
    casts: Casts = Casts()

    @staticmethod
    def fresh(values: Tensor, recipe: Recipe, bins: Bins = NO_BINS) -> "Weight":
        """A weight in high precision, which is cast for each matmul."""
        return Weight(values, bins, to_constants(recipe))

    @staticmethod
    def stored(weight: Quantized, recipe: Recipe, bins: Bins = NO_BINS) -> "Weight":
        """A weight that exists only in FP8."""
        source = Stored(extents(weight), weight.power_of_two)
        casts = Casts(Operand(weight.data, weight.scale))
        return Weight(weight.carrier, bins, to_constants(recipe), source, casts)

    @staticmethod
    def precast(values: Tensor, casts: Casts, recipe: Recipe, bins: Bins = NO_BINS) -> "Weight":
        """A weight with the `casts` that `cast_weight` made of it, once for many microbatches."""
        return Weight(values, bins, to_constants(recipe), None, casts)

    @property
    def quantizes(self) -> bool:
        """Whether any matmul is in FP8."""
        return any(self.recipe[: len(MATMULS)])

    def whole(self) -> Tensor:
        """W [N, K] in high precision."""
        return self.values if self.source is None else self.source.whole(self)

    def bind(
        self, x: Tensor, *, behind: Route | None = None, gathered: bool = False
    ) -> tuple[Route, "Weight"]:
        """The route of a call on `x`, and the weight as that route reads it.

        With `behind`, the input is what that route makes of `x`. `gathered` says that `x` stands
        for tokens that were gathered in FP8. Call it from a function that is marked `in_graph`.
        """
        check_same_device("linear", x=x, state=self.bins[0])
        shape, dtype = (
            (x.shape, x.dtype) if behind is None else (behind.out_shape, behind.out_dtype)
        )
        dtypes = dtype, self.values.dtype, autocast_dtype(x) or dtype
        route = Route(plan_for(self.recipe, x), *dtypes, shape, (*shape[:-1], self.values.shape[0]))
        return (route, self) if self.source is None else self.source.bind(route, self, gathered)

    def residual(self, amax: Tensor | None, keep: bool) -> "Weight":
        """The state, `amax`, and with `keep` one source of W.mT: its cast, else W's, else W.

        `values` are alive anyway, so a fresh weight is cast again rather than kept twice.
        """
        straight, transposed, _ = self.casts if keep else Casts()
        values: Any = self.values if keep and not straight else None
        casts = Casts(None if transposed else straight, transposed, amax)
        return Weight(values, self.bins, casts=casts)


class Stored(NamedTuple):
    """The source of a weight that exists only in FP8, with the fields of its `Quantized`."""

    block: blocks.Block
    power_of_two: bool

    def read(self, weight: Weight) -> tuple[Operand, Cast]:
        """The data with its grid of scales, and the cast that made them."""
        data, scale = _stored_operand(weight)
        cast = Cast(data.dtype, tuple(map(int, self.block)), self.power_of_two)
        grid = scale.detach().reshape(blocks.grid(data.shape, cast.block))
        return Operand(data.detach(), grid), cast

    def bind(self, route: Route, weight: Weight, gathered: bool) -> tuple[Route, Weight]:
        operand, cast = self.read(weight)
        route = dataclasses.replace(route, plan=_adapted(route.plan, cast))
        return StoredRoute(**vars(route), cast=cast), weight._replace(casts=Casts(operand))

    def whole(self, weight: Weight) -> Tensor:
        data, scale = _stored_operand(weight)
        block = self.block if scale.ndim else None
        return dequantize(Quantized(data, scale, weight.values, block, self.power_of_two))


def _stored_operand(weight: Weight) -> tuple[Tensor, Tensor]:
    data, scale, _ = weight.casts.straight or Operand(weight.values)
    assert scale is not None
    return data, scale


@functools.cache
def _adapted(plan: Plan, stored: Cast) -> Plan:
    """`plan`, with the weight read as it is stored wherever a kernel as good can do that."""

    def adapt(chosen: Matmul, cast: Cast, fast_accum: bool) -> Matmul:
        if chosen.a is None:
            return chosen
        direct = matmul.choose(plan.target, chosen.a.cast, cast, fast_accum=fast_accum)
        slower = (chosen.gemm and not direct.gemm) or (chosen.in_bf16 and not direct.in_bf16)
        return chosen if slower else direct

    square = stored.block == stored.transposed.block
    return dataclasses.replace(
        plan,
        forward=adapt(plan.forward, stored, True),
        grad_input=adapt(plan.grad_input, stored, False) if square else plan.grad_input,
    )


@dataclass(frozen=True, kw_only=True)
class StoredRoute(Route):
    """A matmul that needs other blocks than those of `cast` casts the stored values again."""

    cast: Cast

    def fetch(self, weight: Weight, earlier: Tensor | None) -> Callable[[], Operand]:
        """W as it is stored. A compiled graph starts any transfer after `earlier`."""
        return lambda: Operand(*_stored_operand(weight))

    def weight(self, weight: Weight) -> tuple[Operand, Tensor | None]:
        stored, spec = self.fetch(weight, None)(), self.plan.forward.b
        if spec is not None and spec.cast == self.cast:
            return stored, None
        return recast(stored, self.cast.block, spec, transposed=False), None

    def weight_t(self, weight: Weight, grad: Tensor) -> Callable[[], Operand]:
        wait, block, spec = self.fetch(weight, grad), self.cast.block, self.plan.grad_input.b

        def transposed() -> Operand:
            stored = wait()
            data, scale = stored.data, stored.grid(block)
            if spec is not None and spec.cast == self.cast.transposed:
                return Operand(data.mT, scale.mT)
            return recast(Operand(data, after(scale, grad)), block, spec, transposed=True)

        return transposed


@in_graph
def cast_weight(weight: Weight) -> Casts:
    """Both operands of a fresh weight, from one pass over it where the recipe allows.

    Users hold the result as a tree of tensors, so it leaves the layouts for `Route` to name.
    """

    def run(values: Tensor, bins: Tensor | None) -> Casts:
        plan = plan_for(weight.recipe, values)
        straight, transposed, amax = prepare(values, plan.forward.b, plan.grad_input.b, bins)
        straight, transposed = straight or Operand(values), transposed or Operand(values.mT)
        return Casts(Operand(*straight[:2]), Operand(*transposed[:2]), amax)

    return without_gradient(run, weight.values, weight.bins[1])


def as_weight(where: str, name: str, weight: Any, recipe: Recipe, bins: Bins) -> Weight:
    """The `Weight` for the tensor or `Quantized` that a user passed as the argument `name`."""
    if isinstance(weight, Quantized):
        check_quantized(where, name, weight)
        return Weight.stored(weight, recipe, bins)
    if not isinstance(weight, Tensor):
        raise TypeError(f"{where}: {name} must be a tensor, not {type(weight).__name__}.")
    return Weight.fresh(weight, recipe, bins)


def linear_bins(
    where: str, name: str, recipe: Recipe, state: Any, experts: int | None = None
) -> Bins:
    """The bins of the layer's state that a user passed as the argument `name`."""
    if not recipe.delayed:
        if state is not None and not (isinstance(state, (Mapping, tuple, list)) and not state):
            raise ValueError(
                f"{where}: this recipe takes its scales from the data, so {name} would be "
                "ignored. Use recipe='delayed', or pass no state."
            )
        return NO_BINS
    if not isinstance(state, Mapping) or set(state) != set(LINEAR_TENSORS):
        raise ValueError(
            f"{where}: a delayed recipe needs {name} to be a layer's state, from "
            f"init_linear_state(), not {type(state).__name__}."
        )
    x, weight, grad = (
        bins_of(where, f"{name}['{key}']", state[key], experts) for key in LINEAR_TENSORS
    )
    return x, weight, grad


def mlp_bins(
    where: str, layers: Sequence[str], recipe: Recipe, state: Any, experts: int | None = None
) -> list[Bins]:
    """The bins of each of these layers, from a dict of their states or from those in order."""
    if isinstance(state, (tuple, list)) and len(state) == len(layers):
        state = dict(zip(layers, state, strict=True))
    if isinstance(state, Mapping) and set(state) == set(layers):
        return [
            linear_bins(where, f"state['{key}']", recipe, state[key], experts) for key in layers
        ]
    if recipe.delayed:
        option = "" if experts is None else f"experts={experts}"
        raise ValueError(
            f"{where}: a delayed recipe needs a state for each layer, as in "
            f"{{name: init_linear_state({option}) for name in {layers}}}."
        )
    return [linear_bins(where, "state", recipe, state)] * len(layers)


def check_layer(
    where: str, x: Tensor, weight: Weight, bias: Tensor | None = None, name: str = "weight"
) -> None:
    """`x`, `weight` and `bias` must fit each other. The route of a shard checks its shapes."""
    values = weight.values
    if weight.quantizes:
        check_source(where, "x", x)
        check_source(where, name, values)
    elif not x.is_floating_point():
        raise TypeError(f"{where}: x is {x.dtype}, but must be a floating-point tensor.")
    if weight.source is None or isinstance(weight.source, Stored):
        if x.ndim < 1 or values.ndim != 2 or x.shape[-1] != values.shape[1]:
            raise ValueError(
                f"{where}: x must be [..., K] and {name} [N, K], but x is {list(x.shape)} and "
                f"{name} is {list(values.shape)}."
            )
        if bias is not None and bias.shape != values.shape[:1]:
            raise ValueError(
                f"{where}: {name} is {list(values.shape)}, so bias must be [{values.shape[0]}], "
                f"not {list(bias.shape)}."
            )
    check_same_device(where, x=x, **{name: values}, bias=bias)
