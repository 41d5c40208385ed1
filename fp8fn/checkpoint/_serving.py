"""The two FP8 layouts of serving tools: which layers they take, their tensors and their config."""

from collections import Counter
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._checks import some
from fp8fn._model import selection
from fp8fn._model.huggingface.experts import find_experts, routers_of
from fp8fn._model.linear import is_linear
from fp8fn._model.selection import Globs
from fp8fn._names import is_inside
from fp8fn._quantized import Quantized, dequantize, quantize
from fp8fn._text import printable
from fp8fn.checkpoint._architecture import towers
from fp8fn.checkpoint._dense_experts import Split, is_split_when_compressed, splits

FINE_GRAINED, COMPRESSED = "fine-grained", "compressed-tensors"

TILE = 128
SCALE_SUFFIXES = {FINE_GRAINED: "_scale_inv", COMPRESSED: "_scale"}  # both multiply the data
_BLOCKS = {FINE_GRAINED: (TILE, TILE), COMPRESSED: (1, -1)}
# vLLM joins each group into one matmul, and refuses a group that is only partly in FP8.
_FUSED = (
    ("q_proj", "k_proj", "v_proj"),
    ("wq", "wk", "wv"),
    ("query", "key", "value"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
)


def split_stacks(model: Any, format: str) -> dict[str, Split]:
    """The stacks of experts that this format writes as dense layers, by their names."""
    found = find_experts(model).items()
    each = [splits(model, name, x, compressed=format == COMPRESSED) for name, x in found]
    return {key: split for own in each for key, split in own.items()}


def choose_layers(
    model: Any, format: str, skip: Globs, split: dict[str, Split]
) -> tuple[list[str], dict[str, str]]:
    """The weights to store in FP8, and why each other linear layer, router or experts is not."""
    experts = find_experts(model)
    stacks = {name: [f"{name}.{key}" for key in x.weights] for name, x in experts.items()}
    unknown = [n for n, x in model.named_parameters() if x.ndim > 2 and "expert" in n]
    if unknown := [name for name in unknown if name.rpartition(".")[0] not in experts]:
        raise ValueError(
            f"export: stacked experts such as {unknown[0]!r} cannot be written as {format}, since "
            "they are not behind transformers' experts interface. Use format='hf'."
        )
    routers = {router for name in experts for router in routers_of(model, name)}
    layers = {
        name: m
        for name, m in model.named_modules(remove_duplicate=False)
        if is_linear(m) or name in experts or (name in routers and hasattr(m, "weight"))
    }
    try:
        skipped = selection.skipped(model, skip, layers)
    except ValueError as error:
        raise ValueError(f"export:{str(error).partition(':')[2]}") from None
    uses = Counter(id(x) for _, x in model.named_parameters(remove_duplicate=False))
    head, outside = model.get_output_embeddings(), towers(model)
    in_fp32 = [*(model._keep_in_fp32_modules or ()), *(model._keep_in_fp32_modules_strict or ())]

    def reason(name: str, layer: Any) -> str | None:
        if name in skipped:
            return "skipped"
        if layer is head:
            return "it is the output head"
        if any(name == tower or is_inside(name, tower) for tower in outside):
            return "it is outside the language model"
        if name in routers:
            return "it is a router"
        weights = stacks.get(name, [f"{name}.weight"])
        if any(uses[id(model.get_parameter(key))] > 1 for key in weights):
            return "its weight is tied"
        if name not in experts and type(layer) is not nn.Linear:
            return f"loaders expect nn.Linear, not {type(layer).__name__}"
        if name.endswith("weight"):
            return "transformers takes its name for that of a tensor, and drops its scales"
        if any(f".{part}." in f".{key}." for part in in_fp32 for key in weights):
            return "transformers keeps it in fp32"
        shape = model.get_parameter(weights[-1]).shape[-2:]  # down's has both widths of an expert
        if name in experts and weights[-1] not in split:
            raise ValueError(_cannot_split(name, layer, format))
        if format == FINE_GRAINED and any(n % TILE for n in shape):
            return f"loaders misread {list(shape)}, not in multiples of {TILE}"
        return None

    reasons = {name: reason(name, layer) for name, layer in layers.items()}
    while dragged := _dragged_along(reasons):
        reasons.update(dragged)
    if all(reasons.values()):
        examples = some([f"{name!r} ({why})" for name, why in reasons.items()], 2)
        raise ValueError(
            f"export: as {format}, no layer of {type(model).__name__} would be in FP8: "
            f"{printable(examples)}. Use another format."
        )
    chosen = [name for name, why in reasons.items() if not why]
    in_fp8 = [key for name in chosen for key in stacks.get(name, [f"{name}.weight"])]
    return in_fp8, {name: why for name, why in reasons.items() if why}


def _cannot_split(name: str, experts: nn.Module, format: str) -> str:
    other = COMPRESSED if is_split_when_compressed(experts) else "hf"
    return (
        f"export: {name!r} cannot be written as {format}. transformers reads "
        f"{type(experts).__name__} only as stacks there, and would drop their scales. Use "
        f"format={other!r}, or keep them in high precision with skip='*.{name.rpartition('.')[2]}'."
    )


def _dragged_along(reasons: dict[str, str | None]) -> dict[str, str]:
    """Layers that loaders cannot treat differently from one that stays in high precision."""
    ignored = [name for name, reason in reasons.items() if reason]
    dragged = {}
    for name in [name for name, reason in reasons.items() if not reason]:
        own = name.rpartition(".")[2]
        group = [name.removesuffix(own) + n for group in _FUSED if own in group for n in group]
        if other := next((n for n in group if reasons.get(n)), None):
            dragged[name] = f"loaders fuse it with {other}"
        elif other := next((n for n in ignored if name.endswith(n)), None):
            dragged[name] = f"loaders match it by the name {other}"
    return dragged


def has_grid_of(weight: Quantized, format: str) -> bool:
    """Whether its values would stay as they are in this format."""
    again = quantize(dequantize(weight, torch.float32), block=_BLOCKS[format])
    return torch.equal(again.data.view(torch.uint8), weight.data.view(torch.uint8))


def quantized_tensors(name: str, weight: Tensor, format: str, dtype: torch.dtype) -> dict[str, Any]:
    """What the files hold for the weight of this name, in a model of `dtype`."""
    weight, block = weight.float(), _BLOCKS[format]
    if format == FINE_GRAINED:
        q = quantize(weight, block=block)
        return {name: q.data.cpu(), name + SCALE_SUFFIXES[format]: q.scale.cpu()}
    # Loaders hold this scale in the model's dtype, so it is rounded before the data depends on it.
    scale = quantize(weight, block=block).scale.clamp_min(torch.finfo(dtype).tiny).to(dtype)
    q = quantize(weight, block=block, scale=scale)
    return {name: q.data.cpu(), name + SCALE_SUFFIXES[format]: scale.cpu()}


def names_in_files(
    model: Any, in_fp8: list[str], format: str, split: dict[str, Split]
) -> list[str]:
    """Further names of high-precision layers: transformers renames some when it writes them."""
    from transformers.core_model_loading import revert_weight_conversion

    state, suffix = dict(model.state_dict()), SCALE_SUFFIXES[format]
    own = set(state)
    dense = {name: how.weights(state.pop(name)) for name, how in split.items()}
    state |= {key: x for weights in dense.values() for key, x in weights.items()}
    in_fp8 = [key for name in in_fp8 for key in dense.get(name, [name])]
    scales = {name + suffix: torch.empty_like(state[name]) for name in in_fp8}
    stored = revert_weight_conversion(model, state | scales)
    keys = {id(x): key for key, x in stored.items()}
    for name in in_fp8:
        key = keys.get(id(state[name]))
        if key is None or stored.get(key + suffix) is not scales[name + suffix]:
            raise ValueError(
                f"export: transformers rearranges {name!r} when it stores it, and as {format} its "
                "scales would be left behind. Use format='hf', or list the layer in skip."
            )
    known = {
        *own,
        *(keys[id(x)] for name in in_fp8 for x in (state[name], scales[name + suffix])),
    }
    return [n.removesuffix(".weight") for n, x in stored.items() if n not in known and x.ndim == 2]


def quantization_config(format: str, ignored: list[str]) -> dict[str, Any]:
    """The entry of config.json that tells loaders the layout."""
    if format == FINE_GRAINED:
        return {
            "quant_method": "fp8",
            "fmt": "e4m3",
            "activation_scheme": "dynamic",
            "weight_block_size": [TILE, TILE],
            "modules_to_not_convert": ignored,  # for transformers
            "ignored_layers": ignored,  # for vLLM
        }
    fp8 = {"num_bits": 8, "type": "float", "symmetric": True}
    group = {
        "targets": ["Linear"],
        "weights": {**fp8, "strategy": "channel", "dynamic": False},
        "input_activations": {**fp8, "strategy": "token", "dynamic": True},
    }
    return {
        "quant_method": "compressed-tensors",
        "format": "float-quantized",
        "quantization_status": "compressed",
        "config_groups": {"group_0": group},
        "ignore": ignored,
    }
