"""The costs of mixtures of experts, against their formulas."""

import dataclasses

import pytest
import torch

import fp8fn
from fp8fn import costs, parallel
from fp8fn.costs import _depth, _estimate
from tests.cli.commands import assert_refused
from tests.cli.commands import fp8fn as command
from tests.experts import tiny_moe

WIDTH, HIDDEN, COUNT, TOP_K = 256, 128, 8, 2
EXPERT = 3 * WIDTH * HIDDEN  # its elements
ATTENTION = 2 * WIDTH * (32 + 16)
H100 = costs.GPU.named("h100")


def mixture(family="mixtral", blocks=6, **options):
    sizes = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_hidden_layers": blocks}
    with torch.device("meta"):
        return tiny_moe(family, **sizes | {"num_local_experts": COUNT} | options)


def layer(recipe, tokens, gpu):
    def loss(x, stack, sizes):
        return fp8fn.grouped_linear(x, stack, sizes, recipe=recipe).float().square().sum()

    x, stack = torch.empty(tokens, WIDTH).bfloat16(), torch.empty(COUNT, HIDDEN, WIDTH).bfloat16()
    sizes = torch.empty(COUNT, dtype=torch.int32)
    return costs.trace(fp8fn.value_and_grad(loss, (0, 1)), x, stack, sizes, gpu=gpu)


@pytest.mark.parametrize(
    ("recipe", "sm"),
    [("rowwise", 90), ("blockwise", 90), ("mxfp8", 100), ("none", 90), ("none", 89)],
)
@pytest.mark.parametrize(("tokens", "padded"), [(100, COUNT * 128), (4000, 4000 + COUNT * 64)])
def test_padding_takes_time_but_adds_no_flops(recipe, sm, tokens, padded):
    free = {"bandwidth": 1e30, "fp32_flops": 1e30, "kernel_latency": 0}
    cost = layer(recipe, tokens, dataclasses.replace(H100, sm=sm, **free))
    assert cost.flops == 6 * tokens * WIDTH * HIDDEN
    assert cost.fp8_flops == (0 if recipe == "none" else cost.flops)
    rate = 989e12 * 0.7 if recipe == "none" else 1979e12 * 0.6
    assert cost.times["matmuls"] * rate == pytest.approx(6 * padded * WIDTH * HIDDEN)


@pytest.mark.filterwarnings("ignore:fp8fn. sm80 has no grouped")
def test_a_gpu_without_a_grouped_matmul_is_refused():
    with pytest.raises(ValueError, match="experts run one by one"):
        layer("rowwise", 64, "a100")


@pytest.mark.parametrize(("ep", "abroad"), [(8, 0), (16, 8 / 15)])
def test_an_all_to_all_needs_the_network_only_for_other_nodes(ep, abroad):
    gpu = dataclasses.replace(H100, collective_latency=0)
    x, experts = torch.empty(4096, WIDTH).bfloat16(), torch.empty(4096, TOP_K, dtype=torch.long)
    with _estimate._fake_mesh({"ep": ep}) as mesh:

        def round_trip(x, experts):
            rows, routing = parallel.dispatch(x, experts, mesh["ep"], num_experts=ep, recipe="none")
            return parallel.combine(rows, routing)

        cost = costs.trace(round_trip, x, experts, gpu=gpu)
    assert cost.wire == pytest.approx(2 * TOP_K * x.nbytes * (ep - 1) / ep, rel=0.005)
    seconds = cost.wire * max(1 / 450e9, abroad / 50e9) / 0.75
    assert cost.times["waiting"] == pytest.approx(seconds, rel=0.01)


@pytest.mark.slow
def test_flops_and_bytes_of_a_step_on_ep_have_their_closed_form():
    module, tokens, ep = mixture(blocks=40), 1024, 4
    found = costs.estimate(module, batch_size=ep, seq_len=tokens, ep=ep, skip="lm_head")
    in_fp8 = 6 * tokens * 40 * (ATTENTION + TOP_K * EXPERT)
    rest = 6 * tokens * WIDTH * (40 * COUNT + 50) + 40 * 7 * tokens * (tokens + 1) * 32
    assert (found.fp8.fp8_flops, found.bf16.fp8_flops) == (in_fp8, 0)
    away, others = (
        40 * tokens * TOP_K * (ep - 1) / ep,
        module.num_parameters() - 40 * COUNT * EXPERT,
    )
    # Out and back in each direction. In FP8 a row has a byte for its scale. Its weight is fp32.
    for cost, row, gradient in [(found.fp8, 6 * WIDTH + 2, 4), (found.bf16, 8 * WIDTH, 4)]:
        assert cost.flops == pytest.approx(in_fp8 + rest, abs=2 * tokens * 4)
        summed = 2 * gradient * others * (ep - 1) / ep
        assert cost.wire == pytest.approx(away * (row + 8) + summed, rel=1e-3)


@pytest.mark.slow
def test_a_rank_holds_its_shards_of_the_experts():
    module, sizes = mixture(blocks=20), {"dp": 2, "ep": 2}
    found = costs.estimate(module, batch_size=4, seq_len=16, skip="lm_head", **sizes)
    experts = 20 * COUNT * EXPERT
    held = experts / 4 + (module.num_parameters() - experts) / 2
    gathered = 4 * COUNT * EXPERT / 2  # one block's gradients, before they are scattered
    assert 0 <= found.fp8.peak_memory - 16 * held <= gathered


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "blocks", "pattern", "size"),
    [("deepseek_v3", 5, (1, 1), (8, 512)), ("gpt_oss", 8, (0, 2), (1, 16))],
)
def test_dense_first_blocks_and_alternating_ones_are_extended_exactly(
    family, blocks, pattern, size
):
    module = mixture(family, blocks)
    tokens = torch.empty(size, dtype=torch.long, device="meta")

    def step():
        model = fp8fn.transform(module, "none")
        return _estimate._record_step(model, module, "adamw", tokens, H100, chunked=True)

    with _estimate._masks_as_when_compiled():
        found = _depth.like_blocks(module)
        extended, whole = (_depth.cost_of_step(step, module, one, H100) for one in (found, None))
    assert found == ("model.layers", *pattern)
    assert dataclasses.replace(extended, times={}) == dataclasses.replace(whole, times={})
    assert extended.seconds == pytest.approx(whole.seconds)


@pytest.mark.slow
def test_command_takes_ep_and_lists_only_the_routers_as_high_precision(tmp_path):
    mixture("llama4_text", blocks=1).config.save_pretrained(tmp_path)
    flags = ["estimate", "--model", tmp_path, "--seq-len", 16, "--ep", 2]
    output = command(*flags).output
    assert "2 x 16 tokens" in output
    assert "GPUs: 2 x h100 (dp=1, ep=2, cp=1, tp=1)" in output
    assert "High precision: lm_head, model.layers.0.feed_forward.router\n" in output
    assert_refused(command(*flags, "--batch-size", 1), "leaves some of dp=1 times ep=2 nothing")
    assert_refused(command("estimate", "--model", "llama-2-7b", "--ep", 2), "has none")
