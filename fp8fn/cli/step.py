"""The training step, as a pure function."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fp8fn
from fp8fn import optim

WARMUP_STEPS = 10
MAX_GRAD_NORM = 1.0


class Training(NamedTuple):
    """Everything that a step changes."""

    params: dict[str, Tensor]
    state: Any
    opt_state: Any


Step = Callable[[Training, Tensor], tuple[Training, Tensor, Tensor]]


def make_optimizer(lr: float) -> optim.Optimizer:
    """AdamW at a constant rate after a linear warm-up. Norms and biases are not decayed."""
    return optim.adamw(
        lambda step: lr * ((step + 1) / WARMUP_STEPS).clamp_max(1),
        betas=(0.9, 0.95),
        decay=lambda param: param.ndim > 1,
    )


def start(model: fp8fn.Transformed, optimizer: optim.Optimizer, device: torch.device) -> Training:
    """The state before the first step, on `device`."""
    params = {name: param.to(device) for name, param in model.init()[0].items()}
    return Training(params, model.init_state(device=device), optimizer.init(params))


def logits(model: fp8fn.Transformed, params: Any, state: Any, tokens: Tensor) -> Tensor:
    """The model's logits in fp32. On a GPU its activations are bf16."""
    with torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda):
        return model.apply(params, state, tokens, use_cache=False).logits.float()


def loss(model: fp8fn.Transformed, params: Any, state: Any, batch: Tensor) -> Tensor:
    """The mean cross-entropy of each next token."""
    predicted = logits(model, params, state, batch[:, :-1])
    return F.cross_entropy(predicted.flatten(0, 1), batch[:, 1:].flatten())


def make_step(
    model: fp8fn.Transformed, optimizer: optim.Optimizer, *, accumulate: int, compile: bool
) -> Step:
    """A function from a `Training` and a batch to the next one, the loss and the gradient norm.

    A step whose loss or gradient is not finite changes nothing.
    """

    def gradients(params: Any, state: Any, batch: Tensor) -> Any:
        return fp8fn.value_and_grad(loss, argnums=(1, 2))(model, params, state, batch)

    def update(old: Training, value: Tensor, grads: Any, observed: Any) -> tuple[Training, Tensor]:
        grads, norm = optim.clip_by_global_norm(grads, MAX_GRAD_NORM)
        params, opt_state = optimizer.update(old.params, grads, old.opt_state)
        new = Training(params, fp8fn.update_state(old.state, observed), opt_state)
        return optim.where(value.isfinite() & norm.isfinite(), new, old), norm

    if compile:  # apart, so that the graph does not grow with the number of microbatches
        gradients = torch.compile(gradients, fullgraph=True, dynamic=False)
        update = torch.compile(update, fullgraph=True, dynamic=False)

    def step(old: Training, batch: Tensor) -> tuple[Training, Tensor, Tensor]:
        parts = [part.clone() for part in batch.tensor_split(accumulate)]
        value, (grads, observed) = optim.accumulate(
            lambda part: gradients(old.params, old.state, part),
            parts,
            weights=[len(part) for part in parts],
        )
        new, norm = update(old, value, grads, observed)
        return new, value, norm

    return step
