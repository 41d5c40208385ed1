"""The peak memory and time of loading data, by its size, and the padding share of packed records.

    python benchmarks/data.py [--model HuggingFaceTB/SmolLM2-135M-Instruct] [--megabytes 3 300]
        [--containers txt jsonl csv parquet]

Each start is a new process that loads the data and takes 1,000 batches of 8 x 512 tokens. The first
finds an empty cache. Times leave out the imports. The text is Python's help topics, shuffled.
"""

import argparse
import csv
import json
import multiprocessing
import os
import random
import re
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from fp8fn.cli import models
from fp8fn.cli.data import load_batches
from fp8fn.cli.data.corpus import builtin_text
from fp8fn.cli.data.packing import pack


def documents(megabytes: int) -> Iterator[str]:
    lines, draw, left = builtin_text().splitlines(), random.Random(0), megabytes * 10**6
    while left > 0:
        yield (text := "\n".join(draw.choices(lines, k=draw.randint(1, 40))))
        left -= len(text)


def write(path: Path, megabytes: int) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        if path.suffix == ".txt":
            file.writelines(f"{text}\n\n" for text in documents(megabytes))
        elif path.suffix == ".csv":
            (writer := csv.writer(file)).writerow(["id", "text"])
            writer.writerows(enumerate(documents(megabytes)))
        else:
            file.writelines(json.dumps({"text": text}) + "\n" for text in documents(megabytes))
    if path.suffix == ".parquet":
        import pyarrow.json
        import pyarrow.parquet

        pyarrow.parquet.write_table(pyarrow.json.read_json(path), path)


def start(model: str, path: Path) -> tuple[float, float]:
    """The seconds until the data is loaded, and the process's peak resident MiB."""
    source, began = models.load(model), time.perf_counter()
    batches = load_batches(source, [str(path)], batch_size=8, seq_len=512, seed=0)
    seconds = time.perf_counter() - began
    for step in range(1000):
        batches[step]
    # Unlike getrusage, this does not count the parent's memory before the exec.
    peak = re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())
    return seconds, int(peak[0]) / 1024


def padding(lengths: np.ndarray, seq_len: int) -> float:
    fitting = [n for n in lengths.astype(int).tolist() if 2 <= n <= seq_len]
    return 1 - sum(fitting) / (len(pack(fitting, seq_len)) * seq_len)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--megabytes", type=int, nargs="+", default=[3, 300])
    parser.add_argument("--containers", nargs="*", default=["txt"])
    options = parser.parse_args()
    for count in (200, 10_000):
        draw = np.random.default_rng(0)
        shares = {
            "log-normal, median 200": padding(draw.lognormal(np.log(200), 0.8, count), 1024),
            "uniform, 20 to 500": padding(draw.uniform(20, 500, count), 1024),
            "uniform, 20 to 1,024": padding(draw.uniform(20, 1024, count), 1024),
        }
        for name, share in shares.items():
            print(f"{count:6} records, {name:23} {share:.2%} padding in sequences of 1,024")
    spawn = multiprocessing.get_context("spawn")
    for container in options.containers:
        for megabytes in options.megabytes:
            with tempfile.TemporaryDirectory() as folder:
                os.environ["FP8FN_CACHE"] = folder
                write(path := Path(folder, f"data.{container}"), megabytes)
                for which in ("first", "second"):
                    with ProcessPoolExecutor(1, spawn) as process:
                        seconds, peak = process.submit(start, options.model, path).result()
                    what = f"{container:8}{megabytes:4} MB, {which:6} start"
                    print(f"{what} {seconds:6.1f} s {peak:6.0f} MiB", flush=True)


if __name__ == "__main__":
    main()
