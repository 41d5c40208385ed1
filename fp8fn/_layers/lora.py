"""The first matmul of a LoRA adapter, X A.mT, in high precision and with X made anew in backward.

A is a `Weight` whose recipe quantizes nothing, so on a mesh it takes the route of any other layer.
"""

import dataclasses
import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._autodiff.custom_vjp import custom_vjp
from fp8fn._internals import in_graph
from fp8fn._layers.input import Input
from fp8fn._layers.memo import Memo, table
from fp8fn._layers.rms_norm import origin
from fp8fn._layers.route import Route, autocast_dtype
from fp8fn._layers.weights import Weight, check_layer
from fp8fn.kernels.cast.specs import Casts, Operand


class MlpAdapters(NamedTuple):
    """What adapters bring to a gated MLP.

    Attributes:
        gate, up: the terms to add to the results of those layers.
        down: the A of the last layer's adapter, whose input exists only within the MLP.
        dropout: the rate of the dropout before that A.
    """

    gate: Tensor | None = None
    up: Tensor | None = None
    down: Weight | None = None
    dropout: float = 0.0


def draw_mask(route: Route, rate: float, like: Tensor) -> Tensor | None:
    """Which elements dropout keeps of the matrix that `route` gives."""
    if not rate:
        return None
    ones = like.new_ones(()).expand(math.prod(route.out_shape[:-1]), route.out_shape[-1])
    return torch.native_dropout(ones, rate, True)[1]


def masked(x: Tensor, mask: Tensor | None) -> Tensor:
    return x if mask is None else x * mask


@in_graph
def project(x: Tensor, a: Weight, memo: Memo | None) -> Tensor:
    """`x` [..., K] times the transpose of `a` [R, K], in autocast's dtype or else that of `a`.

    Backward: `x` is kept as it is, and not at all if a fused RMSNorm made it.
    """
    check_layer("linear", x, a)
    route, a = bind(a, x)
    rows = x.reshape(math.prod(x.shape[:-1]), x.shape[-1])
    source = Input(rows, normed=origin(x, memo), shared=table(memo, "backward"))
    return route.finish(_project(route, source, a))


def bind(a: Weight, x: Tensor, behind: Route | None = None) -> tuple[Route, Weight]:
    """`Weight.bind`, with the result's dtype as in `project`."""
    route, a = a.bind(x, behind=behind)
    return dataclasses.replace(route, out_dtype=autocast_dtype(x) or a.values.dtype), a


def forward(route: Route, x: Tensor, a: Weight, keep: bool) -> tuple[Tensor, Weight]:
    """The product, and `Weight.residual`."""
    operand, _ = route.weight(a)
    return route.output(Operand(x.to(route.out_dtype)), operand), a.residual(None, keep)


def grad_input(route: Route, grad: Tensor, a: Weight) -> Tensor:
    return route.gradients(grad, route.weight_t(a, grad), None, None)[0]


def grad_weight(route: Route, grad: Tensor, input_t: Operand) -> Weight:
    return Weight(route.gradients(grad, None, input_t, None)[1])


def _forward(route: Route, wanted: Any, x: Input, a: Weight) -> Any:
    of_x, of_a = wanted
    y, saved = forward(route, x.values, a, of_x.values)
    return y, {"x": x.residual(Casts(), of_a.values), "a": saved}


def _backward(route: Route, wanted: Any, grad: Tensor, x: Input, a: Weight) -> Any:
    of_x, of_a = wanted
    grad_a = grad_weight(route, grad, x.transposed(route, grad)) if of_a.values else None
    return Input(grad_input(route, grad, a)) if of_x.values else None, grad_a


_project = custom_vjp(_forward, _backward)
