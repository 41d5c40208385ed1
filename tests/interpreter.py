"""Repairs to Triton's interpreter, whose conversions between floats are not those of a GPU."""

import ml_dtypes
import numpy as np
import pytest

FLOATS = {
    "fp32": np.float32,
    "fp16": np.float16,
    "bf16": ml_dtypes.bfloat16,
    "fp8e4nv": ml_dtypes.float8_e4m3fn,
    "fp8e5": ml_dtypes.float8_e5m2,
}


def convert_float(data, source, target, rounding):
    """Rounds to nearest even. FP8 saturates and has one NaN, as after `cvt.rn.satfinite`."""
    source, target = (np.dtype(FLOATS[dtype.scalar.name]) for dtype in (source, target))
    values = np.ascontiguousarray(data).view(source).astype(np.float32)
    if target.itemsize > 1:
        return values.astype(target).view(f"u{target.itemsize}")
    top = float(ml_dtypes.finfo(target).max)
    return np.where(np.isnan(values), 0x7F, values.clip(-top, top).astype(target).view(np.uint8))


@pytest.fixture
def interpreter(monkeypatch):
    repair(monkeypatch)


def repair(monkeypatch):
    module = pytest.importorskip("triton.runtime.interpreter")
    monkeypatch.setattr(module, "_convert_float", convert_float)
    program = pytest.importorskip("fp8fn.kernels.triton.program")
    program._plan.cache_clear()  # plans hold whatever an earlier test had patched
    patch_tensor = module._patch_lang_tensor

    def with_loop_bounds(tensor, scope):  # Triton 3.6 needs a conversion that NumPy 2.4 dropped
        patch_tensor(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: int(self.handle.data.item()))

    monkeypatch.setattr(module, "_patch_lang_tensor", with_loop_bounds)

    splat = module.InterpreterBuilder.create_splat

    def keeping_booleans(builder, kind, value):  # Triton 3.9 spreads a comparison as integers
        if value.data.dtype == np.bool_:
            value = module.TensorHandle(value.data, module.tl.int1)
        return splat(builder, kind, value)

    monkeypatch.setattr(module.InterpreterBuilder, "create_splat", keeping_booleans)

    # Each call within a kernel patches the language again, which takes most of the time.
    patch, run, patched = module._patch_lang, module.GridExecutor.__call__, {}

    def once_a_launch(function):
        if function.__module__ not in patched:
            patched[function.__module__] = patch(function)
        return patched[function.__module__]

    monkeypatch.setattr(module, "_patch_lang", once_a_launch)
    monkeypatch.setattr(
        module.GridExecutor, "__call__", lambda *a, **k: patched.clear() or run(*a, **k)
    )


@pytest.fixture(params=[0, 1], ids=["first candidate", "second candidate"])
def candidate(request):
    with pytest.importorskip("fp8fn.kernels.triton.launch").using_candidate(request.param):
        yield
