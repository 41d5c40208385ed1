"""Converted experts on a mesh: "ep" gives each rank its own, and "dp" shards those further."""

from typing import Any

from torch import Tensor, nn

from fp8fn._checks import some
from fp8fn._layers.weights import Bins, Stored, Weight
from fp8fn._model.context import LayerInputs
from fp8fn._model.experts import Fp8Experts, obstacle
from fp8fn._model.huggingface.experts import experts_layout, find_experts, parent_of
from fp8fn.kernels.blocks import pad_to
from fp8fn.parallel._comm.collectives import gather_over
from fp8fn.parallel._comm.mesh import Axis, resized, span
from fp8fn.parallel._experts.dispatch import combine, send_tokens
from fp8fn.parallel._experts.route import ShardedStack
from fp8fn.parallel._sharding.specs import P


class ShardedExperts(Fp8Experts):
    """`fp8_shards` has, for each stack that `fp8_dp` shards, the dim and that dim's whole size."""

    fp8_ep: Axis
    fp8_dp: Axis
    fp8_shards: dict[str, tuple[int, int]]

    def fp8_reads_sizes(self) -> bool:
        return self.fp8_ep.size > 1

    def fp8_runs_as_it_was(self, x: Tensor) -> bool:
        return False

    def fp8_route(self, x: Tensor, experts: Tensor, weights: Tensor) -> Tensor:
        config, ep = self.fp8_config, self.fp8_ep
        if ep.size == 1:
            return super().fp8_route(x, experts, weights)
        rows, routing = send_tokens(x, experts, weights, ep, config.number, config.recipe, False)
        y = self.fp8_run(rows, routing.experts, routing.weights, *self.fp8_own())
        return combine(y, routing)

    def fp8_last_bias(self) -> Tensor:
        return gather_over(super().fp8_last_bias(), self.fp8_ep, 0, self.fp8_config.number)

    def fp8_stack(self, name: str, inputs: LayerInputs) -> Weight:
        weight = super().fp8_stack(name, inputs)
        if not self.fp8_is_gathered():
            return weight
        values, bins, recipe, storage, casts = weight
        if not self.fp8_own()[1]:  # nothing to gather, but the results must be as wide as others'
            return Weight(
                pad_to(values, resized(values.shape, *self.fp8_shards[name])), bins, recipe
            )
        assert storage is None or isinstance(storage, Stored)
        source: Any = ShardedStack(self.fp8_dp, *self.fp8_shards[name], storage)
        return Weight(values, bins, recipe, source, casts)

    def fp8_bins(self, inputs: LayerInputs) -> Bins:
        x, weight, grad = [b if b is None else b.narrow(0, *self.fp8_own()) for b in inputs.bins]
        return x, weight, grad

    def fp8_is_gathered(self) -> bool:
        return self.fp8_dp.size > 1

    def fp8_own(self) -> tuple[int, int]:
        """The first of this rank's experts, and their number."""
        return span(self.fp8_config.number, self.fp8_ep.size, self.fp8_ep.rank)


def check_experts(module: nn.Module, ep: int) -> None:
    """The axis "ep" needs experts, all of which are converted."""
    if ep == 1:
        return
    if not (found := find_experts(module)):
        raise ValueError(
            f"parallelize: the axis 'ep' shards experts, but {type(module).__name__} has none "
            "behind transformers' experts interface. Use 'dp', or call dispatch and combine."
        )
    reasons = {n: obstacle(module.get_submodule(n), parent_of(module, n)) for n in found}
    if blocked := [f"{name!r} ({reason})" for name, reason in reasons.items() if reason]:
        raise ValueError(f"parallelize: the axis 'ep' cannot shard {some(blocked)}.")


def specs_of(module: nn.Module, ep: int, dp: int) -> dict[str, P]:
    """Those of a module's experts. "dp" takes whole ones if all ranks then have as many."""
    layout, by_ep = experts_layout(module), ("ep",) * (ep > 1)
    assert layout is not None

    def spec(first: tuple[str, ...], *rest: str) -> P:
        return P(first[0] if len(first) == 1 else first or None, *rest)

    whole = len(module.get_parameter(layout.down)) % (ep * dp) == 0
    stack = spec(by_ep) if dp == 1 else spec((*by_ep, "dp")) if whole else spec(by_ep, "dp")
    return dict.fromkeys(layout.weights, stack) | dict.fromkeys(layout.biases, spec(by_ep))


def shards_of(module: Fp8Experts, ep: int, dp: int) -> dict[str, tuple[int, int]]:
    """`ShardedExperts.fp8_shards`, with dims as in [E, N, K]."""
    layout, specs = module.fp8_config.layout, specs_of(module, ep, dp)
    by_rows = {name: module.get_parameter(name).shape[1] for name in layout.weights}
    if len(specs[layout.down]) > 1:
        return {name: (1 + layout.transposed, size) for name, size in by_rows.items()}
    return dict.fromkeys(layout.weights, (0, module.fp8_config.number // ep))
