"""Launches, host syncs and alignment of single layers, through the real CUDA host code."""

import gc
from unittest import mock

import pytest
import torch

import fp8fn
from fp8fn._layers.memo import Memo
from fp8fn._layers.plan import make_plan
from fp8fn._layers.rms_norm import origin, rms_norm
from fp8fn.kernels import targets
from fp8fn.kernels.cast.prepare import prepare_by_triton
from fp8fn.kernels.cast.specs import Join
from tests.dry_gpu.counters import counting
from tests.dry_gpu.workers import on_dry_gpu
from tests.support import linear_and_grads

triton = pytest.importorskip("triton")
launch = pytest.importorskip("fp8fn.kernels.triton.launch")
program = pytest.importorskip("fp8fn.kernels.triton.program")


@on_dry_gpu
def test_the_counters_see_launches_and_syncs():
    x = torch.empty(64, 64, device="cuda", dtype=torch.bfloat16)
    with counting() as counts:
        (x @ x).neg()[0, 0].item()
    assert (counts["gemm"], counts["torch"], counts["sync"]) == (1, 1, 1)


def operands(tokens=256):
    shapes = (tokens, 384), (128, 384), (tokens, 128)
    return [torch.empty(shape, device="cuda", dtype=torch.bfloat16) for shape in shapes]


@pytest.mark.parametrize(
    ("sm", "recipe", "launches"),
    [
        (90, "rowwise", 13),  # X, W and G are zeroed, measured and cast; W is cast again; 3 GEMMs
        (90, "tensorwise", 13),
        (90, "blockwise", 7),
        (90, "mxfp8", 7),
        (90, "rowwise_exact", 13),
        (90, "blockwise_exact", 7),
        (100, "blockwise_exact", 7),
        (100, "rowwise", 13),
        (100, "mxfp8", 7),
    ],
)
@on_dry_gpu
def test_a_later_call_only_allocates_and_launches(sm, recipe, launches):
    x, weight, grad = operands()
    linear_and_grads(x, weight, grad, recipe)
    planners = mock.patch.object(program, "_Program", side_effect=AssertionError("planned again"))
    jit = mock.patch.object(
        triton.JITFunction, "run", side_effect=AssertionError("looked up again")
    )
    with planners, jit, counting() as counts:
        linear_and_grads(x, weight, grad, recipe)
    assert (counts["launches"], counts["sync"], counts["misaligned"]) == (launches, 0, 0)


@on_dry_gpu
def test_a_later_call_passes_the_addresses_that_triton_would():
    spec = make_plan(fp8fn.Recipe.named("rowwise"), targets.nvidia(90)).forward.b
    launcher, seen = triton.runtime.driver.active.launcher_cls, []

    def relative(value, bases):
        """Each address as the index of a tensor and an offset in it."""
        if isinstance(value, tuple):
            return [relative(item, bases) for item in value]
        address = value.data_ptr() if isinstance(value, torch.Tensor) else value
        if not isinstance(address, int) or address < 2**32:
            return address
        return next((i, address - at.start) for i, at in enumerate(bases) if address in at)

    for _ in range(2):
        weights = [torch.empty(n, 2 * 272, device="cuda")[:, 16:288] for n in (48, 16)]
        with mock.patch.object(launcher, "__call__") as start:
            casts = prepare_by_triton(
                weights, spec, None, [None] * 2, later=spec, join=Join(0, True, False)
            )
        storages = [x.untyped_storage() for x in (*weights, *casts[0].straight[:2], casts[0].amax)]
        bases = [range(s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        seen.append(
            [relative((*call.args[:3], *call.args[9:]), bases) for call in start.call_args_list]
        )
    assert len(seen[0]) == 2
    assert seen[0] == seen[1]


@on_dry_gpu
def test_the_first_call_on_a_shape_keeps_no_tensor_alive():
    # Autograd's own thread lets go of the gradients a moment after it has handed them over.
    with torch.autograd.set_multithreading_enabled(False):
        linear_and_grads(*operands(), "blockwise")  # cuBLAS allocates its workspace
        gc.collect()
        before = torch.cuda.memory_allocated()
        gc.disable()
        try:
            linear_and_grads(*operands(tokens=640), "blockwise")
            assert torch.cuda.memory_allocated() == before
        finally:
            gc.enable()


@on_dry_gpu
def test_an_input_that_is_aligned_otherwise_gets_a_kernel_of_its_own():
    x = torch.empty(32 * 64 + 1, device="cuda")
    fp8fn.quantize(x[:-1].view(32, 64), block=(1, 32))
    with mock.patch.object(triton.JITFunction, "run", return_value=None) as run:
        fp8fn.quantize(x[1:].view(32, 64), block=(1, 32))
    assert run.call_count == 1


@pytest.mark.parametrize("block", [None, (1, -1)])
@on_dry_gpu
def test_scales_that_are_views_reach_the_gemm_aligned(block):
    x, weight = torch.empty(3, 17, 32, device="cuda"), torch.empty(16, 32, device="cuda")
    b = fp8fn.quantize(weight, block=block).mT
    with counting() as counts:
        torch.func.vmap(lambda x: fp8fn.scaled_matmul(fp8fn.quantize(x, block=block), b))(x)
    assert (counts["gemm"], counts["misaligned"]) == (3, 0)


@pytest.mark.parametrize(
    ("dtype", "rounds_twice"), [(torch.float32, False), (torch.bfloat16, True)]
)
@on_dry_gpu
def test_an_eager_norm_takes_a_few_launches(dtype, rounds_twice):
    x, weight = (
        torch.empty(s, device="cuda", dtype=dtype).requires_grad_() for s in ((2, 9, 64), 64)
    )
    memo = Memo.new(x.device)
    with counting() as counts:
        y = rms_norm(x, weight, 1e-6, rounds_twice, memo)
        grads = torch.autograd.grad(y, (x, weight), y.detach())
    assert [(t.shape, t.dtype) for t in (y, *grads)] == [(t.shape, dtype) for t in (x, x, weight)]
    assert (origin(y, memo).rstd.shape, origin(y, memo).rstd.dtype) == ((2, 9, 1), torch.float32)
    assert counts["launches"] <= 5


@on_dry_gpu
def test_a_changed_prologue_is_compiled_anew():
    with mock.patch.object(launch, "run", return_value=None) as run:
        fp8fn.quantize(torch.empty(16, 48, device="cuda"), block=(1, 32))
    call = run.call_args.args[0]
    before = call.start(call.candidates[0], compile_only=True).src
    with mock.patch.object(call.args[0], "hash", "that of other code"):
        changed = before.hash()
    assert changed != before.hash()


@pytest.mark.filterwarnings("ignore:fp8fn")
@pytest.mark.parametrize("sm", [80])
@pytest.mark.parametrize("recipe", ["tensorwise", "mxfp8"])
@on_dry_gpu
def test_a_gpu_without_fp8_multiplies_in_bf16(sm, recipe):
    with mock.patch.object(torch, "mm", wraps=torch.mm) as mm, counting() as counts:
        linear_and_grads(*operands(), recipe)
    assert [call.args[0].dtype for call in mm.call_args_list] == [torch.bfloat16] * 3
    assert (counts["gemm"], counts["sync"]) == (3, 0)
