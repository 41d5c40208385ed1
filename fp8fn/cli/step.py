"""The training step, as a function of explicit state."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fp8fn
from fp8fn import optim, parallel
from fp8fn.cli.batches import Batch
from fp8fn.optim._presets import preset
from fp8fn.parallel import P, Parallelized

WARMUP_STEPS = 10
MAX_GRAD_NORM = 1.0


class Training(NamedTuple):
    """Everything that a step changes. Each rank holds its shards."""

    params: dict[str, Tensor]
    state: Any
    opt_state: Any


TrainStep = Callable[[Training, Batch], tuple[Training, Tensor, Tensor]]


def make_optimizer(name: str, lr: float, module: Any, model: Parallelized) -> optim.Optimizer:
    """At a constant rate after a linear warm-up."""

    def rate(step: Tensor) -> Tensor:
        return lr * ((step + 1) / WARMUP_STEPS).clamp_max(1)

    return preset(name, module, rate, model.specs, model.mesh)


def for_compute(params: dict[str, Tensor]) -> dict[str, Tensor]:
    """A CPU computes in fp32, because a bf16 matmul is very slow on many."""
    return {name: param.float() if param.is_cpu else param for name, param in params.items()}


def my_share(model: Parallelized, batch: Batch) -> Batch:
    """This rank's sequences of a batch that every rank has."""
    dp = model.mesh["dp"]
    return batch.share(dp.size(), dp.get_local_rank(), model.mesh.device_type)


def autocast(tokens: Tensor) -> torch.autocast:
    """On a GPU the activations are bf16."""
    return torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda)


def make_loss(model: Parallelized, *, chunked: bool = True) -> Callable[..., Tensor]:
    """A function of the parameters, the state and `my_share` of a batch: the batch's mean loss.

    It may also be given `cast_weights`. Unless it is `chunked`, it holds all the logits at once.
    """

    def loss(params: Any, state: Any, batch: Batch, casts: Any) -> Tensor:
        options = batch.options | ({"fp8_weights": casts} if casts else {})
        with autocast(batch.tokens):
            if chunked:
                return model.loss(params, state, batch.tokens, shift_labels=batch.labels, **options)
            logits = model.apply(params, state, batch.tokens, **options).logits
        return model.cross_entropy(logits, batch.labels)

    mapped = parallel.shard_map(loss, model.mesh, (model.specs, P(), model.batch_spec, P()), P())
    return lambda params, state, batch, casts=(): mapped(params, state, batch, casts)


def make_step(
    model: Parallelized, optimizer: optim.Optimizer, *, accumulate: int, chunked: bool = True
) -> TrainStep:
    """A function from a `Training` and a batch to the next one, the loss and the gradient norm.

    It donates the `Training` that it gets. A step that is not finite changes nothing.
    """
    gradients = fp8fn.value_and_grad(make_loss(model, chunked=chunked), argnums=(0, 1))

    def step(old: Training, batch: Batch) -> tuple[Training, Tensor, Tensor]:
        parts, weights = batch.split(accumulate), for_compute(old.params)
        casts = model.cast_weights(weights, old.state) if accumulate > 1 else ()
        loss, (grads, observed) = optim.accumulate(
            lambda part: gradients(weights, old.state, my_share(model, part), casts),
            parts,
            weights=[part.counted for part in parts],
        )
        norm = parallel.global_norm(grads, model.specs, model.mesh)
        skip = ~(loss.isfinite() & norm.isfinite())
        factor = optim.clip_factor(norm, MAX_GRAD_NORM)
        params, opt_state = optimizer.update(
            old.params, grads, old.opt_state, grad_factor=factor, skip=skip, donate=True
        )
        state = optim.where(skip, old.state, fp8fn.update_state(old.state, observed))
        return Training(params, state, opt_state), loss, norm

    return step
