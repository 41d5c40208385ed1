"""Compile the Triton launches of each recipe for GPUs, and print what came out as JSON.

It is a program of its own, because a process that has Triton's interpreter on cannot compile.
"""

import json
import re
import subprocess
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource

from fp8fn.kernels import targets, triton_casts
from tests.support import linear_and_grads

POINTERS = {
    torch.float32: "*fp32",
    torch.bfloat16: "*bf16",
    torch.float16: "*fp16",
    torch.int32: "*i32",
    torch.uint8: "*u8",
}


def launches():
    """The distinct launches in a forward and backward pass, as kernel, signature and constants."""
    found = {}

    def record(kernel, *args):
        signature, constants = {}, {}
        for param, arg in zip(kernel.params, (*args, triton_casts.TILE), strict=True):
            if param.is_constexpr or arg is None:
                signature[param.name], constants[param.name] = "constexpr", arg
            else:
                signature[param.name] = POINTERS[arg.dtype] if torch.is_tensor(arg) else "i32"
        found[repr((kernel.__name__, signature, constants))] = kernel, signature, constants

    triton_casts._launch = record
    dtypes = {"tensorwise": torch.float32, "delayed": torch.bfloat16, "rowwise": torch.bfloat16}
    with targets.assume(targets.nvidia(90)):
        for recipe, dtype in dtypes.items():
            x = torch.empty(256, 256, dtype=dtype, device="meta")
            linear_and_grads(x, x, x, recipe)
    return found.values()


def build(kernel, signature, constants, sm):
    aligned = {
        (i,): [["tt.divisibility", 16]] for i, name in enumerate(signature) if name not in constants
    }
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", sm, 32),
        options={"num_warps": triton_casts.WARPS},
    )
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(compiled.asm["cubin"])
        cubin.flush()
        tool = triton.knobs.nvidia.nvdisasm.path
        sass = subprocess.run([tool, cubin.name], capture_output=True, text=True, check=True).stdout
    return {
        "kernel": kernel.__name__,
        "sm": sm,
        "constants": repr(constants),
        "shared": compiled.metadata.shared,
        "instructions": sorted(set(re.findall(r"\b(?:LDG|STG|LDL|STL)[\w.]*", sass))),
    }


if __name__ == "__main__":
    found = list(launches())
    print(json.dumps([build(*launch, sm) for sm in (89, 90, 100) for launch in found]))
