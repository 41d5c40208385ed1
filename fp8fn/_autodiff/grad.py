"""Differentiation that frees each activation as soon as backward has used it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.enclosing import mapped_axes
from fp8fn._autodiff.functions import seal
from fp8fn._autodiff.graph import graph_behind
from fp8fn._internals import is_compiled_node, is_tracked, is_transformed
from fp8fn._tree import partition


def value_and_grad(
    f: Callable[..., Any], argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `(value, grads)`, or `((value, aux), grads)` with `has_aux`.

    `f` returns a scalar, or with `has_aux` a scalar and any pytree. `grads` has the structure of
    the argument at `argnums`, or is a tuple if `argnums` is one. None stays None.

    Unless torch.func or the compiler is transforming the call, it uses ordinary autograd, so `f`
    may call compiled code. The value of such an `f` cannot be differentiated again.

    It has the peak memory of `.backward()`, where `torch.func.grad` keeps a graph of the backward
    pass too. So the gradients cannot be differentiated again; trying raises. Pass tensors that do
    not require grad, or ordinary autograd keeps the activations for as long as `value` lives.

    >>> value_and_grad(lambda x, y: x * y, argnums=(0, 1))(torch.tensor(2.0), torch.tensor(3.0))
    (tensor(6.), (tensor(3.), tensor(2.)))
    """

    def wrapped(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        positions = _positions(argnums, len(args))
        differentiated = tuple(args[position] for position in positions)
        given, rebuild = partition(differentiated, lambda leaf: leaf is not None)
        rebuild_aux = []

        def scalar(tensors: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
            merged = list(args)
            for position, arg in zip(positions, rebuild(tensors), strict=True):
                merged[position] = arg
            value, aux = _split(f(*merged, **kwargs), has_aux)
            tensors, rest = partition(aux)  # torch.func lets only tensors out
            rebuild_aux.append(rest)
            return value, tensors

        outermost = not torch.compiler.is_compiling() and _is_outermost(given)
        if outermost and (found := _by_autograd(scalar, given)):
            value, grads, tensors = found
        else:
            # After a graph break inside `try`, Dynamo leaves the rest of this frame to Python. On
            # torch 2.11, a pullback that it compiled apart from its forward would return zeros.
            try:
                value, pullback, tensors = torch.func.vjp(scalar, given, has_aux=True)  # type: ignore[misc]
            finally:
                del given
            if not torch.compiler.is_compiling():
                pullback = torch.compiler.disable(pullback)
            (grads,) = pullback(torch.ones_like(value), retain_graph=False, create_graph=False)
        grads = rebuild(seal(grads, [value]))
        grads = grads[0] if isinstance(argnums, int) else grads
        return (value, rebuild_aux[-1](tensors)) if has_aux else value, grads

    return wrapped if torch.compiler.is_compiling() else functools.wraps(f, updated=())(wrapped)


def _is_outermost(primals: Sequence[Any]) -> bool:
    """Whether ordinary autograd will do. For an argument that it cannot take, `vjp` has the error.

    In the body of `shard_map`, the checks on what is differentiated need torch.func's wrappers.
    """
    usual = all(
        isinstance(x, Tensor)
        and x.is_floating_point()
        and x.layout == torch.strided
        and not x.is_inference()
        for x in primals
    )
    return (
        usual
        and bool(primals)
        and not (is_transformed() or mapped_axes() or torch.is_inference_mode_enabled())
    )


def _by_autograd(
    f: Callable[[list[Tensor]], tuple[Tensor, list[Tensor]]], primals: list[Tensor]
) -> tuple[Tensor, Sequence[Tensor], list[Tensor]] | None:
    """The value, the gradients and the tensors of `aux` as `vjp` would give them, or None."""
    leaves = [x if is_tracked(x) else x.detach().requires_grad_() for x in primals]
    try:
        with torch.enable_grad():
            inputs = [x.view_as(x) for x in leaves]  # autocast would cache its copies of leaves
            value, aux = f(inputs)
    except RuntimeError as error:
        if "Inference tensors" in str(error):  # among the data, which only `vjp` can keep
            return None
        raise
    for leaf, primal in zip(leaves, primals, strict=True):
        if leaf is not primal:
            leaf.requires_grad_(False)  # or it would count as a leak, here and in calls around this
    # Whether the caller's own autograd may still want to differentiate the results.
    is_open = torch.is_grad_enabled() and graph_behind([value, *aux]).leaks
    grads: Sequence[Tensor | None] = [None] * len(inputs)
    if value.requires_grad:
        # A compiled backward overwrites what it saved, so it cannot run a second time.
        retain = is_open and not any(map(is_compiled_node, graph_behind([value]).inner))
        ones = torch.ones_like(value)
        grads = torch.autograd.grad(value, inputs, ones, retain_graph=retain, allow_unused=True)
    filled = [torch.zeros_like(x) if g is None else g for x, g in zip(inputs, grads, strict=True)]
    if is_open:
        return value, filled, aux
    return value.detach(), filled, [x.detach() for x in aux]


def _positions(argnums: int | Sequence[int], count: int) -> list[int]:
    given = [argnums] if isinstance(argnums, int) else list(argnums)
    positions = [n % count for n in given if -count <= n < count]
    if not given or len(set(positions)) != len(given):
        raise ValueError(
            f"value_and_grad: argnums={argnums} must name distinct positional arguments, and the "
            f"call has {count}."
        )
    return positions


def _split(result: Any, has_aux: bool) -> tuple[Tensor, Any]:
    if has_aux and not (isinstance(result, (tuple, list)) and len(result) == 2):
        raise TypeError(
            "value_and_grad: with has_aux=True the function must return (value, aux), "
            f"not {type(result).__name__}."
        )
    value, aux = result if has_aux else (result, None)
    if not isinstance(value, Tensor):
        raise TypeError(
            f"value_and_grad: the value must be a scalar tensor, not {type(value).__name__}. "
            "To return more, use has_aux=True and return (value, aux)."
        )
    if value.ndim != 0:
        raise ValueError(
            f"value_and_grad: the value must be a scalar, but has shape {list(value.shape)}. "
            "Reduce it, as with .mean()."
        )
    if not (value.is_floating_point() or value.is_complex()):
        raise RuntimeError(f"value_and_grad: the value is {value.dtype}, which has no gradient.")
    return value, aux
