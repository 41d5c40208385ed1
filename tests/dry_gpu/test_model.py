"""Launches and syncs of a whole model at the shapes of Llama-3-8B, and the command on each card."""

import json
from unittest import mock

import pytest
import torch
from typer.testing import CliRunner

from benchmarks import host
from fp8fn.cli.app import app
from tests.cli.commands import save_model
from tests.dry_gpu.workers import on_dry_gpu
from tests.support import tiny_llama

launch = pytest.importorskip("fp8fn.kernels.triton.launch")


@on_dry_gpu
def test_two_compiled_blocks_take_at_most_twice_the_launches_of_bf16():
    module, tokens = host.llama(), torch.zeros(1, host.TOKENS, dtype=torch.long, device="cuda")
    with mock.patch.object(launch, "TUNED_FROM", 2**62):  # it would compile each kernel twice
        ours = host.counts_of(host.in_fp8(module, tokens, "rowwise", "compiled"))
        eager = host.counts_of(host.in_fp8(module, tokens, "rowwise", "eager"))
    assert ours["launches"] <= 2 * host.counts_of(host.baseline(module, tokens))["launches"]
    for counts in ours, eager:
        # For a block's seven layers, and for four chunks of the head.
        assert (counts["gemm"], counts["sync"], counts["misaligned"]) == (2 * 15 + 4 * 3, 0, 0)


@pytest.mark.parametrize(
    ("sm", "recipe", "flags"),
    [
        (80, "tensorwise", ["--optimizer", "muon"]),
        (90, "rowwise", ["--lora", "8", "--remat"]),
        (90, "blockwise", ["--compile"]),
        (100, "mxfp8", ["--accumulate", "2", "--optimizer", "compact"]),
    ],
)
@on_dry_gpu
def test_the_command_trains_on_packed_documents(sm, recipe, flags, tmp_path):
    data = tmp_path / "data.jsonl"
    data.write_text("".join(json.dumps({"text": "word " * n}) + "\n" for n in range(1, 40)))
    sizes = ["--steps", "2", "--batch-size", "2", "--seq-len", "128"]
    paths = ["--data", str(data), "--out", str(tmp_path / "run")]
    if "--lora" in flags:
        module = tiny_llama(hidden_size=128, intermediate_size=256, num_hidden_layers=1)
        paths += ["--model", str(save_model(tmp_path / "model", module))]
    # Each length of a sample would compile kernels.
    with mock.patch.multiple("fp8fn.cli.models", BYTES_IN_SAMPLE=0, TOKENS_IN_SAMPLE=0):
        result = CliRunner().invoke(app, ["train", "--recipe", recipe, *sizes, *paths, *flags])
    assert result.exit_code == 0, (result.output, result.exception)
    assert f"Kernels: sm{sm}" in result.output
    assert "Held-out loss" in result.output
