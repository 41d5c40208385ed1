"""The training step, as a function of explicit state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fp8fn
from fp8fn import optim, parallel
from fp8fn.cli.batches import Batch
from fp8fn.parallel import P, Parallelized

MAX_GRAD_NORM = 1.0


class Training(NamedTuple):
    """Everything that a step changes, and under adapters the base. Each rank holds its shards."""

    params: dict[str, Tensor]
    state: Any
    opt_state: Any
    frozen: Mapping[str, Any] = MappingProxyType({})

    @property
    def weights(self) -> dict[str, Any]:
        """All parameters, as the model takes them."""
        return {**for_compute(self.params), **self.frozen}

    @property
    def updates(self) -> int:
        """The steps that were not skipped. Each optimizer of a partition counts the same."""
        states = [self.opt_state] if "step" in self.opt_state else self.opt_state.values()
        return int(next(iter(states))["step"])


def for_compute(params: Mapping[str, Any]) -> dict[str, Any]:
    """A CPU computes in fp32, because a bf16 matmul is very slow on many."""
    return {n: x.float() if isinstance(x, Tensor) and x.is_cpu else x for n, x in params.items()}


def specs_of(model: Parallelized, params: Mapping[str, Any]) -> dict[str, P]:
    return {name: model.specs[name] for name in params}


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


@dataclass(frozen=True)
class Step:
    """A function from a `Training` and a batch to the next one, the loss and the gradient norm.

    It donates the `Training` that it gets. A step that is not finite changes nothing.
    """

    model: Parallelized
    optimizer: optim.Optimizer
    accumulate: int = 1
    chunked: bool = True

    def __call__(self, old: Training, batch: Batch) -> tuple[Training, Tensor, Tensor]:
        loss, norm, grads, observed = self._gradients(old, batch)
        skip = ~(loss.isfinite() & norm.isfinite())
        factor = optim.clip_factor(norm, MAX_GRAD_NORM)
        params, opt_state = self.optimizer.update(
            old.params, grads, old.opt_state, grad_factor=factor, skip=skip, donate=True
        )
        state = optim.where(skip, old.state, fp8fn.update_state(old.state, observed))
        return Training(params, state, opt_state, old.frozen), loss, norm

    def try_out(self, now: Training, batch: Batch) -> list[float]:
        """The loss and the gradient norm that a step would have. Nothing changes."""
        return torch.stack(self._gradients(now, batch)[:2]).tolist()

    def _gradients(self, now: Training, batch: Batch) -> tuple[Tensor, Tensor, Any, Any]:
        model, params = self.model, for_compute(now.params)
        loss_of, parts = make_loss(model, chunked=self.chunked), batch.split(self.accumulate)
        casts = model.cast_weights(params | dict(now.frozen), now.state) if len(parts) > 1 else ()

        def part_loss(params: dict[str, Tensor], state: Any, part: Batch) -> Tensor:
            return loss_of(params | dict(now.frozen), state, part, casts)

        gradients = fp8fn.value_and_grad(part_loss, argnums=(0, 1))
        loss, (grads, observed) = optim.accumulate(
            lambda part: gradients(params, now.state, my_share(model, part)),
            parts,
            weights=[part.counted for part in parts],
        )
        norm = parallel.global_norm(grads, specs_of(model, grads), model.mesh)
        return loss, norm, grads, observed
