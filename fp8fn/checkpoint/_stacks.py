"""Reading a stack of experts one expert at a time."""

import functools
from collections.abc import Callable, Iterable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8fn._quantized import Quantized, dequantize, extents, refined
from fp8fn.checkpoint._stored import DTYPES, WHERE, Entry

Values = Tensor | Quantized


def each_expert(stack: Entry) -> list[Entry]:
    """The matrices of a stored tensor [E, rows, columns], each with its own scales."""
    count, scale = stack.shape[0], stack.scale
    if scale is not None and scale.shape[:1] not in ([], [1], [count]):
        raise ValueError(
            f"{WHERE}: {stack.key!r} has {count} experts, but its scales are {scale.shape}."
        )

    def one(entry: Entry, index: int) -> Entry:
        key = f"{entry.key}[{index}]"
        return entry._replace(key=key, shape=entry.shape[1:], read=lambda: entry.read()[index])

    is_shared = scale is None or scale.shape[:1] != [count]
    scales = [scale if scale is None or is_shared else one(scale, e) for e in range(count)]
    return [one(stack, e)._replace(scale=own) for e, own in enumerate(scales)]


def expert_reader(stack: Entry, read: Callable[[Entry], Values]) -> Callable[[int | None], Values]:
    """A function from an expert's index to its values [1, rows, columns], made with `read`.

    They stay in FP8 if all experts are stored alike. For None it gives zeros of the same form, and
    reads nothing.
    """
    experts = stack.experts or [(entry,) for entry in each_expert(stack)]
    forms = {(x.dtype, x.scale and tuple(x.scale.shape)) for parts in experts for x in parts}

    def read_expert(index: int | None) -> Values:
        entries = map(_zeros, experts[0]) if index is None else experts[index]
        parts: list[Any] = list(map(read, entries))
        values: Values
        if len(forms) == 1 and isinstance(parts[0], Quantized):
            values = _joined(parts)
        else:
            parts = [dequantize(x) if isinstance(x, Quantized) else x for x in parts]
            values = (torch.cat(parts) if parts[1:] else parts[0]).unsqueeze(0)
            values = values.float() if len(forms) > 1 else values
        return _contiguous(values.mT) if stack.transposed else values

    return read_expert


def stacked(experts: Iterable[Values], count: int) -> Any:
    """`count` of [1, rows, columns] as one, never held twice. An empty stack needs one too."""
    stacks: list[Tensor] = []
    for index, x in enumerate(experts):
        tensors = [x.data, x.scale] if isinstance(x, Quantized) else [x]
        stacks = stacks or [t.new_empty(count, *t.shape[1:]) for t in tensors]
        for stack, t in zip(stacks, tensors, strict=True):
            stack[index : index + 1] = t
    if isinstance(x, Tensor):
        return stacks[0]
    data, scale = stacks
    return replace(x, data=data, scale=scale, carrier=x.carrier.new_zeros(()).expand(data.shape))


def _joined(parts: list[Quantized]) -> Quantized:
    """The rows of all parts as a stack of one, in blocks of which none spans two parts."""
    rows, block = parts[0].shape[0], extents(parts[0])
    block = (rows if block[0] == -1 and parts[1:] else block[0], block[1])
    parts = [replace(q, scale=torch.atleast_2d(q.scale), block=block) for q in parts]
    parts = [refined(q, [rows, 0]) for q in parts] if parts[1:] else parts
    data, scale = (torch.cat([getattr(q, n) for q in parts])[None] for n in ("data", "scale"))
    return Quantized(data, scale, scale.new_zeros(()).expand(data.shape), (1, *extents(parts[0])))


def _contiguous(x: Values) -> Values:
    if isinstance(x, Tensor):
        return x.contiguous()
    return replace(x, data=x.data.contiguous(), scale=x.scale.contiguous())


def _zeros(entry: Entry) -> Entry:
    read = functools.partial(torch.zeros, entry.shape, dtype=DTYPES[entry.dtype], device="cpu")
    return entry._replace(read=read, scale=entry.scale and _zeros(entry.scale))
