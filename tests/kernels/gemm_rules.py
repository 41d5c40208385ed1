"""A stand-in for `F.scaled_mm` that enforces what CUDA's does, and reads scales where it does.

Torch's own checks on meta tensors accept wrong layouts on some versions. The rules here follow
aten/src/ATen/native/cuda/ScaledBlas.cpp.
"""

import torch
import torch.nn.functional as F

Scaling = F.ScalingType
REAL = F.scaled_mm


class Gemm:
    def __init__(self, sm):
        self.sm, self.calls = sm, []

    def __call__(self, a, b, scale_a, kind_a, scale_b, kind_b, **options):
        (m, k), n = a.shape, b.shape[1]
        dtype, fast = options["output_dtype"], options["use_fast_accum"]
        assert self.sm >= 89
        assert (a.stride(), b.stride()) == ((k, 1), (1, k))
        assert min(m, k, n) > 0
        assert k % 16 == n % 16 == a.storage_offset() % 16 == b.storage_offset() % 16 == 0
        assert all(x.storage_offset() * x.itemsize % 16 == 0 for x in (scale_a, scale_b))
        assert torch.float8_e4m3fn in (a.dtype, b.dtype)
        assert dtype in (torch.float32, torch.bfloat16, torch.float16)
        assert kind_a == kind_b or (kind_a, kind_b) == (
            Scaling.BlockWise1x128,
            Scaling.BlockWise128x128,
        )
        assert not fast or kind_a in (Scaling.TensorWise, Scaling.RowWise)
        swizzle = F.SwizzleType.SWIZZLE_32_4_4 if kind_a == Scaling.BlockWise1x32 else None
        assert options["swizzle_a"] == options["swizzle_b"] == swizzle
        if kind_a == Scaling.RowWise:
            assert b.dtype == torch.float8_e4m3fn
            assert dtype == torch.bfloat16 or self.sm == 90
            assert (scale_a.shape, scale_b.shape) == ((m, 1), (1, n))
        self.calls.append((kind_a.name, kind_b.name, fast))

        full_a, full_b = self.expand(scale_a, kind_a, m, k), self.expand(scale_b, kind_b, n, k)
        if a.is_meta:
            return REAL(a, b, scale_a, kind_a, scale_b, kind_b, **options)
        return ((a.double() * full_a) @ (b.double() * full_b.T)).to(dtype)

    def expand(self, scale, kind, rows, k):
        """The scale of each element of a [rows, k] operand."""
        r = torch.arange(rows, device=scale.device)[:, None]
        c = torch.arange(k, device=scale.device)[None, :]
        if kind == Scaling.BlockWise1x32:
            assert self.sm >= 100
            assert scale.dtype == torch.float8_e8m0fnu
            assert scale.is_contiguous()
            c, tiles = c // 32, -(-k // 128)
            assert scale.numel() == -(-rows // 128) * tiles * 512
            at = 512 * (r // 128 * tiles + c // 4) + 16 * (r % 32) + 4 * (r % 128 // 32) + c % 4
            byte = scale.view(torch.uint8).flatten()[at].double()
            return torch.where(byte == 255, torch.nan, 2 ** (byte - 127))
        assert scale.dtype == torch.float32
        if kind == Scaling.TensorWise:
            return scale.reshape(1, 1)
        if kind == Scaling.RowWise:
            assert scale.is_contiguous()
            assert scale.stride(1) == 1
            return scale.reshape(rows, 1)
        assert self.sm == 90
        assert k % 128 == rows % 4 == 0
        if kind == Scaling.BlockWise1x128:
            assert (scale.shape, scale.stride()) == ((rows, k // 128), (1, rows))
            return scale[r, c // 128]
        depth = -(-k // 512) * 4
        assert (scale.shape, scale.stride()) == ((depth, rows // 128), (1, depth))
        return scale[c // 128, r // 128]
