"""Laying a module out on a mesh: each parameter's spec, and each submodule's mixins."""

from typing import Any

from torch import nn

from fp8fn._model.blocks import Compiled
from fp8fn._model.context import mix_in
from fp8fn._model.experts import Fp8Experts, obstacle
from fp8fn._model.fusion import FusedGatedMlp
from fp8fn._model.huggingface.adapters import adapter_modules, base_layer, is_lora
from fp8fn._model.huggingface.experts import experts_layout, parent_of
from fp8fn._model.huggingface.modules import is_conv1d
from fp8fn._model.linear import HIGH_PRECISION, Fp8Linear, LinearConfig, convert_linear
from fp8fn._names import join_name
from fp8fn.parallel._comm.mesh import Axis, span
from fp8fn.parallel._model import experts, mixins
from fp8fn.parallel._model.mixins import MeshConfig, ShardedLinear, sharded_layers
from fp8fn.parallel._plan.assignment import Assignment, can_shard, resize
from fp8fn.parallel._sharding.specs import P

_MLP_STYLES = ([""] * 3, ["column", "column", "row"])  # those that `gated_mlp` can take


def specs_of(module: nn.Module, plan: Assignment, dp: int, ep: int) -> dict[str, P]:
    names = {id(param): name for name, param in module.named_parameters()}
    specs: dict[str, P] = {}
    for prefix, owner in module.named_modules():
        is_grouped = experts_layout(owner) and not obstacle(owner, parent_of(module, prefix))
        stacks = experts.specs_of(owner, ep, dp) if is_grouped else {}
        for key, param in owner.named_parameters(recurse=False, remove_duplicate=False):
            name = names[id(param)]
            spec = stacks[key] if key in stacks else _spec(prefix, owner, key, plan, dp > 1)
            if specs.setdefault(name, spec) != spec:
                raise ValueError(
                    f"parallelize: {join_name(prefix, key)!r} is tied to {name!r}, but the plan "
                    f"cuts one as {spec} and the other as {specs[name]}. A tied embedding and head "
                    "are 'vocabulary' and 'column'."
                )
    return specs


def _spec(owner_name: str, owner: nn.Module, name: str, plan: Assignment, fsdp: bool) -> P:
    """The spec of a module's own parameter. "dp" shards matrices, in a dim that "tp" does not."""
    style, ndim = plan.styles.get(owner_name), owner.get_parameter(name).ndim
    tp, dp = None if owner_name in plan.rows else "tp", "dp" if fsdp else None
    dims: tuple[str | None, ...] = (dp, None)
    if ndim < 2:
        dims = (tp,) if style == "column" and name == "bias" else ()
    elif name == "weight" and style in ("column", "vocabulary", "row"):
        dims = (dp, tp) if style == "row" else (tp, dp)
    dims = dims[::-1] if name == "weight" and is_conv1d(owner) else dims
    parts = plan.parts.get(owner_name) if "tp" in dims else None
    return P(*dims, parts={dims.index("tp"): parts} if parts else None)


def shard_modules(
    original: nn.Module, copy: nn.Module, plan: Assignment, dp: Axis, tp: Axis, ep: Axis
) -> None:
    """The changes that belong inside a recomputed module."""
    owner: Any
    for name, owner in copy.named_modules():
        style, rows = plan.styles.get(name, ""), plan.rows.get(name)
        params = dict(owner.named_parameters(recurse=False, remove_duplicate=False))
        if isinstance(owner, Fp8Experts):
            layout, stacks = owner.fp8_config.layout, experts.shards_of(owner, ep.size, dp.size)
            params = {k: x for k, x in params.items() if k not in layout.weights + layout.biases}
            mix_in(owner, experts.ShardedExperts, fp8_ep=ep, fp8_dp=dp, fp8_shards=stacks)
        specs = {key: _spec(name, owner, key, plan, dp.size > 1) for key in params}
        dims = {key: spec.dims.index("dp") for key, spec in specs.items() if "dp" in spec}
        shards = {key: (dim, params[key].shape[dim]) for key, dim in dims.items()}
        if can_shard(original, name) and (shards or style in ("column", "row")):
            if not isinstance(owner, Fp8Linear):  # skipped, but gathered again for backward too
                convert_linear(owner, LinearConfig.of(name, owner, HIGH_PRECISION))
            mix_in(owner, ShardedLinear, fp8_prefetched=None, fp8_gathered=None)
        if style == "vocabulary":
            ((start, length),) = rows = (span(owner.num_embeddings, tp.size, tp.rank),)
            if (padding := owner.padding_idx) is not None:
                owner.padding_idx = padding - start if start <= padding < start + length else None
            mix_in(owner, mixins.Vocabulary)
        slices = plan.slices.get(name, {})
        for key, param in params.items():
            if key in shards | slices or (key == "weight" and isinstance(owner, ShardedLinear)):
                owner.register_parameter(mixins.SHARD.format(key), param)
                delattr(owner, key)
                mix_in(owner, mixins.gathering(key))
        resize(owner, plan.sizes.get(name, {}))
        if name in plan.items:
            mix_in(owner, mixins.OwnItems, fp8_items=tuple(owner[i] for i in plan.items[name]))
        if name in plan.norms:
            mix_in(owner, mixins.SpanningNorm, fp8_width=plan.norms[name])
        if style == "gather_values":
            mix_in(owner, mixins.GatherValues)
        scattered = plan.sequence_parallel and (style == "row" or not plan.has_all_tokens(name))
        owner.fp8_mesh = MeshConfig(dp, tp, scattered, style, shards, rows, slices)
    for name, owner in copy.named_modules():
        if owner.fp8_mesh.style == "gather":
            columns = _columns(name, owner)
            mix_in(owner, mixins.GatherInput, fp8_columns=columns)
            for layer in owner.modules():
                if is_lora(layer) and layer.base_layer in columns:
                    mix_in(layer, mixins.GatheredLora)
        if isinstance(owner, FusedGatedMlp) and owner.fp8_config:
            parts = [base_layer(getattr(owner, part)).fp8_mesh for part in owner.fp8_config]
            if [part.style for part in parts] not in _MLP_STYLES or any(p.rows for p in parts):
                owner.fp8_config = None


