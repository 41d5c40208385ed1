"""What a module that holds stacked experts becomes."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8fn._layers.grouped.linear import Rows, apply_grouped
from fp8fn._layers.grouped.mlp import Experts, apply_experts
from fp8fn._layers.route import autocast_dtype
from fp8fn._layers.weights import Bins, Weight
from fp8fn._model.activations import Activation
from fp8fn._model.context import NO_INPUTS, Converted, LayerInputs, Sowing, mix_in
from fp8fn._model.huggingface.experts import ExpertsLayout, activate, experts_layout
from fp8fn._model.huggingface.modules import known_class
from fp8fn._quantized import Quantized, dequantize
from fp8fn._recipe import Recipe, name_of, quantizes


class ExpertsConfig(NamedTuple):
    name: str
    recipe: Recipe
    layout: ExpertsLayout
    number: int

    @staticmethod
    def of(name: str, module: nn.Module, recipe: Recipe) -> "ExpertsConfig":
        layout = experts_layout(module)
        assert layout is not None
        return ExpertsConfig(name, recipe, layout, len(module.get_parameter(layout.down)))


class Fp8Experts(Sowing):
    """Runs all its experts as two grouped layers. It sows the choice of experts.

    With `fp8_activation` the two are fused, as in `expert_mlp`.
    """

    fp8_config: ExpertsConfig
    fp8_activation: Activation | None = None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        self.fp8_sow(top_k_index)
        if self.fp8_runs_as_it_was(hidden_states):
            return super().forward(hidden_states, top_k_index, top_k_weights)
        y, config = self.fp8_route(hidden_states, top_k_index, top_k_weights), self.fp8_config
        if config.layout.has_bias and self.fp8_fused():
            # Here at the tokens' own rank, the bias gets a gradient that never was in FP8.
            shares = top_k_weights.new_zeros((y.shape[0], config.number))
            shares = shares.scatter_add(1, top_k_index, top_k_weights)
            y = y + shares.to(y.dtype) @ self.fp8_last_bias().to(y.dtype)
        return y.to(hidden_states.dtype)

    def extra_repr(self) -> str:
        recipe = self.fp8_config.recipe
        return f"{super().extra_repr()}, recipe={name_of(recipe) or 'custom'}".lstrip(", ")

    def fp8_route(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        return self.fp8_run(x, experts, weights, 0, self.fp8_config.number)

    def fp8_run(
        self, x: Tensor | Quantized, experts: Tensor, weights: Tensor, first: int, number: int
    ) -> Tensor:
        """With the `number` of experts that this rank has, where `experts` count from `first`."""
        layout = self.fp8_config.layout
        up, down = map(self.fp8_stack, layout.weights, self.fp8_parts())
        biases = [getattr(self, name) for name in layout.biases] or [None, None]
        if activation := self.fp8_fused():
            layers = Experts(number, up, down, biases[0], activation)
            return apply_experts(Rows.of(x), layers, experts, weights)

        ids, order = experts.flatten().sort(stable=True)
        sizes = ids.new_zeros(number).scatter_add(0, ids, torch.ones_like(ids))
        values = x if isinstance(x, Tensor) else dequantize(x)
        rows = values.index_select(0, order // experts.shape[1])

        def layer(part: int, x: Tensor, weight: Weight) -> Tensor:
            y, name = apply_grouped(Rows.of(x), weight, sizes, biases[part]), self.fp8_config.name
            if (watcher := self.fp8_context.watcher) is None:
                return y
            return watcher(name, x, weight.whole(), biases[part], y, part, sizes, len(experts))

        y = layer(1, activate(self, layer(0, rows, up)), down)
        if getattr(self, "has_post_expert_norm", False):
            y = self._apply_post_expert_norm(y, ids + first)  # type: ignore[operator]
        y = y.index_select(0, order.argsort()).view(*experts.shape, y.shape[1])
        return (y * weights.unsqueeze(-1)).sum(1).to(y.dtype)

    def fp8_runs_as_it_was(self, x: Tensor) -> bool:
        """In high precision, the module's own code serves unless it is traced or needs casts."""
        config = self.fp8_config
        if quantizes(config.recipe) or torch.compiler.is_compiling() or x.is_meta:
            return False
        is_whole = self.fp8_context.watcher is None and not self.fp8_inputs.parts
        same = getattr(self, config.layout.down).dtype == x.dtype and not autocast_dtype(x)
        return is_whole and same and hasattr(self, "has_gate")  # Llama 4's takes other arguments

    def fp8_fused(self) -> str | Callable[[Tensor], Tensor] | None:
        """The activation, if the layers are fused around it. Then `fp8_run` omits the last bias."""
        if self.fp8_activation is None or self.fp8_context.watcher is not None:
            return None
        return self.fp8_activation.name

    def fp8_last_bias(self) -> Tensor:
        return getattr(self, self.fp8_config.layout.biases[1])

    def fp8_parts(self) -> tuple[LayerInputs, ...]:
        return self.fp8_inputs.parts or (NO_INPUTS, NO_INPUTS)

    def fp8_stack(self, name: str, inputs: LayerInputs) -> Weight:
        config, values, bins = self.fp8_config, getattr(self, name), self.fp8_bins(inputs)
        if inputs.stored is not None:
            return Weight.stored(inputs.stored, config.recipe, bins)
        values = values.mT if config.layout.transposed else values
        if inputs.casts is not None:
            return Weight.precast(values, inputs.casts, config.recipe, bins)
        return Weight.fresh(values, config.recipe, bins)

    def fp8_bins(self, inputs: LayerInputs) -> Bins:
        """The state of the experts that this rank has."""
        return inputs.bins

    def fp8_is_gathered(self) -> bool:
        return False


