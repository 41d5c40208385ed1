"""Any `nn.Module` as a pair of pure functions, with its linear layers in FP8."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._layers.cross_entropy import IGNORED
from fp8fn._model import precast
from fp8fn._model.arguments import Params, State, check_filled, check_params
from fp8fn._model.blocks import Recomputed, compile_blocks
from fp8fn._model.calls import Buffers, Tensors
from fp8fn._model.context import NO_CONTEXT, mix_in
from fp8fn._model.converters import convert
from fp8fn._model.dither import dithered, warn_if_narrow
from fp8fn._model.huggingface.balancing import open_balancing
from fp8fn._model.huggingface.experts import router_bias
from fp8fn._model.huggingface.loss import LossLabels, open_loss, plain_head
from fp8fn._model.huggingface.modules import disable_cache
from fp8fn._model.layer_table import LayerTable
from fp8fn._model.module_form import module_form
from fp8fn._model.routed import _Routed
from fp8fn._model.selection import Globs, Recipes, Selection, select
from fp8fn._model.skeleton import Skeleton, real_buffers, weightless_copy
from fp8fn._model.summary import summarize
from fp8fn._quantized import Quantized, check_quantized, dequantize
from fp8fn._recipe import Recipe, quantizes
from fp8fn._state import Device


def transform(
    module: nn.Module,
    recipe: Recipes = "rowwise",
    *,
    skip: Globs = (),
    remat: Globs = (),
    training: bool | None = None,
    fuse: bool = True,
    compile: Globs = (),
) -> "Transformed":
    """`module` as `init` and `apply`, with its linear layers under `recipe`. It is not changed.

    `skip` and `remat` are globs on the names in `module.named_modules()`, and `*` also matches
    dots. Linear layers in a skipped module stay in high precision. The outermost modules that
    `remat` matches are recomputed in backward. `training` sets the mode, as `module.train` would;
    by default the result keeps the mode that `module` is in now.

    `recipe` may be a dict from such globs to recipes. Where several match a layer, the one that
    matches the fewest layers wins, and then the last. "*" sets the default in place of "rowwise".

    A module that holds the stacked experts of a transformers model counts as one layer. Routers and
    PEFT's adapters stay in high precision, unless a recipe's glob matches nothing but those. A
    glob that matches no name in a `PeftModel` is tried on the names of the model within it.

    With `fuse`, a module that is exactly a SwiGLU MLP becomes `gated_mlp`, and one that is exactly
    RMSNorm is fused with the casts of its result. Both keep less for backward. On a GPU, layers
    that share an input share launches and GEMMs too.

    The outermost modules that the globs in `compile` match go through `torch.compile` one by one,
    and those that are alike share a graph. Differentiate with `value_and_grad` or `.backward()`.
    Like `remat`, it turns a transformers model's `use_cache` off.

    >>> module = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> model = transform(module, "delayed", skip=["2"])
    >>> model
    Transformed(Sequential, Recipe.named('delayed'), train mode): 1 of 2 linear layers in FP8
      0  FP8
      2  high precision: skipped
      80.0% of the matmul FLOPs are in FP8
    >>> params, state = model.init()
    >>> model.apply(params, state, torch.ones(5, 8)).shape
    torch.Size([5, 2])
    """
    return Transformed(module, select(module, recipe, skip, remat, compile), training, fuse)


class Transformed(_Routed):
    """What `transform` returns. Print it to see which layers run in FP8.

    Attributes:
        layers: the names of the converted layers.
        recipes: the recipe of each, by name.
        recipe: the recipe that most of them have.
        frozen: the names of the parameters that do not require grad in the module.
        buffers: copies of the module's buffers, by name, which `apply` reads.
    """

    def __init__(
        self, module: nn.Module, selection: Selection, training: bool | None, fuse: bool
    ) -> None:
        self._selection = selection
        self.recipe: Recipe = selection.usual_recipe
        self.recipes = selection.recipes
        self.layers = tuple(self.recipes)
        self.frozen = tuple(name for name, p in module.named_parameters() if not p.requires_grad)
        self.buffers = real_buffers(module)
        self._params = {name: param.detach() for name, param in module.named_parameters()}
        self._shapes = {name: tuple(param.shape) for name, param in self._params.items()}
        self._audited = set()
        self._head = plain_head(module)
        self._biases = {name: router_bias(module, name) for name in selection.experts}

        copy = weightless_copy(module)
        names = {id(x): name for name, x in (*copy.named_parameters(), *copy.named_buffers())}
        if training is not None:
            copy.train(training)
        self._summary = summarize(copy, selection, convert(copy, selection, fuse=fuse))
        self._balanced = open_balancing(copy)
        self._wrap(module, copy)
        open_loss(copy, self._head)
        self._skeleton = Skeleton(copy)
        slots = {slot: names[id(x)] for slot, x in self._skeleton.blanks.items()}
        self._table = LayerTable(self._skeleton, selection, slots)

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        if "_table" not in state:  # pickled before experts were converted, which they stay
            self._table = LayerTable(self._skeleton, self._selection, state["_slots"])
            self._balanced, self._biases = [], {}

    def _wrap(self, module: nn.Module, copy: nn.Module) -> None:
        """The changes to `copy` that go around its converted layers."""
        recomputed, compiled = self._selection.recomputed, self._selection.compiled
        for name in recomputed:
            mix_in(copy.get_submodule(name), Recomputed)
        compile_blocks(map(copy.get_submodule, compiled))
        if recomputed or compiled:
            disable_cache(copy)

    def __repr__(self) -> str:
        return self._summary

    def init(
        self, *, history: int = 1024, margin: int = 0, dither: bool = False
    ) -> tuple[Tensors, State]:
        """Copies of the module's parameters under their own names, and an empty scale state.

        Tied parameters appear once, under the first of their names. Frozen ones are included: to
        keep them fixed, leave the names in `frozen` out of what you differentiate.

        Fine-tune with `dither`. It moves each trained weight of an FP8 layer within the rounding
        interval of the format that its values were stored in, such as bf16, so that none starts on
        a tie between two FP8 values. They round back exactly, and zeros stay.
        """
        in_fp8 = {one.key for one in self._table.held.values() if quantizes(one.recipe)}
        trained = in_fp8.difference(self.frozen)
        moved = {name: x for name, x in self._params.items() if dither and name in trained}
        warn_if_narrow("init", moved)
        params = {
            name: self._own(name, dithered(name, param) if name in moved else param)
            for name, param in self._params.items()
        }
        return params, self.init_state(history=history, margin=margin)

    def init_state(self, *, history: int = 1024, margin: int = 0, device: Device = None) -> State:
        """An empty scale state, by default on the module's device.

        It holds a layer's state under the name of each layer whose recipe needs one.
        """
        device = next(iter(self._params.values())).device if device is None else device
        return self._table.init_state(history, margin, device)

    def quantize_frozen(self, params: Params) -> dict[str, Any]:
        """`params` with each frozen weight of an FP8 layer as `Quantized`, in its recipe's blocks.

        A weight that something else uses too, such as a tied embedding or DoRA, stays as it is.
        """
        result = dict(params)
        for key, cast in self._frozen_casts().items():
            if isinstance(weight := params[key], Tensor):
                result[key] = self._stored(key, weight.detach(), cast)
        return result

    def cast_weights(self, params: Params, state: Any) -> dict[str, Any]:
        """The FP8 layers' weights as their matmuls read them, for `apply(..., fp8_weights=)`.

        Call it once per optimizer step, and all microbatches share the casts. The results are
        bitwise those without. `apply` raises if a sample of the weights has changed since.
        """
        device = check_params(params, self._shapes)
        inputs = self._table.state_inputs(state, device)
        return precast.cast_all(self._table.fresh_weights(params, inputs))

    def apply(self, params: Params, state: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What `module(*args, **kwargs)` returns, with these parameters and this scale state.

        Any of `params` may be `Quantized`. A converted layer reads that as `linear` does, and other
        modules get its values. The keyword `fp8_weights` is for the result of `cast_weights`.

        Buffers are constants here. To train batch norm's statistics, use `apply_with_buffers`.
        """
        return self._apply(params, state, self.buffers, args, kwargs, NO_CONTEXT)

    def loss(
        self,
        params: Params,
        state: Any,
        /,
        *args: Any,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        ignore_index: int = IGNORED,
        num_items_in_batch: Tensor | int | None = None,
        reduction: str = "mean",
        **kwargs: Any,
    ) -> Tensor:
        """A transformers language model's loss, by `linear_cross_entropy`.

        With `labels`, it is `apply(..., labels=labels).loss`, where a token usually has the next
        label. With `shift_labels`, it is the cross-entropy of each token's own. The mean is over
        `num_items_in_batch` if that is given. The other arguments are those of `apply`.

        With `reduction` "sum" or "none" it is the cross-entropy alone, without a router's loss.
        "none" gives the loss of each token's prediction, and zero where that has no label.

        The model may scale and cap its logits. If it does anything else to them, or `labels` would
        go to a loss of another kind, this raises NotImplementedError.
        """
        target = LossLabels.of(labels, shift_labels, ignore_index, num_items_in_batch, reduction)
        kwargs = target.added_to(kwargs)
        run = functools.partial(self._apply, params, state, self.buffers, args, kwargs)
        return self._loss(run, target, NO_CONTEXT)

    def apply_with_buffers(
        self,
        params: Params,
        state: Any,
        buffers: Buffers,
        /,
        *args: Any,
        fp8_weights: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, Tensors]:
        """`apply` with explicit buffers. Returns the result, and the buffers after the call."""
        kwargs = kwargs | {"fp8_weights": fp8_weights}
        return self._run(params, state, buffers, NO_CONTEXT, args, kwargs)

    def to_module(
        self,
        params: Params | None = None,
        state: State | None = None,
        *,
        group: torch.distributed.ProcessGroup | None = None,
    ) -> Any:
        """An instance of the module's own class whose layers run in FP8, for any training loop.

        It has copies of `params` and `state`, by default those that `init` gives. A layer's
        `Quantized` weight stays in FP8, and is frozen.

        Delayed state advances after each step of a torch optimizer that trains the result, on the
        observations of all ranks in `group`, by default the world. The result's `fp8_state` saves
        and restores it.

        >>> module = transform(nn.Sequential(nn.Linear(8, 2)), "delayed").to_module()
        >>> module(torch.ones(5, 8)).sum().backward()
        >>> torch.optim.SGD(module.parameters()).step()
        >>> module.fp8_state.state_dict()["0"]["input"]
        ScaleState(scale=2**-8, history=1024, margin=0)
        """
        params = self._params if params is None else params
        state = self.init_state(device="cpu") if state is None else state
        device = check_params(params, self._shapes, "to_module")
        state = self._table.complete(state, "cpu", "to_module")
        check_filled("buffers", self.buffers, device, "to_module")
        tensors = {name: x.to(device, copy=True) for name, x in self.buffers.items()}
        stored, users = {}, self._table.users
        layers = {key: name for name, key in self._table.linears.items() if users[key] == 1}
        for key, x in params.items():
            if isinstance(x, Quantized) and key in layers:
                check_quantized("to_module", f"params[{key!r}]", x)
                stored[layers[key]] = x
            else:
                values = dequantize(x).detach() if isinstance(x, Quantized) else x.detach().clone()
                tensors[key] = nn.Parameter(values, requires_grad=key not in self.frozen)
        root, idle = self._skeleton.modules[""], self._selection.idle
        return module_form(root, tensors, stored, state, idle, group)

    def _own(self, name: str, whole: Tensor) -> Tensor:
        """A copy of what this process holds of a parameter."""
        return whole.clone()

    def _stored(self, name: str, weight: Tensor, cast: Callable[[Tensor], Quantized]) -> Quantized:
        """What this process holds of the whole weight's `cast`."""
        return cast(weight)

    def _frozen_casts(self) -> dict[str, Callable[[Tensor], Quantized]]:
        """How to quantize each weight that may be stored in FP8, by the parameter's name."""
        return {key: cast for key, cast in self._table.storable().items() if key in self.frozen}
