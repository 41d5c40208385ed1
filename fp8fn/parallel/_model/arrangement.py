"""Laying a skeleton out on a mesh: each parameter's spec, and each module's mixins."""

from typing import Any

from torch import nn

from fp8fn._model import linear_module
from fp8fn._model.skeleton import is_linear, join_name, mix_in
from fp8fn._recipe import Recipe, to_constants
from fp8fn.parallel._comm.mesh import AxisConstants, span
from fp8fn.parallel._model import mixins
from fp8fn.parallel._model.plans import Assignment, is_plain_linear
from fp8fn.parallel._sharding.specs import P

_HIGH_PRECISION = Recipe.named("none")
_MLP_STYLES = ([None] * 3, ["column", "column", "row"])  # those that `gated_mlp` can take


def spec_of(owner_name: str, owner: nn.Module, name: str, plan: Assignment, dp: bool) -> P:
    """The spec of a module's own parameter. "dp" cuts matrices, along a dim that "tp" does not."""
    style, ndim = plan.styles.get(owner_name), owner.get_parameter(name).ndim
    tp = None if owner_name in plan.shared_heads else "tp"
    stored = "dp" if dp else None
    if ndim < 2:
        return P(tp) if style == "column" and name == "bias" else P()
    dims: tuple[str | None, ...] = (stored, None)
    if name == "weight" and style in ("column", "vocabulary", "row"):
        dims = (stored, tp) if style == "row" else (tp, stored)
    transposed = name == "weight" and is_linear(owner) and not isinstance(owner, nn.Linear)
    return P(*dims[::-1] if transposed else dims)


