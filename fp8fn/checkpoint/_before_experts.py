"""Checkpoints from releases that converted routers and not experts, in today's trees."""

import re
from typing import Any

import torch
from torch import Tensor

from fp8fn._quantized import Quantized
from fp8fn.checkpoint._leaves import NamedLeaves
from fp8fn.checkpoint._manifest import Json
from fp8fn.kernels import blocks

_STATE = re.compile(r"(.*/|)[^/]*experts[^/]*/(gate_up|down)/(input|weight|grad_output)")
_STACK = re.compile(r".*experts\.(gate_up|up|down)_proj")
_ROUTER = re.compile(r"(.*[./]|)(gate|router|shared_expert_gate)(\.\w+)*\.weight")


def empty_states(flat: NamedLeaves, saved: dict[str, Json]) -> dict[str, Json]:
    """Records without shards for the experts' scale states, if none of those was saved."""
    if any(map(_STATE.fullmatch, saved)):
        return {}
    records: dict[str, Json] = {}
    for name, record in flat.records.items():
        if record["kind"] == "ScaleState" and _STATE.fullmatch(name):
            bins = flat.tensors[key := f"{name}/bins"]
            if bins.tensor.ndim == 2 and not any(bins.layout):
                empty = {"shape": list(bins.tensor.shape), "pieces": []}
                records |= {name: record, key: flat.records[key] | empty}
    return records


def as_saved(name: str, like: Any, saved: dict[str, Json]) -> Any:
    """`like`, or the other form in which `quantize_frozen` then gave that weight."""
    record = saved.get(name, {"kind": None})
    if isinstance(like, Quantized) and record["kind"] == "tensor" and _STACK.fullmatch(name):
        return like.carrier
    is_matrix = isinstance(like, Tensor) and like.ndim == 2
    if not (is_matrix and record["kind"] == "Quantized" and _ROUTER.fullmatch(name)):
        return like
    block = record["block"] and tuple(record["block"])
    data = like.new_empty(like.shape, dtype=getattr(torch, saved[f"{name}/data"]["dtype"]))
    scale = like.new_empty(blocks.grid(like.shape, block) if block else (), dtype=torch.float32)
    return Quantized(data, scale, like, block, record["power_of_two"])
