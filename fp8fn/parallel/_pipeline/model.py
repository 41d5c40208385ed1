"""A parallelized model on a mesh with the axis "pp"."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._internals import is_tracked, torch_pytree
from fp8fn._layers.cross_entropy import IGNORED
from fp8fn._model.arguments import Params, check_params
from fp8fn._model.calls import Buffers, Tensors
from fp8fn._model.load import Load
from fp8fn._model.selection import Selection
from fp8fn._names import is_inside
from fp8fn.kernels.formats import wide
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import axis_of, span
from fp8fn.parallel._model.parallelize import Parallelized
from fp8fn.parallel._pipeline import messages, standins
from fp8fn.parallel._pipeline.link import FORWARD
from fp8fn.parallel._pipeline.messages import Entry, Form, dtype_of
from fp8fn.parallel._pipeline.microbatches import Microbatch, check_by_token
from fp8fn.parallel._pipeline.passes import Call
from fp8fn.parallel._pipeline.probe import asks_for_balancing, probe
from fp8fn.parallel._pipeline.relay import Relay
from fp8fn.parallel._pipeline.schedule import Schedule
from fp8fn.parallel._pipeline.stages import Stage, Stages, cut
from fp8fn.parallel._pipeline.tally import Tally
from fp8fn.parallel._sharding.specs import P


class Pipelined(Parallelized):
    """A parameter of other ranks' stages is an empty tensor, so all ranks have the same names.

    Each stage runs as a part: a `Parallelized` on the other axes, which shares the skeleton.
    """

    def __init__(
        self,
        module: nn.Module,
        mesh: DeviceMesh,
        selection: Selection,
        training: bool | None,
        *options: Any,
        stages: Stages,
    ) -> None:
        self._pp, self._flow = axis_of("parallelize", mesh["pp"]), probe(module, training)
        self._stages = cut(module, self._flow, self._pp.size, stages)
        for name in (*selection.recomputed, *selection.compiled):
            if is_inside(self._flow.blocks[0], name):
                raise ValueError(
                    f"parallelize: {name!r} holds the blocks of several stages, so it cannot be "
                    "recomputed or compiled. Make remat and compile match the blocks."
                )
        super().__init__(module, mesh, selection, training, *options)
        own = self._stages[self._pp.rank :: self._pp.size]
        self._parts = {stage: self._part(stage) for stage in own}
        self.specs = {name: self._placed(name, spec) for name, spec in self.specs.items()}
        self._lay_out()
        sizes = ", ".join(str(stage.stop - stage.start) for stage in self._stages)
        kind = "interleaved 1F1B" if len(own) > 1 else "1F1B"
        self._summary += (
            f"\n  in stages of {sizes} blocks: {kind}, {self.microbatches} microbatches"
        )

    def _wrap(self, module: nn.Module, copy: nn.Module) -> None:
        super()._wrap(module, copy)
        standins.install(copy, self._flow, self._stages)

    def _find_shift(self, module: nn.Module, training: bool | None) -> int | None:
        return self._flow.shift

    def _part(self, stage: Stage) -> Parallelized:
        part = object.__new__(Parallelized)
        vars(part).update(vars(self), _audited=set(), _table=copy.copy(self._table))
        part._sharded = {name: x for name, x in self._sharded.items() if name in stage.modules}
        part._table.held = {k: x for k, x in self._table.held.items() if x.layer in stage.modules}
        return part

    def _placed(self, name: str, spec: P) -> P:
        """A scalar cannot be empty, so every rank has it."""
        ranks = {stage.index % self._pp.size for stage in self._stages if name in stage.params}
        if len(ranks) == self._pp.size or self._params[name].ndim == 0:
            return spec
        return P(*spec.dims, parts=spec.parts, only={"pp": sorted(ranks)})

    @functools.cached_property
    def _schedule(self) -> Schedule:
        return Schedule(list(self._parts), self.mesh, self.microbatches)

    def _passes(self, call: Call, *, differentiate: bool) -> Relay:
        return Relay(self, call, differentiate=differentiate)

    def _from_last_stage(self, call: Call, loss: Any, term: Tensor) -> tuple[Tensor, Tensor]:
        both = wire.reduce(
            torch.stack([torch.zeros_like(term).double() + loss, term.double()]), self._pp
        )
        dtype = functools.reduce(torch.promote_types, map(dtype_of, call.params.values()))
        return both[0].to(wide(dtype)), both[1].to(term.dtype)

    def _likely_form(self, stage: Stage, call: Call, differentiate: bool) -> Form:
        """In a trace there is no stage before, so the message is taken from the trial's."""
        tokens = check_by_token("apply", call.batches[0])
        rows, length = self._shard_sequence(tokens).shape
        if self._plan.sequence_parallel:
            length = span(length, self._tp.size, self._tp.rank)[1]
        slots = sorted(str(x) for x in self._flow.reads[0] if x in call.params)
        outside = [x for x in slots if not is_inside(x, self._flow.blocks[0])]
        usual = dtype_of(call.params[(outside or slots)[0]])  # the embedding's

        def make(_: Any, entry: Entry) -> Tensor:
            is_real, shape = (
                entry.dtype.is_floating_point,
                standins.resized(entry.shape, rows, length),
            )
            x = torch.empty(shape, dtype=usual if is_real else entry.dtype, device="meta")
            return x.requires_grad_(is_real and differentiate)

        return messages.pack((messages.build(self._flow.forms[stage.start - 1], make), {})).form

    def apply(self, params: Params, state: Any, /, *args: Any, **kwargs: Any) -> Any:
        return self.apply_with_buffers(params, state, self.buffers, *args, **kwargs)[0]

    def apply_with_buffers(  # type: ignore[override]
        self, params: Params, state: Any, buffers: Buffers, /, *args: Any, **kwargs: Any
    ) -> tuple[Any, Tensors]:
        batch = Microbatch(args, kwargs, None, None)
        return self._logits(params, state, buffers, batch, with_load=False)[0], dict(buffers)

    def apply_with_load(
        self,
        params: Params,
        state: Any,
        buffers: Buffers,
        /,
        *args: Any,
        load_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Any, Load]:
        batch = Microbatch(args, kwargs, None, load_mask)
        return self._logits(params, state, buffers, batch, with_load=True)

    def loss(self, params: Params, state: Any, /, *args: Any, **kwargs: Any) -> Tensor:  # type: ignore[override]
        return self._forward_loss(params, state, self.buffers, args, kwargs, with_load=False)

    def loss_with_load(  # type: ignore[override]
        self, params: Params, state: Any, buffers: Buffers, /, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Load]:
        return self._forward_loss(params, state, buffers, args, kwargs, with_load=True)

    def cast_weights(self, params: Params, state: Any) -> dict[str, Any]:
        raise NotImplementedError(
            "cast_weights: on the axis 'pp', value_and_grad casts each stage's weights itself."
        )

    def _forward_loss(
        self, params: Params, state: Any, buffers: Buffers, args: Any, kwargs: Any, with_load: bool
    ) -> Any:
        _check_not_differentiated("loss", params, state)
        labels = kwargs.pop("labels", None), kwargs.pop("shift_labels", None)
        target, mask = (*labels, kwargs.pop("ignore_index", IGNORED)), kwargs.pop("load_mask", None)
        batch = Microbatch(args, kwargs, None, mask)
        return self._mean_loss(dict(params), state, buffers, batch, target, with_load=with_load)

    def _logits(
        self, params: Params, state: Any, buffers: Buffers, batch: Microbatch, *, with_load: bool
    ) -> tuple[Any, Load]:
        """The last stage sends them to the others."""
        from transformers.modeling_outputs import CausalLMOutput

        _check_not_differentiated("apply", params, state)
        if batch.kwargs.get("labels") is not None:
            raise ValueError("apply: on the axis 'pp' it gives only logits. Pass labels to loss.")
        check_by_token("apply", batch)
        if asks_for_balancing(self._config, batch.kwargs):
            batch = batch._replace(kwargs=batch.kwargs | {"output_router_logits": False})
        device, last = check_params(params, self._shapes), self._pp.size - 1
        tally = Tally(self, device, count=with_load, balance=with_load)
        call = Call(
            dict(params), state, buffers, [batch], _logits, torch.ones(1, device=device), tally
        )
        (relay := Relay(self, call, differentiate=False)).run()
        link = relay.link
        if self._pp.rank == last:
            form, (logits,) = messages.pack(relay.results[0])
            for rank in range(last):
                link.send_form(form, rank)
                link.run(link.sends([logits], rank, FORWARD))
        elif link.is_fake:
            raise NotImplementedError("apply: in a trace, only the last rank of 'pp' has logits.")
        else:
            (logits,) = link.buffers(messages.entries(link.receive_form(last)))
            link.run(link.receives([logits], last, FORWARD))
        link.close()
        term = self._from_last_stage(call, 0, tally.loss)[1] if with_load else tally.loss
        return CausalLMOutput(logits=logits), Load(self._counts(tally), term)


def _logits(model: Parallelized, params: Any, state: Any, batch: Microbatch) -> Tensor:
    return model.apply(params, state, *batch.args, **batch.kwargs | {"return_dict": True}).logits


def _check_not_differentiated(where: str, *trees: Any) -> None:
    if any(isinstance(x, Tensor) and is_tracked(x) for x in torch_pytree.tree_leaves(trees)):
        raise ValueError(
            f"{where}: on the axis 'pp' it cannot be differentiated, since a schedule mixes "
            "forward and backward. Call model.value_and_grad(params, state, tokens, labels=labels)."
        )
