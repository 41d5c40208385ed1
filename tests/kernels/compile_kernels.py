"""Compile the Triton kernels for GPUs, and check what came out. Exits with 1 if anything is wrong.

    python -m tests.kernels.compile_kernels [--all] [--sm 90] [--only TEXT]

By default it takes each kernel in one specialisation, and with --all every specialisation that the
named recipes launch for bf16. Either way it takes every candidate on every architecture. It is a
program of its own, because a process that has Triton's interpreter on cannot compile.
"""

import argparse
import collections
import dataclasses
import functools
import re
import subprocess
import sys
import tempfile
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

import fp8fn
from fp8fn._layers.plan import make_plan
from fp8fn.kernels import ops, targets
from fp8fn.kernels.cast import fused, recast
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.cast.specs import Operand
from fp8fn.kernels.triton import launch

SHARED_KIB = {89: 99, 90: 227, 100: 227, 120: 99}  # the most that one program may have
FP8_MMA = {89: "QMMA", 90: "QGMMA", 100: "UTCQMMA", 120: "QMMA"}

RECIPES = ["tensorwise", "delayed", "rowwise", "rowwise_with_gw_hp", "blockwise", "mxfp8"]
RECIPES += ["blockwise_exact", "rowwise_exact"]

REPRESENTATIVE = {
    "amax": "rowwise grad",
    "cast": "mxfp8 grad",
    "decoded_cast": "rowwise stored weight t",
    "gemm": "own blockwise forward",
    "grouped_cast": "blockwise experts",
    "grouped_gemm": "blockwise experts",
    "observe": "delayed observe",
    "rms_norm_cast": "delayed norm",
    "swiglu_cast": "blockwise swiglu",
    "swiglu_grads_cast": "delayed swiglu grads",
    "swiglu_values": "rowwise swiglu values",
}


class Driver:
    """Names a target, so that Triton specialises meta tensors as it would at a launch there."""

    def __init__(self, sm):
        self.get_current_device = lambda: sm
        self.get_current_stream = lambda device: 0
        self.get_current_target = lambda: GPUTarget("cuda", sm, 32)


def uses(recipe, target):
    """What a training step asks of the kernels, by name."""
    plan = make_plan(recipe, target)
    forward, to_input, to_weight = plan.forward, plan.grad_input, plan.grad_weight
    x = torch.empty(4096, 4096, dtype=torch.bfloat16, device="meta")
    bins = x.new_empty(256, dtype=torch.float32) if recipe.delayed else None
    normed = fused.Normed(x, x[0], x.new_empty((4096, 1), dtype=torch.float32), True)
    keep = fused.residual_spec(target)
    gated = fused.Gated(*[prepare(x, keep, None)[0]] * 2, keep)

    def multiply(product):
        a, b = (prepare(x, need, None)[0] for need in (product.a, product.b))
        return lambda: product(a, b, x.dtype)

    def experts():
        count, ids = 8, x.new_empty((4096, 2), dtype=torch.int64)
        state = fp8fn.init_linear_state(experts=count, device="meta") if recipe.delayed else {}
        stacks = [x.new_empty(count, n, 4096) for n in (8192, 4096)]
        mlp = functools.partial(fp8fn.expert_mlp, experts=ids, recipe=recipe, state=[state] * 2)
        y, pullback = torch.func.vjp(lambda *args: mlp(*args, weights=x[:, :2]), x, *stacks)
        pullback(y)

    yield "experts", experts
    yield "forward", multiply(forward)
    yield "input", lambda: prepare(x, forward.a, to_weight.b, bins)
    yield "grad", lambda: prepare(x, to_input.a, to_weight.a, bins)
    yield "weight", lambda: prepare(x, forward.b, None, bins)
    yield "fp32 weight", lambda: prepare(x.float(), forward.b, None, bins)
    yield "weight t", lambda: prepare(x, None, to_input.b, bins)
    if forward.b.cast.block != forward.b.cast.block[::-1]:
        stored = fp8fn.quantize(x, block=forward.b.cast.block)
        frozen = Operand(stored.data, stored.scale)
        yield "stored weight t", lambda: recast.transpose(frozen, forward.b, to_input.b)
    yield "norm", lambda: fused.prepare_rms_norm(normed, forward.a, None, bins)
    yield "swiglu", lambda: fused.prepare_swiglu(x, x, forward.a, bins, keep)
    if bins is not None:
        yield "observe", lambda: ops.observe(bins[0], recipe.grad_dtype)
    if to_weight.a:
        yield "grad weight", multiply(to_weight)
        yield "norm t", lambda: fused.prepare_rms_norm(normed, None, to_weight.b, bins)
        yield "swiglu t", lambda: fused.prepare_swiglu_t(gated, to_weight.b, bins, x)
        needs = (to_input.a, to_weight.a, (bins, bins))
        yield "swiglu grads", lambda: fused.prepare_swiglu_grads(x, gated, *needs)
        yield "swiglu values", lambda: fused.swiglu_values(gated, x, True, x.dtype, x, forward.a)


