"""`transform` on a mesh."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.enclosing import mapped_axes
from fp8fn._internals import torch_pytree
from fp8fn._layers.cross_entropy import IGNORED
from fp8fn._model.arguments import State
from fp8fn._model.calls import Tensors
from fp8fn._model.context import NO_INPUTS, Context, LayerInputs
from fp8fn._model.huggingface import adapters, context_parallel
from fp8fn._model.huggingface.loss import (
    LossLabels,
    as_loss_function,
    has_loss_function,
    has_standard_loss,
)
from fp8fn._model.huggingface.modules import disable_cache
from fp8fn._model.huggingface.sequence_inputs import WholeInputs
from fp8fn._model.huggingface.sequence_plan import SequencePlan, plan_sequence
from fp8fn._model.layer_table import Inputs
from fp8fn._model.load import token_mask
from fp8fn._model.selection import Globs, Recipes, Selection, select
from fp8fn._model.transform import Transformed
from fp8fn._names import join_name
from fp8fn._quantized import Quantized
from fp8fn._recipe import quantizes
from fp8fn._state import Device
from fp8fn.parallel._comm.collectives import sum_over
from fp8fn.parallel._comm.mesh import ALONE, axes_of, span
from fp8fn.parallel._linear import prefetch
from fp8fn.parallel._model import arrangement, experts, mixins
from fp8fn.parallel._model.loss import MeshLosses
from fp8fn.parallel._model.overlap import has_transfers, overlap_layers
from fp8fn.parallel._model.own_loss import COUNTED, OWN_LOSS, OwnLoss
from fp8fn.parallel._pipeline.method import _Microbatched
from fp8fn.parallel._pipeline.probe import probe
from fp8fn.parallel._pipeline.stages import Stages, check_options, cut
from fp8fn.parallel._plan.assign import assign, vocabulary
from fp8fn.parallel._plan.assignment import Assignment
from fp8fn.parallel._ring.sequence import shard_sequence
from fp8fn.parallel._ring.transport import transport
from fp8fn.parallel._sharding.reductions import mean_cross_entropy
from fp8fn.parallel._sharding.shard import region, shard, shardable, unshard
from fp8fn.parallel._sharding.shard_map import check_differentiation
from fp8fn.parallel._sharding.specs import P, match

AXES = ("replica", "dp", "ep", "cp", "tp", "pp")


def parallelize(
    module: nn.Module,
    mesh: DeviceMesh,
    recipe: Recipes = "rowwise",
    *,
    skip: Globs = (),
    remat: Globs = (),
    training: bool | None = None,
    plan: Mapping[str, str] | None = None,
    fp8_ring: bool = False,
    fuse: bool = True,
    compile: Globs = (),
    microbatches: int | None = None,
    stages: Stages = None,
    overlap: bool = False,
) -> "Parallelized":
    """`transform`, with parameters and work sharded over `mesh`. Every rank passes the same module.

    The names of the mesh's axes say what they do:

    - "dp" is FSDP: it shards the batch and every parameter matrix. Weights are gathered in FP8 at
      their use and again for backward, and their gradients are reduce-scattered.
    - "replica" shards the batch alone.
    - "ep" shards the batch and the experts, to which tokens travel by `dispatch` and `combine`.
    - "cp" shards the sequences of a transformers language model, whose attention becomes
      `ring_attention`, with `fp8=fp8_ring`. `apply` takes whole sequences and returns shards.
      Attention that the ring cannot do gathers the sequence instead, with a warning.
    - "tp" shards the layers' features as `plan` says. For a transformers model, the plan is
      derived by default. Print the result to see what that leaves whole.
    - "pp" deals the blocks of a transformers language model to `stages`: their number, or the
      blocks in each. One stage on each rank, the default, runs 1F1B, and more run interleaved.
      Only `value_and_grad` differentiates it. Other ranks' parameters are empty tensors.

    `value_and_grad` splits this rank's rows into `microbatches`, by default one for each rank of
    "pp".

    `plan` gives globs on module names one of these styles:

    - "column", "row": a linear layer as `column_linear` or `row_linear`.
    - "vocabulary": an embedding that is sharded by rows.
    - "split": from this module's first argument on, each rank has only its shard of the tokens.
      Column layers then gather them, and row layers scatter them.
    - "gather": a module that only hands its first argument to column layers, and may read its
      shape. It is gathered once for all of them.
    - "gather_values": a module that reads its first argument, which is gathered in high precision.

    With `overlap`, column and row layers under "split" multiply some tokens while others travel.

    A LoRA layer takes a style as its base layer would, so a PEFT model needs no other plan.

    Call `apply` in the body of `shard_map`, with `specs` for the parameters, `P()` for the state
    and `batch_spec` for the batch.
    """
    selection = select(module, recipe, skip, remat, compile)
    ranks = {axis.name: axis.size for axis in axes_of("parallelize", mesh)}.get("pp", 1)
    check_options(ranks, stages, microbatches)
    options = module, mesh, selection, training, plan, fp8_ring, fuse, microbatches or ranks
    if ranks == 1:
        return Parallelized(*options, overlap)
    from fp8fn.parallel._pipeline.model import Pipelined  # a subclass

    return Pipelined(*options, overlap, stages=stages)


def check_mesh(
    module: nn.Module, *, plan: Mapping[str, str] | None = None, stages: Stages = None, **sizes: int
) -> None:
    """Raise if the module or the plan does not fit a mesh of these sizes. It needs no ranks."""
    assignment, _ = _assign(module, plan, sizes, 0)
    arrangement.specs_of(module, assignment, sizes.get("dp", 1), sizes.get("ep", 1))
    check_options(sizes.get("pp", 1), stages, None)
    if sizes.get("pp", 1) > 1:
        cut(module, probe(module, None), sizes["pp"], stages)


def _assign(
    module: nn.Module, plan: Mapping[str, str] | None, sizes: Mapping[str, int], tp_rank: int
) -> tuple[Assignment, SequencePlan | None]:
    if any(name not in AXES for name in sizes):
        raise ValueError(f"parallelize: the mesh has axes {tuple(sizes)}, but they can be {AXES}.")
    if plan is not None and "tp" not in sizes:
        raise ValueError(
            f"parallelize: a plan needs the axis 'tp', but the mesh has {tuple(sizes)}."
        )
    experts.check_experts(module, sizes.get("ep", 1))
    sequence = None
    if sizes.get("cp", 1) > 1:
        adapters.check_axes(module, sizes, "cp")
        sequence = plan_sequence(module)
    may_split = not (sequence and sequence.gathers)
    assignment = assign(module, plan, sizes.get("tp", 1), tp_rank, may_split)
    if assignment.sequence_parallel and not may_split:
        raise ValueError(
            "parallelize: on the axis 'cp' this model gathers whole sequences in places, which it "
            "cannot while 'tp' splits the tokens too. Leave 'split' out of the plan."
        )
    is_derived = plan is None and sizes.get("tp", 1) > 1
    by_tp = "tp" if assignment.sequence_parallel or is_derived else None
    adapters.check_axes(module, sizes, by_tp)
    return assignment, sequence


class Parallelized(_Microbatched, Transformed):
    """What `parallelize` returns. Its parameters are this rank's shards.

    If the head is a column layer, the logits are sharded by vocabulary. The `loss` of a
    transformers causal language model is that of the whole batch.

    Attributes:
        mesh: the mesh.
        specs: each parameter's spec, by name. Gradients and AdamW's moments have the same.
        batch_spec: the spec of a tensor whose first dim is the batch.
        microbatches: into how many `value_and_grad` splits this rank's rows.
        shards_logits: whether "tp" shards the logits of a language model by vocabulary.
        dropout_rank: a number for this rank's seed, which ranks with the same activations share.
    """

    def __init__(
        self,
        module: nn.Module,
        mesh: DeviceMesh,
        selection: Selection,
        training: bool | None,
        plan: Mapping[str, str] | None,
        fp8_ring: bool,
        fuse: bool,
        microbatches: int = 1,
        overlap: bool = False,
    ) -> None:
        axes = {axis.name: axis for axis in axes_of("parallelize", mesh)}
        self._dp, self._ep, self._cp, self._tp = (axes.get(name, ALONE) for name in AXES[1:5])
        sizes = {name: axis.size for name, axis in axes.items()}
        self._plan, self._sequence = _assign(module, plan, sizes, self._tp.rank)
        self._plan.check_recomputed(selection.recomputed)
        self._overlap = overlap and has_transfers(self._tp, self._plan.sequence_parallel)
        super().__init__(module, selection, training, fuse)

        self.mesh, self.microbatches, self._axes = mesh, microbatches, list(axes.values())
        self._config = getattr(adapters.base_model(module), "config", None)
        self._shift, self._needs_logits = self._find_shift(module, training), set()
        self.specs = arrangement.specs_of(module, self._plan, self._dp.size, self._ep.size)
        batch_axes = tuple(name for name in axes if name in ("replica", "dp", "ep"))
        self.batch_spec = P(batch_axes[0] if len(batch_axes) == 1 else batch_axes or None)
        self._busy_axes = tuple(name for name, size in sizes.items() if size > 1 and name != "pp")
        self._token_axes = [axes[name] for name in self._busy_axes if name != "tp"]
        self._has_loss_function = any(map(has_loss_function, module.modules()))
        self._shard_sequence = functools.partial(shard_sequence, axis=self._cp)
        self._vocabulary = vocabulary(module, self._plan, self._tp)
        classes, scattered = (self._vocabulary or [ALONE])[0], self._plan.sequence_parallel
        self.shards_logits, self.dropout_rank = classes.size > 1, 0
        for axis in self._axes:
            is_replicated = axis.name == "tp" and not scattered
            self.dropout_rank = self.dropout_rank * axis.size + (0 if is_replicated else axis.rank)
        balanced = bool(self._balanced)
        self._losses = MeshLosses(self._token_axes, self._cp, classes, balanced, scattered)
        self._whole_inputs = self._sequence and WholeInputs(
            module, self._sequence, transport(self._cp, fp8_ring)
        )
        self._has_own_loss = not any(map(has_standard_loss, module.modules()))
        self._has_own_loss |= bool(self._whole_inputs and self._whole_inputs.has_own_loss)
        for name, buffer in self.buffers.items():
            self.buffers[name] = buffer if buffer.is_meta else buffer.to(mesh.device_type)
        self._lay_out()
        self._summary += f"\n  on the mesh {', '.join(f'{k}={n}' for k, n in sizes.items())}"
        self._summary += self._plan.describe()
        if self._sequence and self._sequence.no_ring:
            self._summary += f"\n  {context_parallel.gathering_note(self._sequence)}"

    def _lay_out(self) -> None:
        self._layouts, self._shapes = {}, {}
        for name, param in self._params.items():
            (leaf,), _ = match("parallelize", name, param, self.specs[name], self._axes)
            self._layouts[name] = leaf.layout, leaf.parts
            self._shapes[name] = tuple(length for _, length in region(param.shape, leaf.layout))

    def _wrap(self, module: nn.Module, copy: nn.Module) -> None:
        arrangement.shard_modules(module, copy, self._plan, self._dp, self._tp, self._ep)
        if self._overlap:
            overlap_layers(copy)
        if self._sequence:
            context_parallel.open_attention(copy, self._sequence)
        super()._wrap(module, copy)
        arrangement.link_blocks(copy, self._selection.recomputed, self._dp.size > 1)
        disable_cache(copy)
        if self._sequence:
            context_parallel.open_blocks(copy, self._sequence)
        self._sharded = mixins.sharded_layers(copy)

    def __reduce__(self) -> Any:
        raise TypeError(
            "A parallelized model belongs to one rank of one job, so it cannot be pickled. Pickle "
            "the module, and call parallelize on each rank."
        )

    def init_state(self, *, history: int = 1024, margin: int = 0, device: Device = None) -> State:
        """An empty scale state, which is replicated. By default it is where `init` puts shards."""
        if device is None and not next(iter(self._params.values())).is_meta:
            device = self.mesh.device_type
        return super().init_state(history=history, margin=margin, device=device)

    def cross_entropy(
        self, logits: Tensor, labels: Tensor, *, ignore_index: int = IGNORED
    ) -> Tensor:
        """The mean over the labels of the whole batch, from the logits that `apply` gave.

        `labels` is laid out like the tokens that `apply` took, and is not shifted here.
        """
        if self._vocabulary is None:
            raise ValueError(
                "cross_entropy: it is not known whether this model's logits are cut along 'tp'. "
                "Call fp8fn.parallel.cross_entropy, with vocabulary=mesh['tp'] if they are."
            )
        if self._cp.size > 1:
            labels = self._shard_sequence(labels, fill=ignore_index)
        return mean_cross_entropy(logits, labels, self._token_axes, *self._vocabulary, ignore_index)

    def to_module(self, params: Any = None, state: Any = None, *, group: Any = None) -> Any:
        raise NotImplementedError(
            "to_module: a parallelized model has no module form. Call it on the result of "
            "transform, and give that module to DistributedDataParallel or fully_shard."
        )

    def _own(self, name: str, whole: Tensor) -> Tensor:
        return shard(whole, self.specs[name], self.mesh)

    def _stored(self, name: str, weight: Tensor, cast: Callable[[Tensor], Quantized]) -> Quantized:
        """One weight at a time is whole, so that the values are the same on every mesh."""
        whole = cast(unshard(weight, self.specs[name], self.mesh, like=self._params[name]))
        return shard(shardable(whole, *self._layouts[name]), self.specs[name], self.mesh)

    def _loss(self, run: Callable[[Context], Any], labels: LossLabels, context: Context) -> Tensor:
        if labels.divisor is not None and self._busy_axes:
            raise ValueError(COUNTED.format("loss"))
        is_row = self._plan.styles.get(self._head or "") == "row"
        if self._tp.size == 1 or not (self._head is None or is_row):
            return super()._loss(run, labels, context)
        if labels.reduction != "mean":
            raise NotImplementedError(
                f"loss: on the axis 'tp', reduction={labels.reduction!r} needs a head that is a "
                "plain nn.Linear, with no adapter on it, and not a row layer."
            )
        result = run(context)  # with this rank's shard of the logits
        if labels.given_to_model:
            return result.loss
        return self.cross_entropy(result.logits, labels.ids, ignore_index=labels.ignore_index)

    def _with_tokens(self, context: Context, args: Any, kwargs: Any) -> Context:
        context = self._with_fields(context)
        if not (self._table.experts or self._balanced):
            return context
        axes, mask = self._token_axes + [self._tp] * self._plan.sequence_parallel, context.mask
        if self._cp.size > 1 or self._plan.sequence_parallel:
            given, x = token_mask(context, args, kwargs), context_parallel.first_input(args, kwargs)
            mask = self._shard_sequence(x.new_ones(x.shape[:2]) if given is None else given)
            if self._plan.sequence_parallel:
                mask = mask.narrow(1, *span(mask.shape[1], self._tp.size, self._tp.rank))
        return replace(context, total=functools.partial(sum_over, axes=axes), mask=mask)

    def _call(
        self, tensors: Tensors, inputs: Inputs, context: Context, args: Any, kwargs: Any
    ) -> Any:
        if self._busy_axes:
            bins = [part.bins for own in inputs.values() for part in own.parts or [own]]
            leaves = torch_pytree.tree_leaves((bins, args, kwargs))
            given = [*tensors.values(), *(x for x in leaves if isinstance(x, Tensor))]
            check_differentiation(given, all(name in mapped_axes() for name in self._busy_axes))
        takes_loss = context.head is None and kwargs.get("labels") is not None
        takes_loss = takes_loss and self._has_loss_function and bool(self._busy_axes)
        if takes_loss and self._has_own_loss:  # before it fails on the shapes of shards
            raise ValueError(OWN_LOSS)
        if self._whole_inputs:
            context = replace(context, shards=self._whole_inputs.shards(args, kwargs))
        if self._plan.sequence_parallel:
            sequence = context_parallel.sequence_of(args, kwargs)
            sequence = self._shard_sequence(sequence, dim=0) if self._sequence else sequence
            context = replace(context, sequence=sequence)
        own = OwnLoss(self.cross_entropy, [x for x in self._axes if x.name in self._busy_axes])
        if context.head is None:
            context = replace(context, loss_function=as_loss_function(own.cross_entropy))
        result = super()._call(tensors, self._with_amaxes(tensors, inputs), context, args, kwargs)
        if self._whole_inputs:
            result = self._whole_inputs.finished(result, context.shards)
        if (
            self._busy_axes
            and not self._balanced
            and isinstance(getattr(result, "aux_loss", None), Tensor)
        ):
            raise ValueError(
                "apply: this model's balancing loss is of its own kind, and would be that of one "
                "rank's tokens. Pass output_router_logits=False."
            )
        return own.checked(result) if takes_loss else result

    def _with_amaxes(self, tensors: Tensors, inputs: Inputs) -> Inputs:
        """One collective finds the amaxes of all the sharded weights."""
        weights = {}
        for name, layer in self._sharded.items():
            own = inputs.get(name, NO_INPUTS)
            if quantizes(layer.fp8_config.recipe) and own.stored is None:
                weights[name] = layer.sharded_weight(
                    tensors[join_name(name, layer.fp8_weight_name)], own
                )
        found = prefetch.find_amaxes(list(weights.values())) if weights else ()
        pairs = zip(weights.items(), found, strict=True)
        return inputs | {name: LayerInputs(w.bins, amaxes=amaxes) for (name, w), amaxes in pairs}
