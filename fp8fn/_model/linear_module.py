"""A skeleton's linear layer, and the slots through which `functional_call` fills it."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._checks import check_same_device
from fp8fn._layers.linear import check_layer, run_layer
from fp8fn._layers.mlp import local_mlp
from fp8fn._layers.parts import NO_BINS, Bins
from fp8fn._layers.weights import Described, format_of, read_format
from fp8fn._model.skeleton import is_conv1d, mix_in
from fp8fn._quantized import Quantized, check_quantized, dequantize
from fp8fn._recipe import Recipe, to_constants

BINS_SLOTS = ("fp8_input", "fp8_weight", "fp8_grad_output")
SCOPE_SLOT = "fp8_scope"
READY_SLOTS = ("fp8_data", "fp8_scale", "fp8_data_t", "fp8_scale_t", "fp8_cast_amax")


def convert(layer: nn.Module, name: str, recipe: Recipe) -> None:
    """Make a skeleton's linear layer run under `recipe`."""
    for slot in (*BINS_SLOTS, SCOPE_SLOT):
        layer.register_buffer(slot, None, persistent=False)
    for slot in (*READY_SLOTS, "fp8_carrier", "fp8_format"):  # `remat` would copy a buffer
        layer.register_parameter(slot, None)
    vars(layer).update(
        fp8_name=name,
        fp8_label=f"{name} under {recipe!r}",
        fp8_recipe=recipe,
        fp8_constants=to_constants(recipe),
        fp8_transposed=is_conv1d(layer),
    )
    mix_in(layer, Fp8Linear)


def stored_slots(name: str, weight: Quantized, transposed: bool) -> dict[str, Tensor]:
    """What a layer gets for a `Quantized` weight. Code that reads its `weight` finds NaN."""
    check_quantized("apply", f"params[{name!r}]", weight)
    stand_in = torch.full((), torch.nan, dtype=weight.carrier.dtype, device=weight.data.device)
    slots = {"weight": stand_in.expand(weight.shape)}
    weight = weight.mT if transposed else weight
    # The format is the shape of an empty tensor, since only tensors reach a recomputed layer.
    format = weight.scale.new_empty((0, *format_of(weight)))
    tensors = {"data": weight.data, "scale": weight.scale, "carrier": weight.carrier}
    return slots | {f"fp8_{key}": x for key, x in tensors.items()} | {"fp8_format": format}


class Fp8Linear:
    fp8_watcher = None
    # In a group of layers that share an input: this one's name there, and for the first the others.
    fp8_sibling = ""
    fp8_followers: tuple[Any, ...] = ()

    def forward(self: Any, input: Tensor) -> Tensor:
        layer = self.described()
        check_layer("linear", input, layer[0], self.bias, self.fp8_recipe)
        followers = [(other.fp8_sibling, other.described()) for other in self.fp8_followers]
        shared = (self.fp8_scope, self.fp8_sibling, followers)
        y = run_layer(input, layer, self.bias, self.fp8_recipe, *shared)
        if self.fp8_watcher is None:
            return y
        return self.fp8_watcher(self.fp8_name, input, self.whole_weight(), y)

    def gated(self: Any, x: Tensor, up: Any, down: Any) -> Tensor:
        """`gated_mlp` with this layer as the gate."""
        layers = self.described(), up.described(), down.described()
        check_layer("linear", x, layers[0][0], None, self.fp8_recipe)
        check_same_device("linear", x=x, up=layers[1][0], down=layers[2][0])
        return local_mlp(x, *layers)

    def bins(self: Any) -> Bins:
        if self.fp8_recipe.delayed:
            return self.fp8_input, self.fp8_weight, self.fp8_grad_output
        return NO_BINS

    def described(self: Any) -> Described:
        if self.fp8_format is not None:
            stored, format = (self.fp8_data, self.fp8_scale), tuple(self.fp8_format.shape[1:])
            return self.fp8_carrier, self.bins(), stored, self.fp8_constants, format
        ready: Sequence[Tensor | None] = ()
        if self.fp8_data is not None:
            ready = tuple([getattr(self, slot) for slot in READY_SLOTS])
        return self.whole_weight(), self.bins(), ready, self.fp8_constants, ()

    def whole_weight(self: Any) -> Tensor:
        """The weight as [N, K], in high precision."""
        if self.fp8_format is None:
            return self.weight.mT if self.fp8_transposed else self.weight
        block, power_of_two = read_format(self.fp8_format.shape[1:])
        leaves = (self.fp8_data, self.fp8_scale, self.fp8_carrier)
        return dequantize(Quantized(*leaves, block if self.fp8_scale.ndim else None, power_of_two))