def _columns(name: str, module: nn.Module) -> tuple[ShardedLinear, ...]:
    layers, adapters = sharded_layers(module).values(), adapter_modules(module)
    columns = [m for m in layers if m.fp8_mesh.style == "column" and m not in adapters]
    if not columns:
        raise ValueError(f"parallelize: {name!r} is 'gather', but has no column layer.")
    return tuple(columns)


def link_blocks(copy: nn.Module, recomputed: list[str], fsdp: bool) -> None:
    """The changes that belong outside a recomputed module."""
    modules: list[Any] = list(copy.modules())
    splits = [m for m in modules if m.fp8_mesh.style == "split"]
    # Compiled blocks share a graph only if they keep one class.
    compiled = {type(m) for m in splits if isinstance(m, Compiled)}
    for module in [m for m in modules if m in splits or type(m) in compiled]:
        mix_in(module, mixins.Split)
    units = _fsdp_units(copy, set(map(copy.get_submodule, recomputed))) if fsdp else []
    for index, unit in enumerate(units):
        layers, following = sharded_layers(unit).values(), units[index + 1 : index + 2]
        mix_in(
            unit,
            mixins.FsdpUnit,
            fp8_layers=tuple(layers),
            fp8_next=tuple(following),
            fp8_pending=None,
        )
    if units:
        mix_in(copy, mixins.FsdpRoot, fp8_units=tuple(units))
    gathered = [set(m.fp8_columns) for m in modules if isinstance(m, mixins.GatherInput)]
    for layer in [m for m in modules if isinstance(m, Fp8Linear) and m.fp8_followers]:
        if not _run_alike({layer, *layer.fp8_followers}, units, gathered):
            layer.fp8_followers = ()


def _run_alike(layers: set[Any], units: list[nn.Module], gathered: list[set[Any]]) -> bool:
    """Whether layers that share an input get the same tensor, and their weights at once."""
    sharded = {layer for layer in layers if isinstance(layer, ShardedLinear)}
    if not sharded:
        return True
    # A layer that takes some rows of its weight has a new view of them each time.
    if sharded != layers or any(layer in units or layer.fp8_mesh.rows for layer in layers):
        return False
    styles = {layer.fp8_mesh.style for layer in layers}
    scattered = any(layer.fp8_mesh.sequence_parallel for layer in layers)
    once = not scattered or any(layers <= columns for columns in gathered)
    return styles == {""} or (styles == {"column"} and once)


def _fsdp_units(
    module: nn.Module, recomputed: set[nn.Module], listed: bool = False
) -> list[nn.Module]:
    """The outermost modules that are in a list, are recomputed, or run as one layer."""
    if not sharded_layers(module):
        return []
    has_forward = type(module).forward is not nn.Module.forward
    holds_lists = any(isinstance(m, nn.ModuleList) for m in module.modules())
    if (
        module in recomputed
        or isinstance(module, ShardedLinear)
        or (isinstance(module, FusedGatedMlp) and module.fp8_config)
        or (listed and has_forward and not holds_lists)
    ):
        return [module]
    is_list = isinstance(module, (nn.ModuleList, nn.ModuleDict, nn.Sequential))
    found = [u for child in module.children() for u in _fsdp_units(child, recomputed, is_list)]
    return list(dict.fromkeys(found))
