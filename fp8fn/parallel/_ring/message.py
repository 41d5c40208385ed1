"""Keys and values as one message of FP8 bytes: their data, then one byte for each scale.

Without a state, each head of each token has its own power-of-two scale, so no rank waits for
another and the values do not depend on the number of ranks. A state gives one scale to the whole.
Unlike a `Parcel`, a message always holds its scales, so that one kernel can decode it.
"""

import math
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
    kv: Tensor, bins: Sequence[Tensor], shard: Shard, documents: Tensor | None, axis: Axis
) -> tuple[Tensor, list[Tensor]]:
    """The message for keys stacked on values, and an observation for each of `bins`, if any."""
    triton, amaxes = target_of(kv.device).triton, []
    if bins:  # whatever the padding holds must not decide the scale
        real = (shard.positions(kv.device) < shard.length).unsqueeze(-1)
        kv = kv.where(real if documents is None else real & (documents >= 0)[:, None, :, None], 0)
        amaxes = agree([ops.amax(x, list(blocks.TENSOR), triton) for x in _matrices(kv)], axis)
    message = encode_message(kv, list(bins), amaxes, triton)
    return message, [ops.observe(amax, _DATA) for amax in amaxes]


def _matrices(kv: Tensor) -> Tensor:
    return rearrange(kv, "kv batch heads tokens dim -> kv (batch heads tokens) dim")


def _fake_encode(kv: Tensor, bins: list[Tensor], *_: object) -> Tensor:
    return kv.new_empty(kv.numel() + (2 if bins else math.prod(kv.shape[:-1])), dtype=torch.uint8)


@operator(_fake_encode)
def encode_message(kv: Tensor, bins: list[Tensor], amaxes: list[Tensor], triton: bool) -> Tensor:
    cast = Cast(_DATA, blocks.TENSOR if bins else blocks.ROW, power_of_two=True)
    spec = OperandSpec(cast, stored=True, vendor=False, triton=triton)
    datas, scales = [], []
    for i, x in enumerate(_matrices(kv)):
        state, amax = (bins[i], amaxes[i]) if bins else (None, None)
        operand: Any = prepare(x, spec, None, state, amax).straight
        datas.append(operand.data)
        scales.append(operand.scale.to(_SCALE))
    return torch.cat([x.view(torch.uint8).flatten() for x in datas + scales])


@operator(lambda message, shape, dtype: message.new_empty(shape, dtype=dtype))
def decode_message(message: Tensor, shape: list[int], dtype: torch.dtype) -> Tensor:
    """The keys stacked on the values, which have `shape` together."""
    count = math.prod(shape)
    if count == 0:
        return message.new_empty(shape, dtype=dtype)
    if target_of(message.device).plain_triton:
        from fp8fn.kernels.triton.decode import decode  # only a GPU needs Triton

        return decode(message, shape, dtype)
    scales = message[count:].view(_SCALE).float().unsqueeze(-1)
    data = message[:count].view(_DATA).view(len(scales), -1)
    return ops.decode(data, scales, list(blocks.ROW), dtype).view(shape)
