"""Custom gradients for functions of pytrees, as `jax.custom_vjp` gives them.

`autograd.Function` takes and returns flat tensors, so the flattening is done here, once for all.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import optree
from torch import Tensor

from fp8fn._autodiff.functions import Final, PerExample
from fp8fn._internals import in_graph, is_tracked


def custom_vjp(
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    *,
    has_aux: bool = False,
    linear: bool = False,
    stacked: bool = False,
) -> Callable[..., Any]:
    """A function of `(static, *args)` that runs `forward` and is differentiated by `backward`.

    `forward(static, wanted, *args)` returns the result and a dict of residuals. With `has_aux`, the
    result is a pair whose second part has no gradient.

    `backward(static, wanted, grads, **residuals)` returns the gradients, in the structure of
    `args`. None stands for any part that has none.

    All but `static` are pytrees, and a leaf that is not a tensor is a constant. `wanted` is `args`
    with a bool for each tensor: whether its gradient may be asked for. `grads` has the structure of
    the result, with None for a tensor that was not used.

    Both functions see plain tensors, and under `vmap` one example at a time. A gradient raises if
    it is differentiated again. But the `backward` of a `linear` function is ordinary code, which
    function transforms see and may differentiate. And a `stacked` function, all of whose tensors
    have a first dim of independent examples, gets those of `vmap` merged into that dim.

    >>> import torch
    >>> power = custom_vjp(
    ...     lambda n, wanted, x: (x**n, {"x": x}),
    ...     lambda n, wanted, grad, x: (grad * n * x ** (n - 1),),
    ... )
    >>> torch.func.grad(lambda x: power(3, x))(torch.tensor(2.0))
    tensor(12.)
    """

    @in_graph
    def apply(static: Any, *args: Any) -> Any:
        inputs, template = _split(args)
        tracked = list(map(is_tracked, inputs))
        call = _Call(forward, backward, has_aux, linear, stacked, static, template, tracked)
        tensors = (*inputs, *_Forward.apply(call, *inputs))
        result = call.result.take(tensors)
        return (result, call.aux.take(tensors)) if has_aux else result

    return apply


def without_gradient(f: Callable[..., Any], *args: Any) -> Any:
    """`f(*args)` for pytrees, on plain tensors whatever function transforms are active."""
    inputs, template = _split(args)
    return _constant(f, *template.fill(x.detach() for x in inputs))[1]


_constant = custom_vjp(
    lambda f, wanted, *args: ((None, f(*args)), {}), lambda f, wanted, grads: None, has_aux=True
)


@dataclass
class _Template:
    """A pytree without its tensors, which were the leaves at `places`.

    `indices` say where those are among a Function's inputs and outputs.
    """

    structure: optree.PyTreeSpec
    leaves: list[Any]
    places: list[int]
    indices: list[int]

    def fill(self, values: Iterable[Any]) -> Any:
        leaves = self.leaves.copy()
        for place, value in zip(self.places, values, strict=True):
            leaves[place] = value
        return self.structure.unflatten(leaves)

    def take(self, tensors: Sequence[Tensor]) -> Any:
        return self.fill([tensors[index] for index in self.indices])


def _split(tree: Any) -> tuple[list[Tensor], _Template]:
    leaves, structure = optree.tree_flatten(tree)
    places = [place for place, leaf in enumerate(leaves) if isinstance(leaf, Tensor)]
    tensors = [leaves[place] for place in places]
    for place in places:
        leaves[place] = None
    return tensors, _Template(structure, leaves, places, [])


@dataclass
class _Call:
    """All of one call but its tensors. `_Forward` sets the last three fields."""

    forward: Callable[..., Any]
    backward: Callable[..., Any]
    has_aux: bool
    linear: bool
    stacked: bool
    static: Any
    args: _Template
    tracked: list[bool]
    result: _Template = field(init=False)
    aux: _Template = field(init=False)
    residuals: _Template = field(init=False)


class _Mapped(PerExample):
    @classmethod
    def vmap(cls, info: Any, in_dims: Sequence[Any], *args: Any) -> Any:  # type: ignore[override]
        if not (args[0].stacked and (count := info.batch_size)):
            return super().vmap(info, in_dims, *args)

        def merged(x: Any, dim: int | None) -> Any:
            if not isinstance(x, Tensor):
                return x
            return (x.expand(count, *x.shape) if dim is None else x.movedim(dim, 0)).flatten(0, 1)

        results = cls.apply(*map(merged, args, in_dims))
        apart = [x if x is None else x.unflatten(0, (count, x.shape[0] // count)) for x in results]
        return tuple(apart), tuple(None if x is None else 0 for x in results)


class _Forward(_Mapped):
    """Returns the result, an anchor for `Final`, and new tensors of aux or residuals."""

    @staticmethod
    def forward(call: _Call, *inputs: Tensor) -> tuple[Tensor, ...]:
        wanted, args = call.args.fill(call.tracked), call.args.fill(inputs)
        result, residuals = call.forward(call.static, wanted, *args)
        result, aux = result if call.has_aux else (result, None)
        outputs, call.result = _split(result)
        tensors = [*inputs, *outputs, inputs[0].new_empty(0)]  # empty, so it needs no launch
        call.result.indices += range(len(inputs), len(inputs) + len(outputs))
        known = {id(x): index for index, x in enumerate(tensors)}

        def include(tree: Any) -> _Template:
            leaves, template = _split(tree)
            for x in leaves:
                if (key := id(x)) not in known:
                    known[key] = len(tensors)
                    tensors.append(x)
                template.indices.append(known[key])
            return template

        call.aux, call.residuals = include(aux), include(residuals)
        return tuple(tensors[len(inputs) :])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
        ctx.call, tensors = inputs[0], (*inputs[1:], *output)
        anchor, *constants = output[len(ctx.call.result.places) :]
        ctx.set_materialize_grads(False)
        ctx.mark_non_differentiable(*constants)
        ctx.save_for_backward(anchor, *[tensors[index] for index in ctx.call.residuals.indices])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        grads, needed = grads[: len(ctx.call.result.places)], ctx.needs_input_grad[1:]
        if all(grad is None for grad in grads):
            return None, *[None] * len(needed)
        anchor, *saved = ctx.saved_tensors
        run = _Backward.forward if ctx.call.linear else _Backward.apply
        return None, *run(ctx.call, needed, anchor, *grads, *saved)


class _Backward(_Mapped, Final):
    @staticmethod
    def forward(call: _Call, needed: Sequence[bool], anchor: Tensor, *tensors: Any) -> Any:
        count = len(call.result.places)
        grads, residuals = call.result.fill(tensors[:count]), call.residuals.fill(tensors[count:])
        found = call.backward(call.static, call.args.fill(needed), grads, **residuals)
        paths = call.args.structure.paths()
        pairs = zip(call.args.places, needed, strict=True)
        return tuple([_at(found, paths[place]) if wanted else None for place, wanted in pairs])


def _at(tree: Any, path: Sequence[Any]) -> Any:
    for key in path:
        tree = None if tree is None else tree[key]
    return tree
