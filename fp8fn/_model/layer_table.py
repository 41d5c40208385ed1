"""Where a model's converted layers have their weights, and what each is handed for one call."""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._layers.grouped.mlp import LAYERS
from fp8fn._layers.weights import Bins, Weight, linear_bins
from fp8fn._model import precast
from fp8fn._model.arguments import Params, State, check_names
from fp8fn._model.context import NO_INPUTS, LayerInputs
from fp8fn._model.experts import Fp8Experts
from fp8fn._model.huggingface.adapters import has_dora
from fp8fn._model.selection import Selection
from fp8fn._model.skeleton import Skeleton
from fp8fn._names import join_name
from fp8fn._quantized import Quantized, check_quantized, dequantize, quantize, with_own_scales
from fp8fn._recipe import Recipe, quantizes
from fp8fn._state import Device, init_linear_state

Inputs = dict[str, LayerInputs]

_DELAYED = Recipe.named("delayed")


class Held(NamedTuple):
    """A converted layer's weight, which callers pass as `key`. Experts have two `part`s.

    The `label` tells it from the weights of other models.
    """

    layer: str
    part: int | None
    key: str
    recipe: Recipe
    transposed: bool
    label: str


class LayerTable:
    """The layers that a `Selection` converted in a `Skeleton`.

    Attributes:
        slots: every place that holds a tensor, and the one name under which callers pass that.
        held: by slot, the weights of the layers, but for those that a layer computes.
        delayed: the layers that have a state.
        experts: the number of experts in each module that holds some.
    """

    def __init__(self, skeleton: Skeleton, selection: Selection, slots: dict[str, str]) -> None:
        self._modules, self._selection = skeleton.modules, selection
        self._usual = selection.usual_recipe
        self.slots = slots
        self.users = Counter(self.slots.values())
        self.experts = {n: self._modules[n].fp8_config.number for n in selection.experts}
        self.held: dict[str, Held] = {}
        for name, recipe in selection.recipes.items():
            layer, config = self._modules[name], self._modules[name].fp8_config
            parts: dict[int | None, str]
            if isinstance(layer, Fp8Experts):
                parts, config = dict(enumerate(config.layout.weights)), config.layout
            else:
                parts = {None: layer.fp8_weight_name}
            for part, attribute in parts.items():
                if key := self.slots.get(slot := join_name(name, attribute)):
                    label = config.label if part is None else f"{slot} under {recipe!r}"
                    self.held[slot] = Held(name, part, key, recipe, config.transposed, label)
        stateful = {name for name, recipe in selection.recipes.items() if recipe.delayed}
        self.delayed = tuple(n for n in self._modules if n in stateful or n in selection.idle)

    @property
    def linears(self) -> dict[str, str]:
        """The name of each linear layer's weight."""
        return {one.layer: one.key for one in self.held.values() if one.part is None}

    def init_state(self, history: int, margin: int, device: Device) -> State:
        make = functools.partial(init_linear_state, history=history, margin=margin, device=device)
        return {
            name: {part: make(experts=self.experts[name]) for part in LAYERS}
            if name in self.experts
            else make()
            for name in self.delayed
        }

    def complete(self, state: Any, device: Device, where: str) -> State:
        """`state`, checked. One from before experts were converted gets empty entries for them."""
        state = {} if state is None else state
        if isinstance(state, Mapping) and not any(name in state for name in self.experts):
            missing = [name for name in self.delayed if name in self.experts]
            empty = self.init_state(1024, 0, device) if missing else {}
            state = {**state, **{name: empty[name] for name in missing}}
        check_names("state", state, dict.fromkeys(self.delayed), where)
        return state

    def state_inputs(self, state: Any, device: torch.device) -> Inputs:
        """The inputs of the layers that have a state."""
        if not self.delayed:
            linear_bins("apply", "state", self._usual, state)
            return {}
        state = self.complete(state, device, "apply")
        inputs = {
            name: inputs_of("apply", name, state[name], self.experts.get(name))
            for name in self.delayed
        }
        for name, own in inputs.items():
            bins = [x for part in own.parts or [own] for x in part.bins]
            if device.type != "meta" and any(x is not None and x.is_meta for x in bins):
                raise ValueError(
                    f"apply: the parameters are on {device}, but state[{name!r}] is on the meta "
                    f"device. Make the state with model.init_state(device={str(device)!r})."
                )
        return {name: own for name, own in inputs.items() if name in self._selection.recipes}

    def castable(self, params: Params) -> dict[str, Held]:
        """By slot, the FP8 layers' weights that are tensors and that no rank gathers."""
        return {
            slot: one
            for slot, one in self.held.items()
            if quantizes(one.recipe)
            and not self._modules[one.layer].fp8_is_gathered()
            and isinstance(params[one.key], Tensor)
        }

    def fresh_weights(self, params: Params, inputs: Inputs) -> dict[str, Weight]:
        """The `castable` weights as their layers read them, by label."""
        weights = {}
        for name, part, key, recipe, transposed, label in self.castable(params).values():
            values: Any = params[key]
            own = inputs.get(name, NO_INPUTS)
            bins = (
                self._modules[name].fp8_bins(own.parts[part])
                if part is not None and own.parts
                else own.bins
            )
            weights[label] = Weight.fresh(values.mT if transposed else values, recipe, bins)
        return weights

    def place_casts(self, given: Any, params: Params, inputs: Inputs) -> None:
        """Each layer gets its part of what `precast.cast_all` made."""
        casts = precast.checked(given, self.fresh_weights(params, inputs))
        for one in self.castable(params).values():
            _add(inputs, one, casts=casts[one.label])

    def storable(self) -> dict[str, Callable[[Tensor], Quantized]]:
        """How to quantize each weight that nothing else uses, by the parameter's name."""
        casts: dict[str, Callable[[Tensor], Quantized]] = {}
        for name, part, key, recipe, transposed, _ in self.held.values():
            parent = self._modules[name.rpartition(".")[0]]
            if self.users[key] == 1 and recipe.forward and not has_dora(parent):
                block = recipe.forward[1]
                block = block[::-1] if block and transposed else block
                casts[key] = functools.partial(
                    quantize,
                    dtype=recipe.weight_dtype,
                    block=block if part is None else (1, *(block or (-1, -1))),
                    power_of_two=recipe.power_of_two,
                )
        return casts

    def place_quantized(self, tensors: dict[str, Any], inputs: Inputs) -> None:
        """A converted layer gets its `Quantized` weight as an input, and NaN as its parameter."""
        for slot, q in [item for item in tensors.items() if isinstance(item[1], Quantized)]:
            if slot not in self.held:
                tensors[slot] = dequantize(q)
                continue
            one = self.held[slot]
            check_quantized("apply", f"params[{one.key!r}]", q)
            nan = torch.full((), torch.nan, dtype=q.carrier.dtype, device=q.data.device)
            tensors[slot], q = nan.expand(q.shape), q if one.part is None else with_own_scales(q)
            _add(inputs, one, stored=q.mT if one.transposed else q)


def _add(inputs: Inputs, weight: Held, **fields: Any) -> None:
    """Give a weight's layer these inputs beside its state."""
    own = inputs.get(weight.layer, NO_INPUTS)
    if weight.part is None:
        inputs[weight.layer] = LayerInputs(own.bins, **fields)
    else:
        parts = list(own.parts or (NO_INPUTS, NO_INPUTS))
        parts[weight.part] = LayerInputs(parts[weight.part].bins, **fields)
        inputs[weight.layer] = LayerInputs(parts=tuple(parts))


def inputs_of(where: str, name: str, state: Any, experts: int | None) -> LayerInputs:
    """The bins of one entry of a model's state, which is for that many `experts` if any."""

    def bins(label: str, scales: Any) -> Bins:
        return linear_bins(where, label, _DELAYED, scales, experts)

    label = f"state[{name!r}]"
    if experts is None:
        return LayerInputs(bins(label, state))
    check_names(label, state, dict.fromkeys(LAYERS), where)
    return LayerInputs(
        parts=tuple([LayerInputs(bins(f"{label}[{p!r}]", state[p])) for p in LAYERS])
    )
