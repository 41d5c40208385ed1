"""One call of a transformed model: from its arguments to its skeleton, with the first audited."""

import functools
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.remat import has_cache
from fp8fn._checks import some
from fp8fn._internals import torch_pytree
from fp8fn._layers.memo import Memo
from fp8fn._model.arguments import Params, check_filled, check_names, check_params
from fp8fn._model.audit import Audit
from fp8fn._model.context import Context
from fp8fn._model.huggingface.loss import Losses, LossLabels, take_loss
from fp8fn._model.layer_table import Inputs, LayerTable
from fp8fn._model.selection import Selection
from fp8fn._model.skeleton import Skeleton
from fp8fn._quantized import Quantized

Tensors = dict[str, Tensor]
Buffers = Mapping[str, Tensor]


class _Calls:
    """The base of `Transformed`, which sets these attributes. A mesh overrides some steps."""

    buffers: Tensors
    _shapes: dict[str, tuple[int, ...]]
    _selection: Selection
    _skeleton: Skeleton
    _table: LayerTable
    _head: str | None
    _audited: set[bool]  # whether the calls so far had `Quantized` parameters
    _losses = Losses()

    def _with_tokens(self, context: Context, args: Any, kwargs: Any) -> Context:
        """`context`, with what says which of the batch's tokens this process has."""
        return context

    def _loss(self, run: Callable[[Context], Any], labels: LossLabels, context: Context) -> Tensor:
        if self._head is None:
            raise NotImplementedError(
                "loss: this needs a transformers model whose head is a plain nn.Linear, with no "
                "adapter on it. For another, use apply(..., labels=labels).loss, or call "
                "linear_cross_entropy on the last hidden states."
            )
        return take_loss(run, labels, context, self._losses)

    def _apply(
        self, params: Params, state: Any, buffers: Buffers, args: Any, kwargs: Any, context: Context
    ) -> Any:
        """The first eager call is audited, for things that would otherwise go unnoticed."""
        run = functools.partial(self._run, params, state, buffers)
        if torch.compiler.is_compiling() or _has_quantized(params) in self._audited:
            return run(context, args, kwargs)[0]
        if not self._selection.compiled or has_cache(args, kwargs):
            return run(context, args, kwargs, audit=True)[0]
        # The audit cannot see into compiled blocks, so it gets a run of its own.
        device = check_params(params, self._shapes)
        copies = torch_pytree.tree_map_only(
            Tensor, Tensor.clone, (args, kwargs | {"fp8_weights": None})
        )
        with torch.no_grad(), torch.random.fork_rng([device] * (device.type == "cuda")):
            run(replace(context, compiles=False), copies[0], copies[1], audit=True)
        return run(context, args, kwargs)[0]

    def _run(
        self,
        params: Params,
        state: Any,
        buffers: Buffers,
        context: Context,
        args: Any,
        kwargs: Any,
        audit: bool = False,
    ) -> tuple[Any, Tensors]:
        """Check the arguments, and hand each to the module that reads it."""
        device = check_params(params, self._shapes)
        check_names("buffers", buffers, self.buffers)
        check_filled("buffers", buffers, device)
        named: dict[str, Any] = {name: x.to(device, copy=True) for name, x in buffers.items()}
        named.update(params)
        tensors = {slot: named[name] for slot, name in self._table.slots.items()}
        inputs, kwargs = self._table.state_inputs(state, device), dict(kwargs)
        if (fp8_weights := kwargs.pop("fp8_weights", None)) is not None:
            self._table.place_casts(fp8_weights, params, inputs)
        if _has_quantized(params):
            self._table.place_quantized(tensors, inputs)
        context = self._with_tokens(context, args, kwargs)
        call = (tensors, inputs, replace(context, memo=Memo.new(device)), args, kwargs)
        result = self._call_audited(params, *call) if audit else self._call(*call)
        return result, {name: tensors[name].detach() for name in buffers}

    def _call(
        self, tensors: Tensors, inputs: Inputs, context: Context, args: Any, kwargs: Any
    ) -> Any:
        return self._skeleton.call(tensors, inputs, context, args, kwargs)

    def _call_audited(self, params: Params, tensors: Tensors, inputs: Inputs, *rest: Any) -> Any:
        stored = [name for name, own in inputs.items() if own.stored is not None]
        cast, held = self._table.castable(params), self._table.held.items()
        weights = {
            one.layer: tensors[slot]
            for slot, one in held
            if one.part is None and (slot in cast or one.layer in stored)
        }
        with Audit(weights, params.values(), stored) as audit:
            result = self._call(tensors, inputs, *rest)
        self._audited.add(_has_quantized(params))
        if audit.bypassed:
            warnings.warn(
                f"apply: the model multiplies by the weights of {some(map(repr, audit.bypassed))} "
                "without calling the layers, which is not in FP8"
                + (", and gives NaN for a Quantized weight" if stored else "")
                + ". List them in skip.",
                stacklevel=5,
            )
        modules = self._skeleton.modules.values()
        if any(m.training and getattr(m, "track_running_stats", False) for m in modules):
            warnings.warn(
                "apply: the running statistics of normalization layers are not updated. To train "
                "them, use apply_with_buffers.",
                stacklevel=5,
            )
        return result


def _has_quantized(params: Params) -> bool:
    return isinstance(params, Mapping) and any(isinstance(x, Quantized) for x in params.values())
