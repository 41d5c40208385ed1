"""Keys and values as one message of FP8 bytes: their data, then one byte for each scale.

Without a state, each head of each token has its own power-of-two scale, so no rank waits for
another and the values do not depend on the number of ranks. A state gives one scale to the whole.
Unlike a `Parcel`, a message always holds its scales, so that one kernel can decode it.
"""

from collections.abc import Sequence
from typing import Any

import torch
from einops import rearrange
from torch import Tensor

from fp8fn.kernels import blocks, ops
from fp8fn.kernels.attention.zigzag import Shard
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.specs import OperandSpec
from fp8fn.kernels.formats import Cast
from fp8fn.kernels.ops import operator
from fp8fn.kernels.targets import target_of
from fp8fn.parallel._comm.mesh import Axis
from fp8fn.parallel._comm.parcels import agree

_DATA, _SCALE = torch.float8_e4m3fn, torch.float8_e8m0fnu


def pack(
    k: Tensor, v: Tensor, bins: Sequence[Tensor], shard: Shard, ids: Tensor | None, axis: Axis
) -> tuple[Tensor, list[Tensor]]:
    """The message for keys and values, and an observation for each of `bins`, if any."""
    triton, amaxes = target_of(k.device).triton, []
    if bins:  # whatever the padding holds must not decide the scale
        real = (shard.positions(k.device) < shard.length).unsqueeze(-1)
        real = real if ids is None else real & (ids >= 0)[:, None, :, None]
        k, v = k.where(real, 0), v.where(real, 0)
    k, v = (rearrange(x, "batch heads tokens dim -> (batch heads tokens) dim") for x in (k, v))
    if bins:
        amaxes = agree([ops.amax(x, list(blocks.TENSOR), triton) for x in (k, v)], axis)
    message = encode_message(k, v, list(bins), amaxes, triton)
    return message, [ops.observe(amax, _DATA) for amax in amaxes]


def _fake_encode(k: Tensor, v: Tensor, bins: list[Tensor], *_: object) -> Tensor:
    return k.new_empty(k.numel() + v.numel() + 2 * (1 if bins else k.shape[0]), dtype=torch.uint8)


@operator(_fake_encode)
def encode_message(
    k: Tensor, v: Tensor, bins: list[Tensor], amaxes: list[Tensor], triton: bool
) -> Tensor:
    cast = Cast(_DATA, blocks.TENSOR if bins else blocks.ROW, power_of_two=True)
    spec = OperandSpec(cast, stored=True, vendor=False, triton=triton)
    datas, scales = [], []
    for i, x in enumerate((k, v)):
        state, amax = (bins[i], amaxes[i]) if bins else (None, None)
        operand: Any = prepare(x, spec, None, state, amax).straight
        datas.append(operand.data)
        scales.append(operand.scale.to(_SCALE))
    return torch.cat([x.view(torch.uint8).flatten() for x in datas + scales])


def _fake_decode(message: Tensor, rows: int, k_dim: int, v_dim: int, dtype: torch.dtype) -> Tensor:
    return message.new_empty(rows * (k_dim + v_dim), dtype=dtype)


@operator(_fake_decode)
def decode_message(
    message: Tensor, rows: int, k_dim: int, v_dim: int, dtype: torch.dtype
) -> Tensor:
    """The keys and values, joined as one vector. Each has `rows`: batch x heads x tokens."""
    count = rows * (k_dim + v_dim)
    if count == 0:
        return message.new_empty(0, dtype=dtype)
    dims, sizes = (
        ([k_dim], [count]) if k_dim == v_dim else ([k_dim, v_dim], [rows * k_dim, rows * v_dim])
    )
    parts = zip(message[:count].split(sizes), message[count:].chunk(len(dims)), dims, strict=True)
    if target_of(message.device).plain_triton:
        from fp8fn.kernels.triton.decode import decode_  # only a GPU needs Triton

        out = message.new_empty(count, dtype=dtype)
        for part, (data, scales, dim) in zip(out.split(sizes), parts, strict=True):
            decode_(part.view(-1, dim), data, scales)
        return out
    decoded = [_decode(data, scales, dtype) for data, scales, _ in parts]
    return decoded[0] if len(decoded) == 1 else torch.cat(decoded)


def _decode(data: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    matrix, factors = data.view(_DATA).view(len(scales), -1), scales.view(_SCALE).float()
    return ops.decode(matrix, factors.unsqueeze(-1), list(blocks.ROW), dtype).flatten()
