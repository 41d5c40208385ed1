"""Any `nn.Module` as a pair of pure functions, with its linear layers in FP8."""

import warnings
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._autodiff.remat import has_cache, slots
from fp8fn._checks import some
from fp8fn._internals import torch_pytree
from fp8fn._layers.cross_entropy import IGNORED
from fp8fn._layers.weights import linear_bins
from fp8fn._model import fusion, linear_module, precast
from fp8fn._model.arguments import Params, check_filled, check_names, check_params
from fp8fn._model.attention import route_attention
from fp8fn._model.audit import Audit
from fp8fn._model.compiled import compile_blocks, uncompiled
from fp8fn._model.head import Target, prepare_head, take_loss
from fp8fn._model.linear_module import stored_slots
from fp8fn._model.selection import Globs, Reasons, Recipes, Selection, select, to_compile
from fp8fn._model.skeleton import disable_cache, join_name, real_buffers, recompute, weightless_copy
from fp8fn._model.summary import summarize
from fp8fn._quantized import Quantized, dequantize, quantize
from fp8fn._recipe import Recipe, quantizes
from fp8fn._state import Device, ScaleState, init_linear_state

Tensors = dict[str, Tensor]
State = dict[str, dict[str, ScaleState]]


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

    With `fuse`, a module that is exactly a SwiGLU MLP becomes `gated_mlp`, and one that is exactly
    RMSNorm is fused with the casts of its result. Both keep less for backward. On a GPU, layers
    that share an input share launches and GEMMs too.

    The outermost modules that the globs in `compile` match go through `torch.compile` one by one,
    and those that are alike share a graph. Differentiate with `value_and_grad` or `.backward()`.
    Like `remat`, it turns a transformers model's `use_cache` off.

    >>> module = nn.Sequential(nn.Linear(8, 32), nn.ReLU(), nn.Linear(32, 2))
    >>> model = transform(module, "delayed", skip=["2"])
    >>> model
    Transformed(Sequential, Recipe.named('delayed')): 1 of 2 linear layers in FP8
      0  FP8
      2  high precision: skipped
    >>> params, state = model.init()
    >>> model.apply(params, state, torch.ones(5, 8)).shape
    torch.Size([5, 2])
    """
    return Transformed(module, *select(module, recipe, skip, remat), training, fuse, compile)


class Transformed:
    """What `transform` returns. Print it to see which layers run in FP8.

    Attributes:
        layers: the names of the converted layers.
        recipes: the recipe of each, by name.
        recipe: the recipe that most of them have.
        frozen: the names of the parameters that do not require grad in the module.
        buffers: copies of the module's buffers, by name, which `apply` reads.
    """

    def __init__(
        self,
        module: nn.Module,
        recipe: Recipe | Mapping[str, Recipe],
        reasons: Reasons,
        recomputed: list[str],
        training: bool | None,
        fuse: bool = True,
        compile: Globs = (),
    ) -> None:
        self._compiled = to_compile(module, compile, recomputed)
        selection = Selection.of(recipe, reasons, recomputed)
        self.recipe: Recipe = selection.usual_recipe
        self.recipes = selection.recipes
        self.layers = tuple(self.recipes)
        self._delayed = tuple(name for name, recipe in self.recipes.items() if recipe.delayed)
        self.frozen = tuple(name for name, p in module.named_parameters() if not p.requires_grad)
        self.buffers = real_buffers(module)
        self._params = {name: param.detach() for name, param in module.named_parameters()}
        self._shapes = {name: tuple(param.shape) for name, param in self._params.items()}
        self._audited: set[bool] = set()  # whether the calls so far had `Quantized` parameters
        self._audit: Audit | None = None

        # Every place that holds a tensor, and the one name under which callers pass that tensor.
        names = {id(x): name for name, x in (*module.named_parameters(), *module.named_buffers())}
        self._slots = {slot: names[id(x)] for group in slots(module) for slot, x in group.items()}
        # The name of each converted layer's weight, unless the layer computes it.
        weights = {name: self._slots.get(join_name(name, "weight")) for name in self.layers}
        self._weights = {name: key for name, key in weights.items() if key is not None}

        self._skeleton = weightless_copy(module)
        if training is not None:
            self._skeleton.train(training)
        for name, recipe in self.recipes.items():
            linear_module.convert(self._skeleton.get_submodule(name), name, recipe)
        fused = fusion.fuse(module, self._skeleton, selection) if fuse else []
        self._scoped = [*self.layers, *fused]
        self._summary = summarize(module, selection, fused, self._compiled)
        route_attention(module, self._skeleton)
        self._arrange(module, recomputed)
        self._head = prepare_head(module, self._skeleton)

    def _arrange(self, module: nn.Module, recomputed: list[str]) -> None:
        """The last changes to the skeleton, which wrap those so far."""
        for name in recomputed:
            recompute(self._skeleton.get_submodule(name))
        compile_blocks(map(self._layer, self._compiled))
        if recomputed or self._compiled:
            disable_cache(self._skeleton)

    def __repr__(self) -> str:
        return self._summary

    def init(self, *, history: int = 1024, margin: int = 0) -> tuple[Tensors, State]:
        """Copies of the module's parameters under their own names, and an empty scale state.

        Tied parameters appear once, under the first of their names. Frozen ones are included: to
        keep them fixed, leave the names in `frozen` out of what you differentiate.
        """
        params = {name: param.clone() for name, param in self._params.items()}
        return params, self.init_state(history=history, margin=margin)

    def init_state(self, *, history: int = 1024, margin: int = 0, device: Device = None) -> State:
        """An empty scale state, by default on the module's device.

        It holds a layer's state under the name of each layer whose recipe needs one.
        """
        device = next(iter(self._params.values())).device if device is None else device
        return {
            name: init_linear_state(history=history, margin=margin, device=device)
            for name in self._delayed
        }

    def quantize_frozen(self, params: Params) -> dict[str, Any]:
        """`params` with each frozen weight of an FP8 layer as `Quantized`, in its recipe's blocks.

        A weight that something else uses too, such as a tied embedding, stays as it is.
        """
        result, users = dict(params), Counter(self._slots.values())
        for name, key in self._whole_weights().items():
            recipe, weight = self.recipes[name], params[key]
            if (
                key in self.frozen
                and users[key] == 1
                and recipe.forward
                and isinstance(weight, Tensor)
            ):
                block = recipe.forward[1]
                if block and self._layer(name).fp8_transposed:
                    block = block[::-1]
                result[key] = quantize(
                    weight.detach(),
                    dtype=recipe.weight_dtype,
                    block=block,
                    power_of_two=recipe.power_of_two,
                )
        return result

    def cast_weights(self, params: Params, state: Any) -> dict[str, Any]:
        """The FP8 layers' weights as their matmuls read them, for `apply(..., fp8_weights=)`.

        Call it once per optimizer step, and all microbatches share the casts. The results are
        bitwise those without. `apply` raises if a sample of the weights has changed since.
        """
        device = check_params(params, self._shapes)
        return precast.cast_all(self._castable(params), self._layer_slots(state, device))

    def apply(self, params: Params, state: Any, /, *args: Any, **kwargs: Any) -> Any:
        """What `module(*args, **kwargs)` returns, with these parameters and this scale state.

        Any of `params` may be `Quantized`. A converted layer reads that as `linear` does, and other
        modules get its values. The keyword `fp8_weights` is for the result of `cast_weights`.

        Buffers are constants here. To train batch norm's statistics, use `apply_with_buffers`.
        """
        if torch.compiler.is_compiling() or (stored := _has_quantized(params)) in self._audited:
            return self.apply_with_buffers(params, state, self.buffers, *args, **kwargs)[0]
        if not self._compiled or has_cache(args, kwargs):
            return self._apply_audited(params, state, args, kwargs, stored)
        # The audit cannot see into compiled blocks, so it gets a run of its own.
        device = check_params(params, self._shapes)
        copies = torch_pytree.tree_map_only(
            Tensor, Tensor.clone, (args, kwargs | {"fp8_weights": None})
        )
        with (
            torch.no_grad(),
            uncompiled(),
            torch.random.fork_rng([device] * (device.type == "cuda")),
        ):
            self._apply_audited(params, state, copies[0], copies[1], stored)
        return self.apply(params, state, *args, **kwargs)

    def _apply_audited(
        self, params: Params, state: Any, args: Any, kwargs: Any, stored: bool
    ) -> Any:
        """The first eager call, which is watched for things that would otherwise go unnoticed."""
        check_params(params, self._shapes)
        weights = {name: weight for name, (_, weight) in self._castable(params).items()}
        self._audit = audit = Audit(weights, params.values())
        try:
            with audit:
                result, _ = self.apply_with_buffers(params, state, self.buffers, *args, **kwargs)
        finally:
            self._audit = None
        self._audited.add(stored)
        if audit.bypassed:
            warnings.warn(
                f"apply: the model multiplies by the weights of {some(map(repr, audit.bypassed))} "
                "without calling the layers, which is not in FP8"
                + (", and gives NaN for a Quantized weight" if stored else "")
                + ". List them in skip.",
                stacklevel=3,
            )
        modules = self._skeleton.modules()
        if any(m.training and getattr(m, "track_running_stats", False) for m in modules):
            warnings.warn(
                "apply: the running statistics of normalization layers are not updated. To train "
                "them, use apply_with_buffers.",
                stacklevel=3,
            )
        return result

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
        **kwargs: Any,
    ) -> Tensor:
        """A transformers language model's loss, by `linear_cross_entropy`.

        With `labels`, it is `apply(..., labels=labels).loss`, in which each token predicts the next
        label. With `shift_labels`, it is the cross-entropy of each token's own. The mean is over
        `num_items_in_batch` if that is given. The other arguments are those of `apply`.

        It raises NotImplementedError if the model changes its logits after its head, as by a cap,
        or if `labels` would go to a loss of another kind.
        """
        target = Target.of(labels, shift_labels, ignore_index, num_items_in_batch)
        own = {} if labels is None else {"labels": labels}
        return self._loss(lambda: self.apply(params, state, *args, **kwargs, **own), target)

    def _loss(self, run: Callable[[], Any], target: Target) -> Tensor:
        return take_loss(self._skeleton, self._head, target, run)

    def apply_with_buffers(
        self,
        params: Params,
        state: Any,
        buffers: Mapping[str, Tensor],
        /,
        *args: Any,
        fp8_weights: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> tuple[Any, Tensors]:
        """`apply` with explicit buffers. Returns the result, and the buffers after the call."""
        device = check_params(params, self._shapes)
        check_names("buffers", buffers, self.buffers)
        check_filled("buffers", buffers, device)
        named: dict[str, Any] = {name: x.to(device, copy=True) for name, x in buffers.items()}
        named.update(params)
        tensors = {slot: named[name] for slot, name in self._slots.items()}
        tensors.update(self._layer_slots(state, device))
        if fp8_weights is not None:
            tensors.update(precast.slots(fp8_weights, self._castable(params)))
        if _has_quantized(params):
            tensors.update(self._quantized_slots(tensors))
        result = self._call(tensors, args, kwargs)
        return result, {name: tensors[name].detach() for name in buffers}

    def _layer(self, name: str) -> Any:
        return self._skeleton.get_submodule(name)

    def _whole_weights(self) -> dict[str, str]:
        """For each converted layer that is given its whole weight, the name of that."""
        return self._weights

    def _castable(self, params: Params) -> precast.Weights:
        """The FP8 layers that cast a whole weight, with that weight."""
        return {
            name: (self._layer(name), weight)
            for name, key in self._whole_weights().items()
            if quantizes(self.recipes[name]) and isinstance(weight := params[key], Tensor)
        }

    def _quantized_slots(self, tensors: Mapping[str, Any]) -> Tensors:
        slots, layers = {}, self._whole_weights()
        for slot, q in tensors.items():
            if not isinstance(q, Quantized):
                continue
            name, _, attribute = slot.rpartition(".")
            if attribute == "weight" and name in layers:
                given = stored_slots(layers[name], q, self._layer(name).fp8_transposed)
                slots.update({join_name(name, key): x for key, x in given.items()})
                if self._audit is not None:
                    self._audit.layers[given["weight"]] = name
            else:
                slots[slot] = dequantize(q)
        return slots

    def _call(self, tensors: Tensors, args: Any, kwargs: Any) -> Any:
        """Run the skeleton. A buffer that it rebinds is written back into `tensors`."""
        return torch.func.functional_call(self._skeleton, tensors, args, kwargs, tie_weights=False)

    def _layer_slots(self, state: Any, device: torch.device) -> Tensors:
        scope = torch.empty(0, device=device)
        tensors = {join_name(name, linear_module.SCOPE_SLOT): scope for name in self._scoped}
        if not self._delayed:
            linear_bins("apply", "state", self.recipe, state)
            return tensors
        check_names("state", state, dict.fromkeys(self._delayed))
        for name in self._delayed:
            bins = linear_bins("apply", f"state['{name}']", self.recipes[name], state[name])
            if device.type != "meta" and any(x is not None and x.is_meta for x in bins):
                raise ValueError(
                    f"apply: the parameters are on {device}, but state[{name!r}] is on the meta "
                    f"device. Make the state with model.init_state(device={str(device)!r})."
                )
            for slot, tensor in zip(linear_module.BINS_SLOTS, bins, strict=True):
                tensors[join_name(name, slot)] = tensor  # type: ignore[assignment]
        return tensors


def _has_quantized(params: Params) -> bool:
    return isinstance(params, Mapping) and any(isinstance(x, Quantized) for x in params.values())
