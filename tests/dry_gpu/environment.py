"""Building the stand-in library, and the variables under which a new process loads it."""

import functools
import hashlib
import importlib.util
import re
import subprocess
import tempfile
from pathlib import Path

SOURCE = Path(__file__).with_name("stand_in.c")
PACKAGES = Path(importlib.util.find_spec("torch").origin).parents[1]
HEADERS = [PACKAGES / "nvidia/cu13/include", PACKAGES / "triton/backends/nvidia/include"]

# Looked up at run time, so no import table lists them.
LOOKED_UP = {
    *("cuInit", "cuCtxGetLimit", "cuCtxSetLimit", "cuCtxSetCurrent", "cuModuleUnload"),
    *("cuOccupancyMaxActiveClusters", "cuTensorMapEncodeIm2col", "cuTensorMapEncodeTiled"),
    *("cuFuncSetAttribute", "cuFuncSetCacheConfig", "nvmlInit", "nvmlInit_v2", "nvmlShutdown"),
}


def is_available():
    """It needs Triton and a build of torch for CUDA 13."""
    return all(folder.is_dir() for folder in HEADERS)


def variables(sm):
    """For a card of compute capability `sm`: 80, 89, 90, 100 or 120."""
    folder = _built()
    return {
        "DRY_SM": str(sm),
        "LD_PRELOAD": str(folder / "libcuda.so.1"),
        "LD_LIBRARY_PATH": str(folder),
        "TRITON_LIBCUDA_PATH": str(folder),
        "TRITON_INTERPRET": "0",
        "TORCHINDUCTOR_COMPILE_THREADS": "1",
        # Tuning results from here mean nothing, so they must not reach a real GPU's caches.
        "TORCHINDUCTOR_CACHE_DIR": str(folder / f"inductor-sm{sm}"),
        "TRITON_CACHE_DIR": str(folder / "triton"),
        "TORCH_CUDNN_SDPA_DEPRIORITIZED": "1",
        "NCCL_SOCKET_IFNAME": "lo",
    }


@functools.cache
def _built():
    key = hashlib.sha256(bytes(PACKAGES) + SOURCE.read_bytes() + Path(__file__).read_bytes())
    folder = Path(tempfile.gettempdir(), f"fp8fn-dry-gpu-{key.hexdigest()[:12]}")
    if not (folder / "libcuda.so").exists():
        folder.mkdir(exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder) as scratch:  # test workers build at once
            _build(Path(scratch))
            for name in ("libcuda.so.1", "libnvidia-ml.so.1", "libcuda.so"):
                Path(scratch, name).replace(folder / name)
    return folder


def _build(folder):
    """Every symbol that torch imports and the source lacks becomes a stub that succeeds."""
    source, libraries = SOURCE.read_text(), PACKAGES.glob("torch/lib/lib*.so")
    imported = subprocess.check_output(["nm", "-D", "--undefined-only", *libraries], text=True)
    wanted = re.findall(r" ((?:__cuda|cuda|cublas|nccl|cu(?!File))[A-Z]\w*)", imported)
    stubs = sorted({*wanted, *LOOKED_UP} - set(re.findall(r"\w+", source)))
    (folder / "all.c").write_text(source + "".join(f"int {n}() {{ return 0; }}\n" for n in stubs))
    flags = ["-shared", "-fPIC", "-O1", "-w", "-Wl,-soname,libcuda.so.1"]
    flags += [f"-I{headers}" for headers in HEADERS]
    subprocess.run(["gcc", *flags, "all.c", "-o", "libcuda.so.1", "-ldl"], cwd=folder, check=True)
    for alias in ("libnvidia-ml.so.1", "libcuda.so"):
        (folder / alias).symlink_to("libcuda.so.1")
