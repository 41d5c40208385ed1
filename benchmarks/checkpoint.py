"""Time save and load against plain safetensors on the same tensors, in turn in one run.

`save` always waits for the disk, so safetensors is timed with an fsync of its file and without.
Both sides load from the page cache into memory of their own: `load_file` only maps the file, so
its tensors are cloned. That memory is new to the process, as it is when a run resumes. Only fp8fn
computes checksums.

    python benchmarks/checkpoint.py --folder /a/real/disk
"""

import argparse
import ctypes
import os
import platform
import random
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from fp8fn import checkpoint


def blocks(count: int, width: int) -> dict[str, Tensor]:
    """fp32 tensors in the shapes of a Llama's blocks."""
    shapes = [(width, width)] * 2 + [(width // 3, width)] * 2 + [(width * 8 // 3, width)] * 3
    return {
        f"layers.{block}.{index}": torch.randn(shape)
        for block in range(count)
        for index, shape in enumerate([*shapes, (width,), (width,)])
    }


def release_free_memory() -> None:
    """Otherwise a load is several times faster whenever glibc has kept the pages of the last."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def one_round(tree: dict[str, Tensor], folder: Path) -> dict[str, float]:
    """The seconds of each contender, in an empty folder."""
    seconds, file = {}, folder / "plain.safetensors"

    def timed(name: str, f: Callable[[], object]) -> None:
        release_free_memory()
        start = time.perf_counter()
        result = f()
        seconds[name] = time.perf_counter() - start
        del result

    def ours() -> None:
        timed("save", lambda: checkpoint.save(folder / "ours", tree))
        timed("load", lambda: checkpoint.load(folder / "ours", tree))

    def plain() -> None:
        timed("save_file", lambda: save_file(tree, file))
        with file.open("rb") as stream:
            timed("fsync", lambda: os.fsync(stream.fileno()))
        seconds["save_file + fsync"] = seconds["save_file"] + seconds["fsync"]
        timed("load_file + clone", lambda: [x.clone() for x in load_file(file).values()])

    for run in random.sample([ours, plain], 2):
        run()
    return seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path.cwd(), help="where to write")
    parser.add_argument("--blocks", type=int, default=30)
    parser.add_argument("--width", type=int, default=576)
    parser.add_argument("--rounds", type=int, default=7)
    options = parser.parse_args()

    tree, times = blocks(options.blocks, options.width), defaultdict(list)
    for _ in range(options.rounds):
        with tempfile.TemporaryDirectory(dir=options.folder) as folder:
            for name, seconds in one_round(tree, Path(folder)).items():
                times[name].append(seconds)

    size = sum(x.nbytes for x in tree.values()) / 2**20
    print(f"{platform.machine()}, {os.cpu_count()} cores, torch {torch.__version__}")
    print(f"{len(tree)} tensors, {size:.0f} MiB, medians of {options.rounds} rounds\n")
    print("| fp8fn | seconds | safetensors | seconds | ratio |\n|---|---|---|---|---|")
    pairs = [("save", "save_file + fsync"), ("save", "save_file"), ("load", "load_file + clone")]
    for ours, theirs in pairs:
        a, b = statistics.median(times[ours]), statistics.median(times[theirs])
        print(f"| {ours} | {a:.2f} | {theirs} | {b:.2f} | {a / b:.2f} |")


if __name__ == "__main__":
    main()
