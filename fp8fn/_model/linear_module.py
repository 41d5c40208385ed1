"""A skeleton's linear layer, and the slots through which `functional_call` fills it."""

from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._layers.linear import apply_linear
from fp8fn._layers.memo import Memo
from fp8fn._layers.mlp import apply_mlp
from fp8fn._layers.weights import NO_BINS, Bins, Stored, Weight
from fp8fn._model.skeleton import is_conv1d, mix_in
from fp8fn._quantized import Quantized, check_quantized, extents
from fp8fn._recipe import Recipe, to_constants
from fp8fn.kernels.cast.specs import Casts, Operand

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
    format = weight.scale.new_empty(
        (0, *(n + 1 for n in extents(weight)), int(weight.power_of_two))
    )
    tensors = {"data": weight.data, "scale": weight.scale, "carrier": weight.carrier}
    return slots | {f"fp8_{key}": x for key, x in tensors.items()} | {"fp8_format": format}


class Fp8Linear:
    fp8_watcher = None
    # In a group of layers that share an input: this one's name there, and for the first the others.
    fp8_sibling = ""
    fp8_followers: tuple[Any, ...] = ()

    def forward(self: Any, input: Tensor) -> Tensor:
        followers = [other.described() for other in self.fp8_followers]
        y = apply_linear(input, self.described(), self.bias, Memo(self.fp8_scope), followers)
        if self.fp8_watcher is None:
            return y
        return self.fp8_watcher(self.fp8_name, input, self.whole_weight(), y)

    def gated(self: Any, x: Tensor, up: Any, down: Any) -> Tensor:
        """`gated_mlp` with this layer as the gate."""
        return apply_mlp(
            x, self.described(), up.described(), down.described(), Memo(self.fp8_scope)
        )

    def bins(self: Any) -> Bins:
        if self.fp8_recipe.delayed:
            return self.fp8_input, self.fp8_weight, self.fp8_grad_output
        return NO_BINS

    def described(self: Any) -> Weight:
        casts = Casts(Operand(self.fp8_data, self.fp8_scale))
        if self.fp8_format is not None:
            _, rows, columns, power_of_two = map(int, self.fp8_format.shape)
            source = Stored((rows - 1, columns - 1), bool(power_of_two))
            return Weight(self.fp8_carrier, self.bins(), self.fp8_constants, source, casts)
        values = self.weight.mT if self.fp8_transposed else self.weight
        if self.fp8_data is None:
            return Weight.fresh(values, self.fp8_recipe, self.bins())
        casts = Casts(
            casts.straight, Operand(self.fp8_data_t, self.fp8_scale_t), self.fp8_cast_amax
        )
        return Weight.precast(values, casts, self.fp8_recipe, self.bins())

    def whole_weight(self: Any) -> Tensor:
        """The weight as [N, K], in high precision."""
        return self.described().whole()
