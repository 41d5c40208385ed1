"""What one operator call reads, writes, multiplies and sends."""

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

from fp8fn._internals import group_ranks


@dataclass(eq=False)
class Buffer:
    """A storage. It is an input if it existed before the trace."""

    nbytes: int
    is_input: bool = False


class Access(NamedTuple):
    """`nbytes` of a buffer. Accesses with the same `part` touch the same bytes."""

    buffer: Buffer
    part: Any
    nbytes: float


class Kind(enum.Enum):
    POINTWISE = enum.auto()  # or anything else that maps indices, such as a copy or a lookup
    ROW_REDUCTION = enum.auto()  # of rows that fit on the chip, so its kernel can use the result
    REDUCTION = enum.auto()
    OPAQUE = enum.auto()  # a kernel of its own
    COLLECTIVE = enum.auto()
    WAIT = enum.auto()


FUSIBLE = (Kind.POINTWISE, Kind.ROW_REDUCTION, Kind.REDUCTION)


@dataclass(eq=False)
class Operation:
    """A call, or after fusion a kernel. `arithmetic` names the unit that does its `flops`."""

    name: str
    kind: Kind
    reads: list[Access]
    writes: list[Access]
    flops: int = 0
    arithmetic: str = ""
    fp32_flops: int = 0  # between its matmuls, which wait for them
    padding_flops: int = 0  # on zeros, which take as long as others
    sent: float = 0
    ranks: Sequence[int] = ()
    to_all: bool = False  # an all-to-all with bytes for every rank


_LONGEST_ROW = 2**15  # 128 KiB in fp32

_MATMULS = {"mm": 0, "bmm": 0, "_grouped_mm": 0, "addmm": 1, "baddbmm": 1, "mv": 0, "dot": 0}
_REDUCTIONS = {
    *("sum", "mean", "prod", "amax", "amin", "max", "min", "argmax", "argmin", "any", "all"),
    *("var", "var_mean", "std", "linalg_vector_norm", "logsumexp"),
}
_OPAQUE = {"sort", "topk", "cumsum", "histc", "embedding_dense_backward"}


def arithmetic(name: str, args: Any, kwargs: Any, result: Any) -> tuple[int, str]:
    """The FLOPs of a matmul, a convolution or attention, and their unit. Others have none."""
    if name in _MATMULS:
        a, b = args[_MATMULS[name] :][:2]
        return 2 * a.numel() * (b.shape[-1] if b.ndim > 1 else 1), unit_of(a)
    if name.startswith("_scaled_mm"):
        a, b, *rest = args
        scales = [x for x in tensors(rest) if x.dtype in (torch.float32, torch.float8_e8m0fnu)]
        fine = any(scale.numel() > 1 for scale in scales)
        return 2 * a.numel() * b.shape[1], "fine_fp8" if fine else "fp8"
    if name == "_scaled_grouped_mm":
        return 2 * args[0].numel() * args[1].shape[-1], "fine_fp8"
    if name == "convolution":
        x, weight, transposed = args[0], args[1], args[6]
        return 2 * (x if transposed else result).numel() * weight[0].numel(), unit_of(x)
    if name == "convolution_backward":
        (grad, x, weight), transposed, wanted = args[:3], args[7], args[10]
        each = 2 * (x if transposed else grad).numel() * math.prod(weight.shape[1:])
        return each * sum(wanted[:2]), unit_of(x)
    if name.startswith(("_scaled_dot_product", "_flash_attention")):
        return _attention_flops(name, kwargs), "attention"
    return 0, ""


def unit_of(x: Tensor) -> str:
    """That of a matmul of `x`. In FP8 it is taken to have many scales."""
    return {1: "fine_fp8", 2: "bf16"}.get(x.itemsize, "fp32")


def _attention_flops(name: str, named: dict[str, Any]) -> int:
    """Forward has two matmuls. Backward has four, and computes the scores again."""
    q, k, v = named["query"], named["key"], named["value"]
    heads, tokens = (2, 1) if name.startswith("_flash") else (1, 2)
    queries, keys, backward = q.shape[tokens], k.shape[tokens], name.endswith("backward")
    pairs, side = queries * keys, min(queries, keys)
    if named["is_causal"]:
        pairs = side * (side + 1) // 2 + (queries - side) * keys
    for edge in ("left",) if named["is_causal"] else ("left", "right"):
        if (reach := named.get(f"window_size_{edge}")) is not None and 0 <= reach < side:
            pairs -= (side - reach) * (side - reach - 1) // 2
    depth = 3 * q.shape[3] + 2 * v.shape[3] if backward else q.shape[3] + v.shape[3]
    return 2 * q.shape[0] * q.shape[heads] * pairs * depth


def kind_of(name: str, inputs: list[Tensor], outputs: list[Tensor], named: dict[str, Any]) -> Kind:
    """How the compiler treats one of torch's operators that has no FLOPs."""
    if name in _OPAQUE:
        return Kind.OPAQUE
    if name not in _REDUCTIONS or outputs[0].numel() >= inputs[0].numel():
        return Kind.POINTWISE
    x, dims = inputs[0], named.get("dim")
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    length = x.numel() // max(outputs[0].numel(), 1)
    along_rows = any(x.stride(dim) == 1 for dim in dims)
    return Kind.ROW_REDUCTION if along_rows and length <= _LONGEST_ROW else Kind.REDUCTION


def sent_by(name: str, args: Any) -> tuple[float, list[int]]:
    """The bytes that this rank sends in a collective that runs as a ring, and the group's ranks."""
    x, (ranks, me) = args[0], group_ranks(args[-1])
    n = len(ranks)
    if name == "all_gather_into_tensor":
        return x.nbytes * (n - 1), ranks
    if name == "all_to_all_single":
        sizes = args[2] or [1] * n
        return x.nbytes * (1 - sizes[me] / max(sum(sizes), 1)), ranks
    if name in ("all_reduce", "reduce_scatter_tensor"):
        return x.nbytes * (n - 1) / n * (2 if name == "all_reduce" else 1), ranks
    raise NotImplementedError(f"trace: there is no cost for the collective {name}.")


def tensors(values: Any) -> list[Tensor]:
    """The tensors among an operator's arguments or results."""
    return [x for x in optree.tree_leaves(values) if isinstance(x, Tensor)]