def launches(sm, everything):
    """The distinct launches on an architecture, each with a use that makes it."""
    found, target = {}, targets.nvidia(sm)
    routes = {name: (name, target) for name in RECIPES}
    # As under an older CUDA, or for blocks of one's own.
    routes |= {
        f"own {name}": (name, dataclasses.replace(target, gemms=())) for name in RECIPES[4:7]
    }
    for name, (recipe, target) in routes.items():
        for use, call in uses(fp8fn.Recipe.named(recipe), target):
            with targets.assume(target), mock.patch.object(launch, "run", return_value=None) as run:
                call()
            for (one, *_), _ in run.call_args_list:
                if everything or REPRESENTATIVE.get(one.name) == f"{name} {use}":
                    found.setdefault(one.key if everything else one.name, (f"{name} {use}", one))
    assert everything or len(found) == len(REPRESENTATIVE)
    return found.values()


def instructions(compiled):
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.nvdisasm.path, "--print-code", "--no-dataflow", cubin.name]
        sass = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    return collections.Counter(re.findall(r"\*/\s+(?:@!?\w+ )?([A-Z][\w.]*)", sass))


def faults(one, tile, sm):
    """What is wrong with this build, and how many instructions it has for each element."""
    compiled = one.start(tile, compile_only=True)
    used = instructions(compiled)

    def count(pattern):
        return sum(n for name, n in used.items() if re.match(pattern, name))

    per_thread = tile.rows * tile.cols // (32 * tile.warps)
    is_gemm, is_cast = one.name.endswith("gemm"), one.name.endswith("cast")
    outputs = 2 * is_gemm
    if one.name == "grouped_cast":
        outputs = len(one.args[1])
    elif is_cast:
        outputs = sum(len(sink.sides) for sink in one.args[1][0].matrices)
    in_fp8 = is_gemm and (one.name == "gemm" or one.args[0].scale is not None)
    wrong = {
        "spills": count("STL|LDL") > 0,
        "too much shared memory": compiled.metadata.shared > 1024 * SHARED_KIB[sm],
        "narrow loads": count(r"LDG(STS)?\..*128") < (1 if is_gemm else per_thread // 16),
        "narrow stores": count(r"STG\..*128") < outputs * per_thread // 16,
        "no FP8 tensor cores": in_fp8 and (count(FP8_MMA[sm]) == 0 or count("H.?MMA|UTCH") > 0),
        "no native conversion": is_cast and sm >= 90 and not count(r"F2FP\.SATFINITE\.E.M.\.F32"),
    }
    return [name for name, found in wrong.items() if found], used.total() / per_thread


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--all", action="store_true")
    parser.add_argument("--sm", type=int, nargs="+", default=list(SHARED_KIB))
    parser.add_argument("--only", default="", help="a pattern that a build's line must contain")
    options, failed = parser.parse_args(), False
    for sm in options.sm:
        triton.runtime.driver.set_active(Driver(sm))
        for use, one in launches(sm, options.all):
            for tile in one.candidates:
                line = f"sm{sm} {one.name} ({use}) {tile.rows}x{tile.cols} in {tile.warps} warps"
                if re.search(options.only, line):
                    wrong, length = faults(one, tile, sm)
                    failed |= bool(wrong)
                    print(
                        f"{line}, {length:.0f} per element: {', '.join(wrong) or 'ok'}", flush=True
                    )
    return failed


if __name__ == "__main__":
    sys.exit(main())
