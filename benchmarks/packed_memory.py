"""The peak resident memory of `fp8fn train` on packed documents, beside that on plain text.

    python benchmarks/packed_memory.py [--seq-len 12288] [--compile]

Both runs get the same words. Each is a process of its own, on a CPU.
"""

import argparse
import json
import os
import random
import sys
import tempfile
from pathlib import Path


def peak_bytes(data: Path, flags: list[str]) -> int:
    command = [sys.executable, "-m", "fp8fn", "train", "--data", str(data), *flags]
    command += ["--out", str(data.with_suffix(""))]
    quiet = [(os.POSIX_SPAWN_OPEN, 1, os.devnull, os.O_WRONLY, 0)]
    on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}
    _, status, usage = os.wait4(os.posix_spawn(command[0], command, on_cpu, file_actions=quiet), 0)
    if status:
        sys.exit(f"{' '.join(command)} failed.")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seq-len", type=int, default=12288)
    parser.add_argument("--compile", action="store_true")
    args, rng, documents = parser.parse_args(), random.Random(0), []
    while sum(map(len, documents)) < 3 * args.seq_len:  # from 1/200 to 1/2 of a sequence each
        length = int(args.seq_len / 2 / 100 ** rng.random()) + 1
        documents.append("x" + "".join(rng.choices("abcdefgh ", k=length)))
    flags = ["--seq-len", str(args.seq_len), "--batch-size", "1", "--steps", "2"]
    flags += ["--compile"] * args.compile
    with tempfile.TemporaryDirectory() as folder:
        text, packed = Path(folder, "text.txt"), Path(folder, "documents.jsonl")
        text.write_text("".join(documents))
        packed.write_text("".join(json.dumps({"text": x}) + "\n" for x in documents))
        plain_peak, packed_peak = (peak_bytes(data, flags) for data in (text, packed))
    print(f"plain text        {plain_peak / 2**20:6.0f} MiB")
    print(f"packed documents  {packed_peak / 2**20:6.0f} MiB  {packed_peak / plain_peak:.2f} times")


if __name__ == "__main__":
    main()
