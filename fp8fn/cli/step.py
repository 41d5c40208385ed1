"""The training step, as a function of explicit state."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from types import MappingProxyType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fp8fn
from fp8fn import optim, parallel
from fp8fn.cli import balancing
from fp8fn.cli.batches import Batch
from fp8fn.parallel import P, Parallelized

MAX_GRAD_NORM = 1.0

Tensors = dict[str, Tensor]


class Training(NamedTuple):
    """Everything that a step changes, and under adapters the base. Each rank holds its shards.

    Attributes:
        biases: the routers' buffers that move against the load. They replace the model's own.
    """

    params: dict[str, Tensor]
    state: Any
    opt_state: Any
    frozen: Mapping[str, Any] = MappingProxyType({})
    biases: Mapping[str, Tensor] = MappingProxyType({})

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


def has_stages(model: Parallelized) -> bool:
    return "pp" in (model.mesh.mesh_dim_names or ())


def my_share(model: Parallelized, batch: Batch) -> Batch:
    """This rank's sequences of a batch that every rank has."""
    mesh, ranks, rank = model.mesh, 1, 0
    for axis in [mesh[name] for name in mesh.mesh_dim_names or () if name in ("dp", "ep")]:
        ranks, rank = ranks * axis.size(), rank * axis.size() + axis.get_local_rank()
    return batch.share(ranks, rank, mesh.device_type)


def autocast(tokens: Tensor) -> torch.autocast:
    """On a GPU the activations are bf16."""
    return torch.autocast(tokens.device.type, torch.bfloat16, enabled=tokens.is_cuda)


def make_loss(model: Parallelized, *, chunked: bool = True) -> Callable[..., tuple[Tensor, Any]]:
    """A function of the parameters, the state, routers' biases and `my_share` of a batch.

    It gives the batch's mean cross-entropy, and the `Load` of a mixture of experts or else (). It
    may also be given `cast_weights`. Unless it is `chunked`, it holds all the logits at once.
    """

    def dense(params: Any, state: Any, biases: Any, batch: Batch, casts: Any) -> Any:
        options = batch.options | ({"fp8_weights": casts} if casts else {})
        with autocast(batch.tokens):
            if chunked:
                options["shift_labels"] = batch.labels
                return model.loss(params, state, batch.tokens, **options), ()
            logits = model.apply(params, state, batch.tokens, **options).logits
        return model.cross_entropy(logits, batch.labels), ()

    def routed(params: Any, state: Any, biases: Any, batch: Batch, casts: Any) -> Any:
        args = params, state, model.buffers | biases, batch.tokens
        options: dict[str, Any] = {"fp8_weights": casts or None, "load_mask": batch.in_use}
        options |= batch.options
        with autocast(batch.tokens):
            if chunked:
                return model.loss_with_load(*args, shift_labels=batch.labels, **options)
            result, load = model.apply_with_load(*args, **options)
        return model.cross_entropy(result.logits, batch.labels), load

    loss = routed if balancing.has_routers(model) else dense
    specs = model.specs, P(), P(), model.batch_spec, P()
    mapped = parallel.shard_map(loss, model.mesh, specs, P())
    return lambda params, state, biases, batch, casts=(): mapped(
        params, state, dict(biases), batch, casts
    )


@dataclass(frozen=True)
class Step:
    """A function from a `Training` and a batch to the next one, and the step's figures by name.

    It donates the `Training` that it gets. A step that is not finite changes nothing.
    """

    model: Parallelized
    optimizer: optim.Optimizer
    accumulate: int = 1
    chunked: bool = True

    def __call__(self, old: Training, batch: Batch) -> tuple[Training, Tensors]:
        figures, grads, observed, counts = self._gradients(old, batch)
        skip = ~(figures["loss"].isfinite() & figures["grad_norm"].isfinite())
        factor = optim.clip_factor(figures["grad_norm"], MAX_GRAD_NORM)
        biases = balancing.moved(self.model, dict(old.biases), counts, skip)
        # Some families keep them among the parameters, where they must not decay.
        held = balancing.moved(
            self.model, balancing.biases_in(self.model, old.params), counts, skip
        )
        params, opt_state = self.optimizer.update(
            old.params, grads, old.opt_state, grad_factor=factor, skip=skip, donate=True
        )
        state = optim.where(skip, old.state, fp8fn.update_state(old.state, observed))
        new = Training(params | held, state, opt_state, old.frozen, biases)
        return new, figures | balancing.figures(counts)

    def try_out(self, now: Training, batch: Batch) -> list[float]:
        """The loss and the gradient norm that a step would have. Nothing changes."""
        figures = self._gradients(now, batch)[0]
        return torch.stack([figures["loss"], figures["grad_norm"]]).tolist()

    def _gradients(self, now: Training, batch: Batch) -> tuple[Tensors, Any, Any, Tensors]:
        """The losses and the norm, the gradients, the observations, and each expert's tokens."""
        run = self._through_stages if has_stages(self.model) else self._one_by_one
        losses, grads, observed, counts = run(now, batch.split(self.accumulate))
        norm = parallel.global_norm(grads, specs_of(self.model, grads), self.model.mesh)
        return {"loss": losses["loss"], "grad_norm": norm} | losses, grads, observed, counts

    def _through_stages(
        self, now: Training, parts: list[Batch]
    ) -> tuple[Tensors, Any, Any, Tensors]:
        """The model splits this rank's rows into the same parts again."""
        model, mine = self.model, Batch.joined([my_share(self.model, part) for part in parts])
        with autocast(mine.tokens):
            (loss, load), (grads, observed) = model.value_and_grad(
                *(now.weights, now.state, mine.tokens),
                shift_labels=mine.labels,
                frozen=now.frozen,
                buffers=model.buffers | dict(now.biases),
                with_load=True,
                load_mask=mine.in_use if balancing.has_routers(model) else None,
                balance_microbatches=True,
                **mine.options,
            )
        term = {"balancing_loss": load.loss} if balancing.has_loss(model) else {}
        return {"loss": loss} | term, grads, observed, load.counts

    def _one_by_one(self, now: Training, parts: list[Batch]) -> tuple[Tensors, Any, Any, Tensors]:
        model, params = self.model, for_compute(now.params)
        loss_of = make_loss(model, chunked=self.chunked)
        casts = model.cast_weights(params | dict(now.frozen), now.state) if len(parts) > 1 else ()
        counts: Tensors = {}

        def objective(params: Tensors, state: Any, part: Batch) -> tuple[Tensor, Any]:
            loss, load = loss_of(params | dict(now.frozen), state, now.biases, part, casts)
            if balancing.has_loss(model):
                return loss + load.loss, ({"loss": loss, "balancing_loss": load.loss}, load.counts)
            return loss, ({"loss": loss}, load.counts if load else {})

        gradients = fp8fn.value_and_grad(objective, argnums=(0, 1), has_aux=True)

        def of_part(part: Batch) -> tuple[Tensors, Any]:
            (_, (losses, own)), grads = gradients(params, now.state, my_share(model, part))
            counts.update({name: counts.get(name, 0) + x for name, x in own.items()})
            return losses, grads

        weights = [part.counted for part in parts]
        losses, (grads, observed) = optim.accumulate(of_part, parts, weights=weights)
        return losses, grads, observed, counts
