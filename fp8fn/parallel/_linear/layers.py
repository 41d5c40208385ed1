"""Linear layers for the body of `shard_map`. They reuse `linear`, by another route."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn._internals import in_graph, is_tracked
from fp8fn._layers import siblings
from fp8fn._layers.input import Input
from fp8fn._layers.linear import apply_linear, matmuls
from fp8fn._layers.plan import Plan, plan_for
from fp8fn._layers.route import autocast_dtype
from fp8fn._layers.weights import NO_BINS, Weight, as_weight, check_layer, linear_bins
from fp8fn._quantized import Quantized
from fp8fn._recipe import Recipe, resolve
from fp8fn._state import ScaleState
from fp8fn.kernels.cast.specs import Casts
from fp8fn.parallel._comm import linear_maps, wire
from fp8fn.parallel._comm.linear_maps import find_sharding, stand_in
from fp8fn.parallel._comm.mesh import ALONE, Sharding, axis_of
from fp8fn.parallel._linear.overlap import can_overlap
from fp8fn.parallel._linear.route import Sharded, overlapping, sharded, source_of
from fp8fn.parallel._linear.tokens import gather_tokens, saved_input, travels_in_fp8


def column_linear(
    x: Tensor,
    weight: Tensor | Quantized,
    axis: DeviceMesh,
    *,
    bias: Tensor | None = None,
    recipe: str | Recipe = "rowwise",
    state: Mapping[str, ScaleState] | None = None,
    sequence_parallel: bool = False,
    size: int | None = None,
    overlap: bool = False,
) -> Tensor:
    """This rank's output features of `linear`, from its rows of `weight` and `bias`: P(axis).

    With `sequence_parallel`, `x` is this rank's shard along dim -2, and is gathered in FP8. `size`
    is then as for `all_gather`. Backward: the gradient of such an `x` is reduce-scattered. With
    `overlap` too, each rank's tokens are multiplied while the next travel, in both directions.

    Like the collectives, it belongs in the body of `shard_map`.
    """
    layer = _layer("column", x, weight, axis, bias, recipe, state, scatter=False)
    if _overlaps("column_linear", overlap, sequence_parallel, layer, recipe):
        (y,) = overlapped_columns(x, [layer], size)
        return y if bias is None else y + bias.to(y.dtype)
    x, casts = gather_input(x, [layer], size) if sequence_parallel else (x, None)
    return apply_linear(x, layer, bias, casts=casts)


def row_linear(
    x: Tensor,
    weight: Tensor | Quantized,
    axis: DeviceMesh,
    *,
    bias: Tensor | None = None,
    recipe: str | Recipe = "rowwise",
    state: Mapping[str, ScaleState] | None = None,
    sequence_parallel: bool = False,
    overlap: bool = False,
) -> Tensor:
    """`linear` summed over `axis`, from this rank's features of `x` and columns of `weight`.

    `bias` is replicated. With `sequence_parallel`, the result is this rank's shard along dim -2,
    and backward gathers its gradient in FP8. `overlap` is then as for `column_linear`. It belongs
    in the body of `shard_map`.
    """
    layer = _layer("row", x, weight, axis, bias, recipe, state, scatter=sequence_parallel)
    if _overlaps("row_linear", overlap, sequence_parallel, layer, recipe) and x.ndim > 1:
        layer = overlapping(layer, x.shape[-2])
    return apply_linear(x, layer, bias)


def _overlaps(where: str, overlap: bool, scattered: bool, layer: Weight, recipe: Any) -> bool:
    if overlap and not scattered:
        raise ValueError(
            f"{where}: overlap hides the transfers of sequence parallelism, so it needs "
            "sequence_parallel=True."
        )
    return overlap and source_of(layer).tp.size > 1 and can_overlap(resolve(recipe))


def _layer(
    style: str, x: Tensor, weight: Any, axis: Any, bias: Any, recipe: Any, state: Any, scatter: bool
) -> Weight:
    """The `Weight` for a user's arguments, which are checked."""
    where = f"{style}_linear"
    recipe, tp = resolve(recipe), axis_of(where, axis)
    check_layer(where, x, as_weight(where, "weight", weight, recipe, NO_BINS), bias)
    source = Sharded(ALONE, 0, weight.shape[0], tp, style, scatter)
    return sharded(weight, source, recipe, linear_bins(where, "state", recipe, state))


@in_graph
def overlapped_columns(x: Tensor, weights: Sequence[Weight], size: int | None) -> list[Tensor]:
    """The results of column layers with one recipe, from this rank's shard of `size` tokens.

    The tokens travel once for all, with the first one's state, and so does their gradient.
    """
    check_layer("linear", x, weights[0])
    x, sharding = find_sharding("a sequence-parallel layer", x, source_of(weights[0]).tp, -2, size)
    x = x if weights[0].quantizes else x.to(autocast_dtype(x) or x.dtype)
    routes, bound = zip(*[overlapping(w, sharding.size).bind(x) for w in weights], strict=True)
    rows = Input.of(x, routes[0], weights[0].bins[0], None, None)
    together = len(routes) > 1 and siblings.can_run_together(rows.values, routes)
    ys, _ = matmuls((routes, together), rows, list(bound))
    return [route.finish(y) for route, y in zip(routes, ys, strict=True)]


@in_graph
def gather_input(
    x: Tensor, weights: Sequence[Weight], size: int | None
) -> tuple[Tensor, Casts | None]:
    """All `size` tokens for these column layers, with the first one's state.

    They travel in FP8 if the layers have one recipe that allows it. The result is then a stand-in
    that carries the gradient, and the casts. The stand-in is all NaN, so that misuse shows.
    """
    x, sharding = find_sharding("a sequence-parallel layer", x, source_of(weights[0]).tp, -2, size)
    plan = plan_for(weights[0].recipe, x)
    alike = all(weight.recipe == weights[0].recipe for weight in weights)
    if not alike or plan.forward.a is None or not travels_in_fp8(plan.forward.a):
        return linear_maps.gather(x.to(autocast_dtype(x) or x.dtype), sharding), None
    keep = any(is_tracked(weight.values) for weight in weights)
    return _gather_in_fp8((plan, sharding, keep), x, weights[0].bins[0])


def _forward(
    static: tuple[Plan, Sharding, bool], wanted: Any, x: Tensor, bins: Tensor | None
) -> Any:
    plan, sharding, keep = static
    assert plan.forward.a is not None
    whole, amax = gather_tokens(x, sharding, plan.forward.a, bins)
    saved = saved_input(plan, x, lambda: whole, keep)
    return (stand_in(x, sharding, torch.nan), Casts(whole, saved, amax)), {}


def _backward(static: tuple[Plan, Sharding, bool], wanted: Any, grad: Tensor) -> Any:
    (_, sharding, _), (for_x, _) = static, wanted
    return wire.start_scatter(grad, sharding)().detach() if for_x else None, None


_gather_in_fp8 = custom_vjp(_forward, _backward, has_aux=True)