class Arrangement:
    """Changes a skeleton in two steps, between which its modules are made to recompute.

    Attributes:
        linears: the layers whose weight is cut, by name.
        renamed: the new name of each slot whose parameter is cut.
        sequence_slots: the slots that must be told the length of the sequence.
    """

    def __init__(
        self, skeleton: nn.Module, plan: Assignment, dp: AxisConstants, tp: AxisConstants
    ) -> None:
        self.skeleton, self.plan, self.dp, self.tp = skeleton, plan, dp, tp
        self.linears: dict[str, Any] = {}
        self.renamed: dict[str, str] = {}
        self.sequence_slots: list[str] = []

    def cut_parameters(self, original: nn.Module, recomputed: list[str]) -> None:
        """What belongs inside a recomputed module."""
        styles = self.plan.styles
        for name, owner in self.skeleton.named_modules():
            style = styles.get(name, "")
            if is_plain_linear(original, name) and (self.dp[1] > 1 or style in ("column", "row")):
                self._cut_linear(name, owner, style if style in ("column", "row") else "")
            if style == "vocabulary":
                self._cut_embedding(owner)
            for key, param in list(owner.named_parameters(recurse=False, remove_duplicate=False)):
                spec = spec_of(name, owner, key, self.plan, self.dp[1] > 1)
                if "dp" in spec or (key == "weight" and name in self.linears):
                    dim = spec.dims.index("dp") if "dp" in spec else 0
                    self._gather_on_reading(name, owner, key, dim, param.shape[dim])
        for name, groups in self.plan.groups.items():
            vars(self.skeleton.get_submodule(name))["num_key_value_groups"] = groups
        for name in [name for name, style in styles.items() if style == "gather"]:
            self._gather_input(name, recomputed)
        for name, owner in self.skeleton.named_modules():
            parts = [join_name(name, part) for part in vars(owner).get("fp8_parts", ())]
            cut_as = [styles.get(part) for part in parts]
            if parts and (cut_as not in _MLP_STYLES or parts & self.plan.shared_heads.keys()):
                vars(owner)["fp8_parts"] = ()

    def link_blocks(self, recomputed: list[str]) -> None:
        """What belongs outside a recomputed module."""
        splits = [
            self.skeleton.get_submodule(n) for n, s in self.plan.styles.items() if s == "split"
        ]
        compiled = {type(m) for m in splits if "fp8_compiled" in vars(m)}
        # Compiled blocks share a graph only if they keep one class.
        for module in [m for m in self.skeleton.modules() if m in splits or type(m) in compiled]:
            _mix_in(module, mixins.Split, fp8_splits=self.tp if module in splits else None)
        blocks = self._blocks("", self.skeleton, recomputed) if self.dp[1] > 1 else []
        for index, block in enumerate(blocks):
            _mix_in(
                block,
                mixins.Block,
                fp8_layers=tuple(m for m in block.modules() if isinstance(m, mixins.MeshLinear)),
                fp8_following=tuple(blocks[index + 1 : index + 2]),
                fp8_pending=None,
                fp8_dp=self.dp,
            )
        if blocks:
            _mix_in(self.skeleton, mixins.Root, fp8_blocks=tuple(blocks))
        for layer in self.skeleton.modules():
            followers = getattr(layer, "fp8_followers", ())
            if followers and not self._run_alike([layer, *followers], blocks):
                vars(layer)["fp8_followers"] = ()

    def _run_alike(self, layers: list[Any], blocks: list[nn.Module]) -> bool:
        """Whether layers that share an input get the same tensor, and their weights at once."""
        if not any(layer in self.linears.values() for layer in layers):
            return True
        if any(layer in blocks or layer not in self.linears.values() for layer in layers):
            return False
        if any(
            layer.fp8_rows is not None for layer in layers
        ):  # a new view of its weight each time
            return False
        styles = {layer.fp8_place[-1] for layer in layers}
        gathered = (set(getattr(m, "fp8_columns", ())) for m in self.skeleton.modules())
        once = not self.plan.sequence_parallel or any(set(layers) <= each for each in gathered)
        return styles == {""} or (styles == {"column"} and once)

    def _blocks(
        self, name: str, module: nn.Module, recomputed: list[str], listed: bool = False
    ) -> list[nn.Module]:
        """The outermost modules that are in a list, are recomputed, or run as one layer."""
        if not any(isinstance(m, mixins.MeshLinear) for m in module.modules()):
            return []
        is_list = isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))
        has_forward = type(module).forward is not nn.Module.forward
        holds_lists = any(isinstance(m, nn.ModuleList) for m in module.modules())
        if (
            name in recomputed
            or name in self.linears
            or vars(module).get("fp8_parts")
            or (listed and has_forward and not holds_lists)
        ):
            return [module]
        found = [
            block
            for key, child in module.named_children()
            for block in self._blocks(join_name(name, key), child, recomputed, is_list)
        ]
        return list(dict.fromkeys(found))

    def _cut_linear(self, name: str, layer: Any, style: str) -> None:
        if not hasattr(layer, "fp8_recipe"):  # skipped, but gathered again for backward as well
            linear_module.convert(layer, name, _HIGH_PRECISION)
        dim = int(style == "column")
        size = layer.weight.shape[1 - dim if layer.fp8_transposed else dim]
        for slot in (*mixins.AMAX_SLOTS, mixins.SEQUENCE_SLOT):
            layer.register_buffer(slot, None, persistent=False)
        if style == "column" and self.plan.sequence_parallel:
            self.sequence_slots.append(join_name(name, mixins.SEQUENCE_SLOT))
        _mix_in(
            layer,
            mixins.MeshLinear,
            fp8_place=(self.dp, dim, size, self.tp, style),
            fp8_rows=self.plan.shared_heads.get(name),
            fp8_scatter=style == "row" and self.plan.sequence_parallel,
            fp8_bytes=None,
            fp8_gathered=None,
        )
        self.linears[name] = layer

    def _cut_embedding(self, layer: Any) -> None:
        start, length = span(layer.num_embeddings, self.tp[1], self.tp[2])
        if layer.padding_idx is not None:
            padding = layer.padding_idx - start
            layer.padding_idx = padding if 0 <= padding < length else None
        rows = (start, length, layer.num_embeddings)
        _mix_in(layer, mixins.Vocabulary, fp8_rows=rows, fp8_tp=self.tp)

    def _gather_on_reading(self, name: str, owner: Any, key: str, dim: int, size: int) -> None:
        piece = mixins.PIECE.format(key)
        owner.register_parameter(piece, getattr(owner, key))
        delattr(owner, key)
        cuts = getattr(owner, "fp8_cuts", {}) | {
            key: (self.dp, dim, size if self.dp[1] > 1 else None)
        }
        _mix_in(owner, mixins.gathering(key), fp8_cuts=cuts)
        self.renamed[join_name(name, key)] = join_name(name, piece)

    def _gather_input(self, name: str, recomputed: list[str]) -> None:
        module = self.skeleton.get_submodule(name)
        inside = [key for key, _ in module.named_modules(prefix=name) if key != name]
        columns = tuple(
            self.linears[key] for key in inside if self.plan.styles.get(key) == "column"
        )
        if not columns:
            raise ValueError(f"parallelize: {name!r} is 'gather', but has no column layer.")
        if parts := [key for key in inside if key in recomputed]:
            raise ValueError(
                f"parallelize: {parts[0]!r} cannot be recomputed apart from {name!r}, which "
                "gathers its input. Make remat match that module, or one around it."
            )
        recipes = {layer.fp8_recipe for layer in columns}
        recipe = recipes.pop() if len(recipes) == 1 else _HIGH_PRECISION
        module.register_buffer(mixins.SEQUENCE_SLOT, None, persistent=False)
        self.sequence_slots.append(join_name(name, mixins.SEQUENCE_SLOT))
        _mix_in(
            module,
            mixins.GatherInput,
            fp8_columns=columns,
            fp8_constants=to_constants(recipe),
            fp8_delayed=recipe.delayed,
            fp8_tp=self.tp,
        )


def _mix_in(module: nn.Module, mixin: type, **attributes: Any) -> None:
    vars(module).update(attributes)
    mix_in(module, mixin)
