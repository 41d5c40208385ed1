"""What the library's `autograd.Function`s have in common.

Each is applied from a function marked `in_graph`. Without that mark,
`torch.compile(torch.func.grad(f))` silently ignores the backward of a Function that is applied
directly to a differentiated input. Such a function may take only tensors and plain constants.
"""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._internals import in_graph, is_tracked


class PerExample(torch.autograd.Function):
    """A Function that `vmap` applies to one example at a time. It must return a tuple.

    So each example gets its own scales, and kernels only ever see plain tensors.
    """

    def __init_subclass__(cls) -> None:
        # torch binds the arguments to this signature in every `apply`, and this one is quickest.
        forward: Any = cls.forward
        forward.__signature__ = inspect.signature(lambda *args: None)

    @classmethod
    @torch.compiler.disable  # after a graph break, Dynamo would also look into backward
    def apply(cls, *args: Any) -> Any:  # type: ignore[override]
        return super().apply(*args)

    @classmethod
    def vmap(cls, info: Any, in_dims: Sequence[Any], *args: Any) -> Any:  # type: ignore[override]
        def example(arg: Any, dim: Any, index: int) -> Any:
            if not isinstance(dim, int):
                return arg
            if info.batch_size == 0:  # one example of zeros gives the shapes of the results
                return arg.new_zeros(arg.shape[:dim] + arg.shape[dim + 1 :])
            return arg.select(dim, index)

        results = [
            cls.apply(*(example(arg, dim, index) for arg, dim in zip(args, in_dims, strict=True)))
            for index in range(max(info.batch_size, 1))
        ]
        stacked = tuple(
            None if column[0] is None else torch.stack(column)[: info.batch_size]
            for column in zip(*results, strict=True)
        )
        return stacked, tuple(None if result is None else 0 for result in stacked)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        raise NotImplementedError(
            "fp8fn has no forward-mode derivatives (jvp, jacfwd). Use grad, vjp or jacrev."
        )


class Final(PerExample):
    """A Function that computes gradients, and raises if they are differentiated in turn.

    Autograd takes FP8 copies for constants, so one argument must be an anchor: a tensor that
    depends on everything that the gradients depend on.
    """

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.set_materialize_grads(False)
        ctx.inputs = [(x.shape, x.dtype) if isinstance(x, Tensor) else None for x in inputs]

    @staticmethod
    def backward(ctx: Any, *grads: Tensor | None) -> Any:
        grad = next((grad for grad in grads if grad is not None), None)
        if grad is None:
            return (None,) * len(ctx.inputs)
        never = _second_derivative(grad.detach())
        return tuple(
            never.to(like[1]).expand(like[0]) if needed else None
            for like, needed in zip(ctx.inputs, ctx.needs_input_grad, strict=True)
        )


# An operator, so that it raises when it runs. torch.compile traces the backward of every result
# that requires grad, whether or not anyone will ask for it.
@torch.library.custom_op("fp8fn::second_derivative", mutates_args=())
def _second_derivative(grad: Tensor) -> Tensor:
    raise NotImplementedError(
        "fp8fn has no second derivatives: a gradient that came from an FP8 matmul, remat or "
        "value_and_grad was differentiated again. Use recipe='none' with torch.func.grad, or "
        "detach the gradient."
    )


_second_derivative.register_fake(lambda grad: grad.new_empty(()))
_second_derivative.register_vmap(lambda info, in_dims, grad: (_second_derivative(grad), None))


class _Seal(torch.autograd.Function):
    generate_vmap_rule = True

    @staticmethod
    def forward(count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad.detach() for grad in tensors[:count])

    setup_context = Final.setup_context
    backward = Final.backward


@in_graph
def seal(grads: Sequence[Tensor], sources: Sequence[Tensor]) -> Sequence[Tensor]:
    """`grads`, which were computed without a graph, made to raise if they are differentiated.

    Otherwise their derivative with respect to `sources` would be zero, without a word.
    """
    tracked = [source for source in sources if is_tracked(source)]
    return _Seal.apply(len(grads), *grads, *tracked) if grads and tracked else grads
