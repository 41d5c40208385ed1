"""One step of AdamW, with its clipping and skipping, in one pass over each parameter."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8fn._internals import fused_adamw_
from fp8fn.kernels import eager
from fp8fn.kernels.eager import Pass, Scalar


class Settings(NamedTuple):
    """What all parameters share. `step` counts the updates before this one."""

    step: Tensor
    lr: Scalar
    betas: tuple[float, float]
    eps: float
    weight_decay: float
    grad_factor: Scalar | None = None
    skip: Tensor | None = None
    donate: bool = False


class Leaf(NamedTuple):
    """A parameter, its gradient and its moments, which have one shape."""

    param: Tensor
    grad: Tensor
    mean: Tensor
    square: Tensor
    decays: bool


Updated = tuple[Tensor, Tensor, Tensor]  # the parameter, the mean and the square


def update(leaves: Sequence[Leaf], settings: Settings) -> tuple[list[Updated], Tensor]:
    """Each leaf after the step, and the new count of steps."""
    step, lr, betas, eps, weight_decay, factor, skip, donate = settings
    how = eager.choose(step.device, (step, lr, factor, skip))
    if how is Pass.REFERENCE or any(isinstance(x, Tensor) for x in (*betas, eps, weight_decay)):
        return reference(leaves, settings)
    fits = [_fits(how, leaf, settings) for leaf in leaves]
    rest = [leaf for leaf, fit in zip(leaves, fits, strict=True) if not fit]
    slow = map(_reference_for(settings), rest) if rest else iter(())  # before the count moves
    if how is Pass.TRITON:
        from fp8fn.kernels.triton import adamw as triton_adamw  # only a GPU needs Triton

        write, new_step = triton_adamw.begin(settings)
    else:
        write, new_step = _begin_on_cpu(settings)

    def fast(leaf: Leaf) -> Updated:
        make = Tensor.detach if donate else torch.empty_like
        out = make(leaf.param), make(leaf.mean), make(leaf.square)
        if leaf.param.numel():
            write(leaf, out)
        if donate:  # or autograd would not notice that what it saved is gone
            torch.autograd.graph.increment_version(out)
        return out

    pairs = zip(leaves, fits, strict=True)
    return [fast(leaf) if fit else next(slow) for leaf, fit in pairs], new_step


def reference(leaves: Sequence[Leaf], settings: Settings) -> tuple[list[Updated], Tensor]:
    """`update` in plain torch, which a compiler fuses."""
    one = _reference_for(settings)
    return [one(leaf) for leaf in leaves], _replace(settings.step, settings.step + 1, settings)


def _reference_for(settings: Settings) -> Callable[[Leaf], Updated]:
    (beta1, beta2), step = settings.betas, (settings.step + 1).double()
    step_size = settings.lr / (1 - beta1**step)
    correction = (1 - beta2**step).sqrt()
    shrink = 1 - settings.lr * settings.weight_decay

    def one(leaf: Leaf) -> Updated:
        param, grad = (x.detach().to(leaf.mean.dtype) for x in (leaf.param, leaf.grad))
        grad = grad if settings.grad_factor is None else grad * settings.grad_factor
        mean = leaf.mean.lerp(grad.to(param.dtype), 1 - beta1)
        square = (leaf.square * beta2).addcmul(grad, grad, value=1 - beta2)
        param = param * shrink if leaf.decays else param
        param = param - step_size * mean / (square.sqrt() / correction + settings.eps)
        return (
            _replace(leaf.param, param.to(leaf.param.dtype), settings),
            _replace(leaf.mean, mean, settings),
            _replace(leaf.square, square.to(mean.dtype), settings),
        )

    return one


def _replace(old: Tensor, new: Tensor, settings: Settings) -> Tensor:
    new = new if settings.skip is None else torch.where(settings.skip, old.detach(), new)
    return old.detach().copy_(new) if settings.donate else new


def _fits(how: Pass, leaf: Leaf, settings: Settings) -> bool:
    param, grad, mean, square, _ = leaf
    device, written = settings.step.device, (param, mean, square)
    if not (
        eager.takes(how, device, (param, grad), detached=True)
        and eager.takes(how, device, (mean, square), detached=False)
        and mean.dtype == square.dtype
        and mean.itemsize >= 4
    ):
        return False
    # An expanded tensor cannot be donated, and the reference says so.
    strided = how is Pass.TRITON
    return all(x.is_contiguous() or (strided and 0 not in x.stride()) for x in written)


def _begin_on_cpu(settings: Settings) -> tuple[Callable[[Leaf, Updated], None], Tensor]:
    """torch's fused kernel works in place and in one dtype, so it gets tiles that are made ready.

    Reading a scalar makes nothing wait here.
    """
    skip = settings.skip is not None and bool(settings.skip)
    factor = 1.0 if settings.grad_factor is None else float(settings.grad_factor)
    lr, (beta1, beta2), steps = float(settings.lr), settings.betas, [(settings.step + 1).float()]

    def write(leaf: Leaf, out: Updated) -> None:
        old = () if settings.donate else (leaf.param.detach(), leaf.mean, leaf.square)
        for grad, param, mean, square, *sources in eager.tiles(leaf.grad.detach(), *out, *old):
            for tile, source in zip((param, mean, square), sources, strict=False):
                tile.copy_(source)
            if skip:
                continue
            wide, grad = param.to(mean.dtype), grad.to(mean.dtype).contiguous()
            fused_adamw_(
                *([wide], [grad if factor == 1 else grad * factor], [mean], [square], [], steps),
                lr=lr,
                beta1=beta1,
                beta2=beta2,
                weight_decay=settings.weight_decay if leaf.decays else 0.0,
                eps=settings.eps,
                amsgrad=False,
                maximize=False,
            )
            if wide is not param:
                param.copy_(wide)

    return write, _replace(settings.step, settings.step + 1, settings)
