"""One step of AdamW, with its clipping and skipping, in one pass over each parameter."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fp8fn._internals import fused_adamw_
from fp8fn.kernels import compact, eager, noise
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

    @property
    def is_compact(self) -> bool:
        return self.mean.dtype == compact.MEAN_DTYPE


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
    return [one(leaf) for leaf in leaves], _next_step(settings)


def _reference_for(settings: Settings) -> Callable[[Leaf], Updated]:
    (beta1, beta2), count = settings.betas, settings.step + 1
    bias1, bias2 = 1 - beta1 ** count.double(), 1 - beta2 ** count.double()
    step_size, correction = settings.lr / bias1, bias2.sqrt()
    shrink = 1 - settings.lr * settings.weight_decay

    def plain(param: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> Updated:
        mean = mean.lerp(grad.to(param.dtype), 1 - beta1)
        square = (square * beta2).addcmul(grad, grad, value=1 - beta2)
        return param - step_size * mean / (square.sqrt() / correction + settings.eps), mean, square

    def debiased(param: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> Updated:
        """The same, on moments that are held after their bias correction."""
        mean = mean + (grad - mean) * ((1 - beta1) / bias1)
        square = square + (grad * grad - square) * ((1 - beta2) / bias2)
        return param - settings.lr * mean / (square.sqrt() + settings.eps), mean, square

    def one(leaf: Leaf) -> Updated:
        old = leaf.param.detach(), leaf.mean, leaf.square
        param, mean, square = compact.decode(*old) if leaf.is_compact else old
        param, grad = param.to(mean.dtype), leaf.grad.detach().to(mean.dtype)
        grad = grad if settings.grad_factor is None else grad * settings.grad_factor
        param = param * shrink if leaf.decays else param
        new = (debiased if leaf.is_compact else plain)(param, grad, mean, square)
        if leaf.is_compact:
            places = noise.ramp(param.numel(), noise.ELEMENTS, param.device).view(param.shape)
            new = compact.encode(new, leaf.param.dtype, places, count)
        param, mean, square = (
            settle(a, b.to(a.dtype), settings.skip, settings.donate)
            for a, b in zip(old, new, strict=True)
        )
        return param, mean, square

    return one


def settle(old: Tensor, new: Tensor, skip: Tensor | None, donate: bool) -> Tensor:
    """`new` unless the step is skipped, and with `donate` in the memory of `old`."""
    new = new if skip is None else torch.where(skip, old.detach(), new)
    return old.detach().copy_(new) if donate else new


def _next_step(settings: Settings) -> Tensor:
    return settle(settings.step, settings.step + 1, settings.skip, settings.donate)


def _fits(how: Pass, leaf: Leaf, settings: Settings) -> bool:
    param, grad, mean, square, _ = leaf
    device, written = settings.step.device, (param, mean, square)
    if not (
        eager.takes(how, device, (param, grad), detached=True)
        and eager.takes(how, device, (mean, square), detached=False)
        and (leaf.is_compact or (mean.dtype == square.dtype and mean.itemsize >= 4))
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
    lr, count = float(settings.lr), settings.step + 1
    plain = *settings.betas, count.float()
    # For moments that are held after their bias correction: other betas, and no correction.
    betas = [1 - (1 - beta) / (1 - beta ** int(count)) for beta in settings.betas]
    debiased = betas[0], betas[1], torch.full_like(plain[2], math.inf)

    def update_(leaf: Leaf, param: Tensor, grad: Tensor, mean: Tensor, square: Tensor) -> None:
        beta1, beta2, steps = debiased if leaf.is_compact else plain
        grad = grad.to(mean.dtype).contiguous()
        fused_adamw_(
            *([param], [grad if factor == 1 else grad * factor], [mean], [square], [], [steps]),
            lr=lr,
            beta1=beta1,
            beta2=beta2,
            weight_decay=settings.weight_decay if leaf.decays else 0.0,
            eps=settings.eps,
            amsgrad=False,
            maximize=False,
        )

    def write(leaf: Leaf, out: Updated) -> None:
        old = () if settings.donate else (leaf.param.detach(), leaf.mean, leaf.square)
        start = 0
        for grad, param, mean, square, *sources in eager.tiles(leaf.grad.detach(), *out, *old):
            for tile, source in zip((param, mean, square), sources, strict=False):
                tile.copy_(source)
            if skip:
                continue
            if leaf.is_compact:
                values = compact.decode(param, mean, square)
                update_(leaf, values[0], grad, *values[1:])
                places = _places(eager.tile_size())[: len(grad)] + (
                    start * noise.ELEMENTS & noise.MASK
                )
                new = compact.encode(values, param.dtype, places, int(count))
                for tile, result in zip((param, mean, square), new, strict=True):
                    tile.copy_(result)
                start += len(grad)
            else:
                update_(leaf, wide := param.to(mean.dtype), grad, mean, square)
                if wide is not param:
                    param.copy_(wide)

    return write, _next_step(settings)


@functools.lru_cache(maxsize=1)
def _places(count: int) -> Tensor:
    return noise.ramp(count, noise.ELEMENTS, torch.device("cpu"))
