"""`value_and_grad` of a parallelized model."""

import functools
from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, Self

import torch
from torch import Tensor, nn

from fp8fn._autodiff.enclosing import mapped_axes
from fp8fn._checks import some
from fp8fn._internals import is_transformed
from fp8fn._layers.cross_entropy import IGNORED, as_labels
from fp8fn._model.arguments import Params, check_names, check_params
from fp8fn._model.calls import Buffers
from fp8fn._model.context import Context
from fp8fn._model.huggingface.loss import shifted
from fp8fn._model.load import Load
from fp8fn._model.transform import Transformed
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._pipeline import microbatches
from fp8fn.parallel._pipeline.gradients import Leaves
from fp8fn.parallel._pipeline.microbatches import Microbatch
from fp8fn.parallel._pipeline.passes import Call, Passes
from fp8fn.parallel._pipeline.probe import asks_for_balancing, label_shift
from fp8fn.parallel._pipeline.tally import Tally
from fp8fn.parallel._sharding.specs import P

_WHERE = "value_and_grad"
_OF_ONE_CALL = ("num_items_in_batch", "fp8_weights")


class _Microbatched(Transformed):
    """The base of `Parallelized`, which sets these attributes."""

    specs: dict[str, P]
    microbatches: int
    _axes: list[Axis]
    _config: Any
    _shift: int | None  # as from `label_shift`, if the batch is split
    _needs_logits: set[bool]  # has True once `loss` has refused the model
    _fields: Mapping[str, Any] = {}

    @torch.compiler.disable
    def value_and_grad(
        self,
        params: Params,
        state: Any,
        /,
        *args: Any,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        ignore_index: int = IGNORED,
        frozen: Collection[str] | None = None,
        buffers: Buffers | None = None,
        with_load: bool = False,
        load_mask: Tensor | None = None,
        balance_microbatches: bool = False,
        **kwargs: Any,
    ) -> tuple[Any, tuple[dict[str, Tensor], Any]]:
        """`(loss, (grads, observed))` for the whole batch, from this rank's shards, on any mesh.

        That is `fp8fn.value_and_grad` of `loss` under `shard_map`, so call it outside of both. The
        arguments are those of `loss`, and this rank's rows run as `microbatches`. A model that
        `loss` refuses holds a microbatch's logits. `grads` leaves out `Quantized` parameters and
        those in `frozen`, by default the model's. Backward runs without autocast.

        With `with_load`, the value is what `loss_with_load` gives for `buffers` and `load_mask`,
        and the gradients are those of `loss + load.loss`.

        A balancing loss needs the whole batch's counts first, so several microbatches cost it an
        extra forward pass. With `balance_microbatches` there is none: each has a loss of its own,
        weighted by its labels, as under `optim.accumulate`.
        """
        if is_transformed() or mapped_axes():
            raise ValueError(f"{_WHERE}: call it outside of shard_map and of torch.func.")
        if torch.is_inference_mode_enabled():
            raise ValueError(f"{_WHERE}: there are no gradients under torch.inference_mode().")
        check_params(params, self._shapes, _WHERE)
        frozen = self.frozen if frozen is None else [frozen] if isinstance(frozen, str) else frozen
        if unknown := [repr(name) for name in frozen if name not in params]:
            raise ValueError(f"{_WHERE}: frozen takes names of parameters, not {some(unknown)}.")
        leaves = Leaves(params, state, frozen)
        if self.microbatches > 1:
            leaves.widen()
        value = self._mean_loss(
            leaves.params,
            leaves.state,
            buffers,
            Microbatch(args, kwargs, None, load_mask),
            (labels, shift_labels, ignore_index),
            with_load=with_load,
            differentiate=True,
            balance_microbatches=balance_microbatches,
        )
        return value, leaves.gradients(self.specs, self._axes)

    def _mean_loss(
        self,
        params: dict[str, Any],
        state: Any,
        buffers: Buffers | None,
        batch: Microbatch,
        target: tuple[Any, Any, int],
        *,
        with_load: bool,
        differentiate: bool = False,
        balance_microbatches: bool = False,
    ) -> Any:
        """The loss, or the loss and the `Load`. Only `value_and_grad` runs backward."""
        where = _WHERE if differentiate else "loss"
        device = check_params(params, self._shapes, where)
        count, has_labels = self.microbatches if differentiate else 1, target[0] is not None
        is_asked = has_labels and asks_for_balancing(self._config, batch.kwargs)
        batch = self._labelled(where, batch, *target)
        batches = microbatches.split(where, batch, count) if self.microbatches > 1 else [batch]
        balance = bool(self._balanced) and (is_asked or with_load)
        tally = functools.partial(Tally, self, device, count=with_load, balance=balance)
        buffers = self.buffers if buffers is None else buffers
        # Here, so that all ranks raise, and not just the first stage's.
        check_names("buffers", buffers, self.buffers, where)
        self._table.state_inputs(state, device)
        call = Call(params, state, buffers, batches, _loss, self._weights(batches, device), tally())
        if balance and count > 1 and not balance_microbatches:
            ahead = call._replace(tally=tally())
            with torch.random.fork_rng([device] * (device.type == "cuda")):
                self._passes(ahead, differentiate=False).run()
            call.tally.known = ahead.tally.chosen
        (passes := self._passes(call, differentiate=differentiate)).run()
        terms = [x * call.weights[number] for number, x in passes.results.items()]
        loss, term = self._from_last_stage(call, sum(terms), call.tally.loss)  # type: ignore[arg-type]
        return (loss, Load(self._counts(call.tally), term)) if with_load else loss + term

    def _labelled(
        self,
        where: str,
        batch: Microbatch,
        labels: Any,
        shift_labels: Any,
        ignore_index: int,
    ) -> Microbatch:
        """With each token's label. A batch that is not split may leave `labels` to the model."""
        kwargs = dict(batch.kwargs)
        if (labels is None) == (shift_labels is None):
            raise ValueError(f"{where}: pass either labels= or shift_labels=.")
        others = [name for name in _OF_ONE_CALL if kwargs.pop(name, None) is not None]
        if others or kwargs.pop("reduction", "mean") != "mean":
            raise ValueError(
                f"{where}: this is the mean over the whole batch's labels, and casts the weights "
                f"itself. It takes no {some(others or ['reduction'])}."
            )
        ids = as_labels(where, shift_labels if labels is None else labels)
        ids = ids if ignore_index == IGNORED else ids.masked_fill(ids == ignore_index, IGNORED)
        is_asked = asks_for_balancing(self._config, kwargs)
        if self._balanced or (is_asked and labels is None):  # a `Tally` has that loss
            kwargs["output_router_logits"] = False
        if labels is None:
            return batch._replace(kwargs=kwargs, labels=ids)
        if self.microbatches == 1:
            return batch._replace(kwargs=kwargs | {"labels": ids})
        if is_asked and not self._balanced:
            raise ValueError(
                f"{where}: this model's balancing loss is of its own kind, and would be that of "
                "one stage or microbatch. Pass output_router_logits=False."
            )
        if self._shift is None:
            raise NotImplementedError(
                f"{where}: this model's own loss is no plain cross-entropy, so it cannot be put "
                "together from stages or microbatches. For that, pass shift_labels=."
            )
        return batch._replace(kwargs=kwargs, labels=shifted(ids, self._shift, IGNORED))

    def _weights(self, batches: list[Microbatch], device: torch.device) -> Tensor:
        """Each microbatch's share of the labels of all ranks."""
        if len(batches) == 1:
            return torch.ones(1, device=device)
        counts = torch.stack([(batch.labels != IGNORED).sum() for batch in batches])  # type: ignore[union-attr]
        for axis in [axis for axis in self._axes if axis.name in ("replica", "dp", "ep")]:
            counts = wire.reduce(counts, axis)
        return counts / counts.sum().clamp_min(1)

    def _counts(self, tally: Tally) -> dict[str, Tensor]:
        if not tally.counts:
            return {}
        counts = torch.cat(list(tally.counts.values()))
        for axis in self._axes:
            if axis.name != "tp" or self._plan.sequence_parallel:  # type: ignore[attr-defined]
                counts = wire.reduce(counts, axis)
        sizes = [len(own) for own in tally.counts.values()]
        return dict(zip(tally.counts, counts.split(sizes), strict=True))

    def _find_shift(self, module: nn.Module, training: bool | None) -> int | None:
        return label_shift(module, training) if self.microbatches > 1 else None

    def _passes(self, call: Call, *, differentiate: bool) -> Passes:
        return Passes(self, call, differentiate=differentiate)

    def _from_last_stage(self, call: Call, loss: Tensor, term: Tensor) -> tuple[Tensor, Tensor]:
        return loss, term

    def _bound(self, buffers: Buffers, **fields: Any) -> Self:
        """A shallow copy whose calls have these buffers, and these fields in their `Context`."""
        copy = object.__new__(type(self))
        vars(copy).update(vars(self), buffers=buffers, _fields=fields)
        return copy

    def _with_fields(self, context: Context) -> Context:
        return replace(context, **self._fields) if self._fields else context


def _loss(model: Any, params: Any, state: Any, batch: Microbatch) -> Tensor:
    args, kwargs = (params, state, *batch.args), batch.kwargs
    if not model._needs_logits:
        try:
            return model.loss(*args, shift_labels=batch.labels, **kwargs)
        except NotImplementedError:
            model._needs_logits.add(True)
    result = model.apply(*args, **kwargs)
    if batch.labels is None:
        return result.loss
    return model.cross_entropy(getattr(result, "logits", result), batch.labels)
