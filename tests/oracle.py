"""FP8 arithmetic from its definition, in NumPy and ml_dtypes. It shares no code with fp8fn."""

import itertools
import math

import ml_dtypes
import numpy as np
import torch

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NUMPY_DTYPES = {
    E4M3: ml_dtypes.float8_e4m3fn,
    E5M2: ml_dtypes.float8_e5m2,
    torch.float8_e4m3fnuz: ml_dtypes.float8_e4m3fnuz,
    torch.float8_e5m2fnuz: ml_dtypes.float8_e5m2fnuz,
}

ONE, ROW, RUN, TILE, MX = (-1, -1), (1, -1), (1, 128), (128, 128), (1, 32)
# The gradient's format, whether scales are powers of two, and the blocks of the three matmuls.
RECIPES = {
    "tensorwise": (E5M2, False, (ONE, ONE), (ONE, ONE), (ONE, ONE)),
    "delayed": (E5M2, True, (ONE, ONE), (ONE, ONE), (ONE, ONE)),  # while its state is empty
    "rowwise": (E4M3, True, (ROW, ROW), (ROW, ROW), (ROW, ROW)),
    "rowwise_with_gw_hp": (E4M3, True, (ROW, ROW), (ROW, ONE), None),
    "blockwise": (E4M3, True, (RUN, TILE), (RUN, TILE), (RUN, RUN)),
    "mxfp8": (E4M3, True, (MX, MX), (MX, MX), (MX, MX)),
    "none": (None, False, None, None, None),
}
# Those that differ from one above only in their scales, so only tests of the arithmetic take them.
EXACT = {f"{name}_exact": (E4M3, False, *RECIPES[name][2:]) for name in ("rowwise", "blockwise")}


def largest(dtype):
    return float(ml_dtypes.finfo(NUMPY_DTYPES[dtype]).max)


def to_grid(values, dtype):
    """fp32 `values`, saturated and rounded, as an ml_dtypes array."""
    return np.clip(values, -largest(dtype), largest(dtype)).astype(NUMPY_DTYPES[dtype])


def round_trip(x, dtype, block, power_of_two):
    """What `x` stands for after quantization, in fp64, one block at a time."""
    x = x.detach().float().cpu().numpy()
    out = np.zeros(x.shape)
    extents = [max(n, 1) if b == -1 else b for n, b in zip(x.shape, block, strict=True)]
    spans = [
        [slice(i, i + b) for i in range(0, n, b)] for n, b in zip(x.shape, extents, strict=True)
    ]
    for where in itertools.product(*spans):
        if amax := float(np.abs(x[where]).max()):
            scale = amax / largest(dtype)
            if power_of_two:
                fraction, exponent = math.frexp(scale)
                scale = scale if fraction == 0.5 else 2.0**exponent
            out[where] = to_grid(x[where] * np.float32(1 / scale), dtype).astype(float) * scale
    return torch.from_numpy(out)


def linear(x, weight, grad, recipe):
    """The output and the gradients of input and weight, in fp64."""
    grad_dtype, power_of_two, *matmuls = (
        (RECIPES | EXACT)[recipe] if isinstance(recipe, str) else recipe
    )

    def product(a, a_dtype, b, blocks):
        if blocks is None:
            return a.double().cpu() @ b.double().cpu().T
        a = round_trip(a, a_dtype, blocks[0], power_of_two)
        return a @ round_trip(b, E4M3, blocks[1], power_of_two).T

    rows, grads = (t.reshape(math.prod(t.shape[:-1]), t.shape[-1]) for t in (x, grad))
    return (
        product(rows, E4M3, weight, matmuls[0]).reshape(grad.shape),
        product(grads, grad_dtype, weight.T, matmuls[1]).reshape(x.shape),
        product(grads.T, grad_dtype, rows.T, matmuls[2]),
    )
