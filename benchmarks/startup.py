"""How long `fp8fn train --compile` takes to finish its first step, by the model's depth.

    python benchmarks/startup.py [--blocks 2 12]

The model is the command's small Llama. Each run is a new process with empty compiler caches.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fp8fn.cli import models


def seconds_to_first_step(blocks: int, folder: Path) -> float:
    source = models.small_llama()
    config = source.module.config
    config.num_hidden_layers = blocks
    type(source.module)(config).save_pretrained(folder / "model")
    source.tokenizer.save_pretrained(folder / "model")
    command = [sys.executable, "-u", "-m", "fp8fn", "train", "--compile", "--steps", "1"]
    command += ["--model", str(folder / "model"), "--out", str(folder / "run")]
    cold = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(folder / "cache"), "TMPDIR": str(folder)}
    start = time.perf_counter()
    with subprocess.Popen(command, env=cold, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        stepped = [time.perf_counter() for line in process.stdout if line.startswith("Step 1/")]
    if process.returncode:
        sys.exit(f"{' '.join(command)} failed.")
    return stepped[0] - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=int, nargs="+", default=[2, 12])
    times = []
    for blocks in parser.parse_args().blocks:
        with tempfile.TemporaryDirectory() as folder:
            times.append(seconds_to_first_step(blocks, Path(folder)))
        print(
            f"{blocks:3} blocks  {times[-1]:5.1f} s  {times[-1] / times[0]:.2f} times", flush=True
        )


if __name__ == "__main__":
    main()
