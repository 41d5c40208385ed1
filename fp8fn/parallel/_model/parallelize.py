"""`transform` on a mesh."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._autodiff.enclosing import mapped_axes
from fp8fn._internals import torch_pytree
from fp8fn._layers.cross_entropy import IGNORED
from fp8fn._model import linear_module
from fp8fn._model.arguments import Params
from fp8fn._model.head import Target, is_causal_lm
from fp8fn._model.selection import Globs, Reasons, Recipes, select
from fp8fn._model.skeleton import disable_cache, join_name
from fp8fn._model.transform import State, Tensors, Transformed
from fp8fn._recipe import Recipe, quantizes
from fp8fn._state import Device
from fp8fn.parallel._comm.collectives import sum_over
from fp8fn.parallel._comm.mesh import ALONE, axes_of
from fp8fn.parallel._linear import prefetch
from fp8fn.parallel._model import context, mixins, plans
from fp8fn.parallel._model.arrangement import Arrangement, spec_of
from fp8fn.parallel._ring.sequence import shard_sequence_over
from fp8fn.parallel._sharding.guards import check_differentiation
from fp8fn.parallel._sharding.reductions import mean_cross_entropy
from fp8fn.parallel._sharding.shard import region, shard
from fp8fn.parallel._sharding.specs import P, match

AXES = ("replica", "dp", "cp", "tp")

_COUNTED = "{}: all ranks' labels are counted, so pass no num_items_in_batch."
_NOT_CUT = (
    "{}: weights that are stored as Quantized cannot be cut over 'dp' or 'tp'. Cut the batch over "
    "the axis 'replica' instead."
)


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
) -> "Parallelized":
    """`transform`, with parameters and work cut over `mesh`. Every rank passes the same module.

    The names of the mesh's axes say what they do:

    - "dp" cuts the batch and every parameter matrix. Weights are gathered in FP8 at their use and
      again for backward, and their gradients are reduce-scattered.
    - "replica" cuts the batch alone.
    - "cp" cuts the sequences of a transformers language model, whose attention becomes
      `ring_attention`, with `fp8=fp8_ring`. `apply` takes whole sequences and returns shares.
    - "tp" cuts the layers' features as `plan` says. Llama, Mistral, Qwen2 and Qwen3 need none.

    `plan` gives globs on module names one of these styles:

    - "column", "row": a linear layer as `column_linear` or `row_linear`.
    - "vocabulary": an embedding that is cut by rows.
    - "split": from this module's first argument on, each rank has only its piece of the tokens.
      Column layers then gather them, and row layers scatter them.
    - "gather": a module that only hands its first argument to column layers, and may read its
      shape. It is gathered once for all of them.

    Call `apply` in the body of `shard_map`, with `specs` for the parameters, `P()` for the state
    and `batch_spec` for the batch.
    """
    selection = select(module, recipe, skip, remat)
    return Parallelized(module, mesh, *selection, training, plan, fp8_ring, fuse, compile)


def check_mesh(module: nn.Module, *, plan: Mapping[str, str] | None = None, **sizes: int) -> None:
    """Raise if the module or the plan does not fit a mesh of these sizes. It needs no ranks."""
    _specs(module, _assign(module, plan, sizes, 0), sizes.get("dp", 1) > 1)


def _assign(
    module: nn.Module, plan: Mapping[str, str] | None, sizes: Mapping[str, int], tp_rank: int
) -> plans.Assignment:
    if any(name not in AXES for name in sizes):
        raise ValueError(f"parallelize: the mesh has axes {tuple(sizes)}, but they can be {AXES}.")
    if plan is not None and "tp" not in sizes:
        raise ValueError(
            f"parallelize: a plan needs the axis 'tp', but the mesh has {tuple(sizes)}."
        )
    if sizes.get("cp", 1) > 1:
        context.check_model(module)
    return plans.assign(module, plan, sizes.get("tp", 1), tp_rank)


class Parallelized(Transformed):
    """What `parallelize` returns. Its parameters are this rank's pieces.

    If the head is a column layer, the logits are cut by vocabulary. The `loss` of a transformers
    causal language model is that of the whole batch.

    Attributes:
        mesh: the mesh.
        specs: each parameter's spec, by name. Gradients and AdamW's moments have the same.
        batch_spec: the spec of a tensor whose first dim is the batch.
    """

    def __init__(
        self,
        module: nn.Module,
        mesh: DeviceMesh,
        recipe: Recipe | Mapping[str, Recipe],
        reasons: Reasons,
        recomputed: list[str],
        training: bool | None,
        plan: Mapping[str, str] | None,
        fp8_ring: bool,
        fuse: bool = True,
        compile: Globs = (),
    ) -> None:
        axes = {axis[0]: axis for axis in axes_of("parallelize", mesh)}
        dp, tp = axes.get("dp", ALONE), axes.get("tp", ALONE)
        assignment = _assign(module, plan, {name: axis[1] for name, axis in axes.items()}, tp[2])
        self._cuts = (assignment, dp, tp)
        super().__init__(module, recipe, reasons, recomputed, training, fuse, compile)

        self.mesh = mesh
        self.specs = _specs(module, assignment, dp[1] > 1)
        batch_axes = tuple(name for name in axes if name in ("replica", "dp"))
        self.batch_spec = P(batch_axes[0] if len(batch_axes) == 1 else batch_axes or None)
        self._busy_axes = tuple(name for name, axis in axes.items() if axis[1] > 1)
        self._token_axes = [axis for name, axis in axes.items() if name != "tp" and axis[1] > 1]
        self._from_transformers = any(hasattr(type(m), "loss_function") for m in module.modules())
        self._took_loss = False
        self._vocabulary = plans.vocabulary(module, assignment, tp)
        for name, buffer in self.buffers.items():
            self.buffers[name] = buffer if buffer.is_meta else buffer.to(mesh.device_type)
        for name, param in self._params.items():
            (leaf,), _ = match("parallelize", name, param, self.specs[name], list(axes.values()))
            self._shapes[name] = tuple(length for _, length in region(param.shape, leaf.layout))

        renamed = self._arrangement.renamed
        self._slots = {renamed.get(slot, slot): name for slot, name in self._slots.items()}
        disable_cache(self._skeleton)
        self._cp, self._fp8_ring = axes.get("cp", ALONE), fp8_ring
        if self._cp[1] > 1:
            context.route_attention(self._skeleton)
            self._has_own_positions = context.has_own_positions(module)
        for owner in filter(is_causal_lm, self._skeleton.modules()):
            if hasattr(type(owner), "loss_function"):
                owner.loss_function = self._causal_loss  # type: ignore[assignment]
        sizes = ", ".join(f"{name}={axis[1]}" for name, axis in axes.items())
        self._summary = f"{self._summary}\n  on the mesh {sizes}"

    def _arrange(self, module: nn.Module, recomputed: list[str]) -> None:
        self._arrangement = Arrangement(self._skeleton, *self._cuts)
        self._arrangement.cut_parameters(module, recomputed)
        super()._arrange(module, recomputed)
        self._arrangement.link_blocks(recomputed)

    def init(self, *, history: int = 1024, margin: int = 0) -> tuple[Tensors, State]:
        """This rank's pieces of the module's parameters, and an empty scale state."""
        params = shard(self._params, self.specs, self.mesh)
        return params, self.init_state(history=history, margin=margin)

    def init_state(self, *, history: int = 1024, margin: int = 0, device: Device = None) -> State:
        """An empty scale state, which is replicated. By default it is where `init` puts pieces."""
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
        if self._cp[1] > 1:
            labels = shard_sequence_over(labels, self._cp, fill=ignore_index)
        return mean_cross_entropy(logits, labels, self._token_axes, *self._vocabulary, ignore_index)

    def _loss(self, run: Callable[[], Any], target: Target) -> Tensor:
        labels, ignored = target.labels, target.ignore_index
        if target.divisor is not None and self._busy_axes:
            raise ValueError(_COUNTED.format("loss"))
        if self._cuts[2][1] > 1:  # "tp" has cut the logits already
            result = run()
            if target.is_own and ignored == IGNORED:
                return result.loss
            return self.cross_entropy(result.logits, labels, ignore_index=ignored)
        if self._cp[1] > 1:
            labels = shard_sequence_over(labels, self._cp, fill=ignored)
        if self._token_axes:
            count = sum_over((labels != ignored).sum(), self._token_axes)
            target = target._replace(labels=labels, divisor=count)
        return sum_over(super()._loss(run, target), self._token_axes)

    def _takes_loss(self) -> bool:
        return self._head is not None and self._layer(self._head).fp8_target is not None

    def _whole_weights(self) -> dict[str, str]:
        cut = self._arrangement.linears
        return {name: key for name, key in self._weights.items() if name not in cut}

    def quantize_frozen(self, params: Params) -> dict[str, Any]:
        """As for `transform`, on a mesh that cuts no weight."""
        if self._arrangement.linears:
            raise NotImplementedError(_NOT_CUT.format("quantize_frozen"))
        return super().quantize_frozen(params)

    def _quantized_slots(self, tensors: Mapping[str, Any]) -> Tensors:
        if self._arrangement.linears:
            raise NotImplementedError(_NOT_CUT.format("apply"))
        return super()._quantized_slots(tensors)

    def _causal_loss(
        self,
        logits: Tensor,
        labels: Tensor,
        vocab_size: int | None = None,
        num_items_in_batch: Any = None,
        ignore_index: int = IGNORED,
        shift_labels: Tensor | None = None,
        **_: Any,
    ) -> Tensor:
        """In place of transformers' loss, whose signature it has."""
        if num_items_in_batch is not None:
            raise ValueError(_COUNTED.format("apply"))
        if shift_labels is None:
            shift_labels = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
        self._took_loss = True
        return self.cross_entropy(logits, shift_labels, ignore_index=ignore_index)

    def _call(self, tensors: Tensors, args: Any, kwargs: Any) -> Any:
        if self._busy_axes:
            inputs = [x for x in torch_pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
            in_body = all(name in mapped_axes() for name in self._busy_axes)
            check_differentiation([*tensors.values(), *inputs], in_body)
        if self._cp[1] > 1:
            if self._has_own_positions and kwargs.get("position_ids") is None:
                raise ValueError(
                    "apply: this model numbers its positions in its own way, which it cannot do "
                    "from a share of the sequence. On the axis 'cp', pass position_ids."
                )
            args, kwargs = (), context.shard_inputs(args, kwargs, self._cp, self._fp8_ring)
        if slots := self._arrangement.sequence_slots:
            tensors.update(dict.fromkeys(slots, _sequence(args, kwargs)))
        linears = self._arrangement.linears
        names = [name for name, layer in linears.items() if quantizes(layer.fp8_recipe)]
        if names:
            weights = [
                linears[name].describe(
                    tensors[join_name(name, mixins.PIECE.format("weight"))],
                    (None, tensors.get(join_name(name, linear_module.BINS_SLOTS[1])), None),
                    (None, None),
                )
                for name in names
            ]
            slots = [join_name(name, slot) for name in names for slot in mixins.AMAX_SLOTS]
            amaxes = zip(
                slots, [x for pair in prefetch.find_amaxes(weights) for x in pair], strict=True
            )
            tensors.update({slot: amax for slot, amax in amaxes if amax is not None})
        result = super()._call(tensors, args, kwargs)
        took_loss, self._took_loss = self._took_loss, False
        has_loss = kwargs.get("labels") is not None and self._from_transformers
        if self._busy_axes and has_loss and not (took_loss or self._takes_loss()):
            raise ValueError(
                "apply: this model's own loss would be that of one rank's labels. Leave labels "
                "out, and pass the logits to model.cross_entropy."
            )
        return result


def _specs(module: nn.Module, assignment: plans.Assignment, dp: bool) -> dict[str, P]:
    names = {id(param): name for name, param in module.named_parameters()}
    specs: dict[str, P] = {}
    for prefix, owner in module.named_modules():
        for key, param in owner.named_parameters(recurse=False, remove_duplicate=False):
            name, spec = names[id(param)], spec_of(prefix, owner, key, assignment, dp)
            if specs.setdefault(name, spec) != spec:
                raise ValueError(
                    f"parallelize: {join_name(prefix, key)!r} is tied to {name!r}, but the plan "
                    f"cuts one as {spec} and the other as {specs[name]}. A tied embedding and head "
                    "are 'vocabulary' and 'column'."
                )
    return specs


def _sequence(args: Any, kwargs: Any) -> Tensor:
    """An empty tensor that is as long as the first input: ids [..., length] or vectors."""
    keep = kwargs.get("logits_to_keep", 0)
    if not isinstance(keep, int) or keep:
        raise ValueError("apply: logits_to_keep cannot work while the tokens are cut over ranks.")
    inputs = (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *kwargs.values())
    x = next(x for x in inputs if isinstance(x, Tensor))
    return x.new_empty((x.shape[-2 if x.is_floating_point() else -1], 0), dtype=torch.uint8)
