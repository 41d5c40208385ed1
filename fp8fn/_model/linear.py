"""Which modules are linear layers, and what they become."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8fn._layers.linear import apply_linear
from fp8fn._layers.weights import Weight
from fp8fn._model.context import Converted, mix_in
from fp8fn._model.huggingface.experts import experts_layout
from fp8fn._model.huggingface.modules import is_conv1d, is_linear_forward
from fp8fn._recipe import Recipe, name_of
from fp8fn.kernels.cast.specs import Casts

HIGH_PRECISION = Recipe.named("none")


def is_linear(layer: nn.Module) -> bool:
    """Whether a user would take `layer` for a linear layer."""
    return isinstance(layer, nn.Linear) or is_conv1d(layer)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether its `forward` is known to do nothing else."""
    forward = type(layer).forward
    known = forward is nn.Linear.forward or is_linear_forward(forward)
    return is_linear(layer) and known and "forward" not in vars(layer)


def linear_weights(module: nn.Module) -> dict[str, nn.Parameter]:
    """The trained weights of linear layers and of experts, but none that an embedding shares."""

    def weights(owner: nn.Module) -> tuple[str, ...]:
        layout = experts_layout(owner)
        return layout.weights if layout else ("weight",) * is_linear(owner)

    others = {
        id(param)
        for owner in module.modules()
        for name, param in owner.named_parameters(recurse=False)
        if name not in weights(owner)
    }
    return {n: p for n, p in module.named_parameters() if p.requires_grad and id(p) not in others}


def obstacle(layer: nn.Module, parent: nn.Module) -> str | None:
    """Why a linear layer cannot be converted, or None if it can."""
    if type(parent).forward is nn.MultiheadAttention.forward:
        return "MultiheadAttention never calls it"
    return None if is_plain_linear(layer) else "it has a forward of its own"


class LinearConfig(NamedTuple):
    """A `transposed` layer holds its weight as [K, N]. The `label` tells it from other models'."""

    name: str
    recipe: Recipe
    transposed: bool
    label: str

    @staticmethod
    def of(name: str, layer: nn.Module, recipe: Recipe) -> "LinearConfig":
        return LinearConfig(name, recipe, is_conv1d(layer), f"{name} under {recipe!r}")


class Fp8Linear(Converted):
    """A linear layer under a recipe. It needs no `apply` around it, only its state if it has any.

    The first of several layers that share an input has the others as `fp8_followers`.
    """

    weight: Tensor
    bias: Tensor | None
    fp8_weight_name = "weight"  # the parameter that holds it
    fp8_config: LinearConfig
    fp8_followers: tuple["Fp8Linear", ...] = ()

    def forward(self, input: Tensor) -> Tensor:
        context, weight, bias = self.fp8_context, self.fp8_weight(), self.fp8_bias()
        x, casts = self.fp8_input(input, [weight])
        followers = [other.fp8_weight() for other in self.fp8_followers]
        y = apply_linear(x, weight, bias, context.memo, followers, casts)
        if context.watcher is None:
            return y
        return context.watcher(self.fp8_config.name, input, weight.whole(), bias, y)

    def extra_repr(self) -> str:
        recipe = self.fp8_config.recipe
        return f"{super().extra_repr()}, recipe={name_of(recipe) or 'custom'}".lstrip(", ")

    def fp8_weight(self) -> Weight:
        config, (bins, stored, casts, *_) = self.fp8_config, self.fp8_inputs
        if stored is not None:
            return Weight.stored(stored, config.recipe, bins)
        values = self.weight.mT if config.transposed else self.weight
        if casts is not None:
            return Weight.precast(values, casts, config.recipe, bins)
        return Weight.fresh(values, config.recipe, bins)

    def fp8_is_gathered(self) -> bool:
        return self.fp8_weight_name != "weight"

    def fp8_bias(self) -> Tensor | None:
        return self.bias

    def fp8_input(self, x: Tensor, readers: Sequence[Weight]) -> tuple[Tensor, Casts | None]:
        """What `readers` multiply, and its casts if they exist already."""
        return x, None

    def fp8_own_tokens(self, x: Tensor) -> Tensor:
        """The input as it was before any module around this layer gathered it."""
        return x


def weight_of(layer: Any) -> Weight:
    """That of an `nn.Linear`, converted or not."""
    converted = isinstance(layer, Fp8Linear)
    return layer.fp8_weight() if converted else Weight.fresh(layer.weight, HIGH_PRECISION)


def convert_linear(layer: nn.Module, config: LinearConfig) -> None:
    mix_in(layer, Fp8Linear, fp8_config=config)