def convert_experts(module: nn.Module, config: ExpertsConfig) -> None:
    mix_in(module, Fp8Experts, fp8_config=config, fp8_sown=None)


def fuse_experts(module: Any, activation: Activation) -> None:
    module.fp8_activation = activation


class SparseLlama4(Converted):
    """Llama 4's block, whose own code sends every token through every expert, most as zeros."""

    router: Any
    experts: Fp8Experts
    shared_expert: Any
    top_k: int

    def forward(self, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, hidden_states.shape[-1])
        scores, logits = self.router(x)
        chosen = logits.topk(self.top_k, dim=1).indices
        rows = (x.unsqueeze(1) * scores.gather(1, chosen).unsqueeze(2)).flatten(0, 1)
        y = self.experts(rows, chosen.reshape(-1, 1), rows.new_ones((rows.shape[0], 1)))
        return self.shared_expert(x) + y.view(*chosen.shape, y.shape[1]).sum(1), logits


def is_llama4_block(module: nn.Module) -> bool:
    own = type(module).forward.__qualname__ == "Llama4TextMoe.forward"
    return own and "forward" not in vars(module) and bool(known_class(module, ["Llama4TextMoe"]))


def obstacle(module: nn.Module, parent: nn.Module) -> str | None:
    """Why a module with an `experts_layout` cannot be converted, or None if it can."""
    forward, layout = type(module).forward, experts_layout(module)
    assert layout is not None
    if type(parent).__name__ == "ParamWrapper":
        return "an adapter is added to its weights"
    weights = [dict(module.named_parameters(recurse=False)).get(name) for name in layout.weights]
    if not all(x is not None and x.ndim == 3 and x.itemsize > 1 for x in weights):
        return "its weights are quantized or computed"
    is_theirs = "get_interface" in getattr(getattr(forward, "__code__", None), "co_names", ())
    is_llama4 = forward.__qualname__ == "Llama4TextExperts.forward" and is_llama4_block(parent)
    known = (is_theirs or is_llama4) and "forward" not in vars(module)
    return None if known else "it has a forward of its own"
