import copy
import re
import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch import nn

import fp8fn
from fp8fn.checkpoint import from_pretrained, from_seed
from fp8fn.parallel import P, shard
from tests.checkpoint.models import hollow, tiny, tiny_gpt2, tiny_kimi_linear
from tests.checkpoint.trees import assert_identical
from tests.ranks import every_rank, mesh_of, on_ranks
from tests.support import tiny_llama

pytestmark = pytest.mark.filterwarnings("error:from_pretrained")


MODELS = {
    "llama": lambda: tiny_llama(tie_word_embeddings=True, pad_token_id=3),
    "gpt2": tiny_gpt2,
    "gemma": lambda: tiny("gemma", num_key_value_heads=1, head_dim=8),
    "neox": lambda: tiny("gpt_neox"),
}


def plain():
    return nn.Sequential(nn.Linear(5, 7), nn.BatchNorm1d(7), nn.Linear(7, 1))


def tensors_of(module):
    return dict(module.named_parameters()), dict(module.named_buffers())


@pytest.mark.parametrize("name", MODELS)
def test_pretrained_model_computes_what_the_saved_one_did(tmp_path, name):
    reference, module = MODELS[name]().eval(), hollow(MODELS[name]).eval()
    reference.save_pretrained(tmp_path, max_shard_size="20KB")
    assert (tmp_path / "model.safetensors.index.json").exists()
    params, buffers = from_pretrained(module, tmp_path)
    assert_identical((params, buffers), tensors_of(reference))
    assert all(x.is_meta for x in (*module.parameters(), *module.buffers()))
    model, tokens = fp8fn.transform(module, "none"), torch.arange(8)[None]
    model.buffers.update(buffers)
    torch.testing.assert_close(model.apply(params, {}, tokens).logits, reference(tokens).logits)


def test_prefix_of_the_base_model_is_added_or_removed(tmp_path):
    reference = tiny_gpt2().bfloat16()
    stored = {**reference.transformer.state_dict(), "h.0.attn.bias": torch.ones(1, 1, 4, 4)}
    save_file(stored, tmp_path / "base.safetensors")
    params, _ = from_pretrained(hollow(tiny_gpt2), tmp_path / "base.safetensors")
    assert_identical(params, tensors_of(copy.deepcopy(reference).float())[0])
    reference.save_pretrained(tmp_path)
    params, _ = from_pretrained(hollow(tiny_gpt2).transformer.bfloat16(), str(tmp_path))
    assert_identical(params, tensors_of(reference.transformer)[0])


def test_tied_weight_may_be_stored_under_either_name_but_must_agree(tmp_path):
    module, file = MODELS["llama"](), tmp_path / "model.safetensors"
    stored = {name: x.clone() for name, x in module.state_dict().items()}
    for left_out in (None, "lm_head.weight", "model.embed_tokens.weight"):
        save_file({name: x for name, x in stored.items() if name != left_out}, file)
        assert_identical(from_pretrained(module, file), tensors_of(module))
    save_file(stored | {"lm_head.weight": stored["lm_head.weight"] + 1}, file)
    with pytest.raises(ValueError, match=r"lm_head\.weight.*differ in the files"):
        from_pretrained(module, file)


def test_files_that_do_not_fit_are_named(tmp_path):
    module, file = hollow(plain).half(), tmp_path / "model.safetensors"
    with pytest.raises(FileNotFoundError, match="must hold one safetensors file"):
        from_pretrained(module, tmp_path)
    stored = dict(plain().state_dict())
    for change, message in (
        ({"1.running_var": None, "0.bias": None}, "lack '0.bias', '1.running_var'"),
        ({"0.weight": torch.ones(7, 6)}, "'0.weight' has shape [7, 5], but [7, 6]"),
        ({"0.bias": torch.ones(7).to(torch.float8_e4m3fn)}, "but F8_E4M3 there"),
        ({"0.bias": torch.full((7,), 1e6)}, "'0.bias' has values that overflow"),
    ):
        save_file({name: x for name, x in (stored | change).items() if x is not None}, file)
        with pytest.raises(ValueError, match=re.escape(message)):
            from_pretrained(module, file)
    save_file(stored | {"3.weight": torch.ones(1)}, file)
    with pytest.warns(UserWarning, match=r"no place .*'3\.weight'"):
        from_pretrained(module, file)
    file.write_bytes(file.read_bytes()[:-1])
    with pytest.raises(OSError, match=r"model\.safetensors is damaged"):
        from_pretrained(module, file)


def test_weights_that_transformers_would_fuse_are_refused(tmp_path):
    module = tiny_kimi_linear()
    module.save_pretrained(tmp_path)
    with pytest.raises(NotImplementedError, match=r"fuses or rearranges .*conv1d"):
        from_pretrained(module, tmp_path)


@every_rank({"dp": 3}, {"dp": 2, "tp": 2})
def test_every_mesh_gets_shards_of_the_same_values(mesh, tmp_path):
    trained, axes = plain(), mesh.mesh_dim_names
    trained(torch.randn(4, 5))
    file = tmp_path / f"{mesh.get_rank()}.safetensors"
    save_file(trained.state_dict(), file)
    params, buffers = tensors_of(trained)
    specs = dict.fromkeys(params, P(axes)) | {"0.weight": P(*axes[1:], axes[0]), "0.bias": P()}
    found = from_pretrained(hollow(plain), file, specs, mesh)
    assert_identical(found, (shard(params, specs, mesh), buffers))

    params, buffers = from_seed(hollow(plain), 5)
    torch.manual_seed(mesh.get_rank())
    assert_identical(from_seed(plain(), 5, specs, mesh), (shard(params, specs, mesh), buffers))


@pytest.mark.parametrize(
    "build", [*MODELS.values(), lambda: nn.TransformerEncoderLayer(64, 2, 64), plain]
)
def test_seed_gives_the_distributions_of_the_modules_constructor(build):
    (expected, expected_buffers), module = tensors_of(build()), hollow(build)
    rng = torch.get_rng_state()
    params, buffers = from_seed(module, 0)
    assert torch.equal(torch.get_rng_state(), rng)
    assert all(x.is_meta for x in (*module.parameters(), *module.buffers()))
    assert_identical(buffers, expected_buffers)
    assert list(params) == list(expected)
    random, other = [], from_seed(module, 2**32)[0]
    for name, x in params.items():
        reference = expected[name].detach()
        assert torch.equal(x == 0, reference == 0)
        if torch.equal(x, other[name]):
            assert_identical(x, reference)
        elif x.numel() >= 512:  # the ratio of two deviations then has a standard error under 4.5%
            assert x.std() / reference.std() == pytest.approx(1, abs=0.15)
            random.append(float(x.flatten()[0]))
    assert len(set(random)) == len(random)


def test_tensor_that_no_initialiser_fills_is_named(tmp_path):
    class Custom(nn.Module):
        def __init__(self):
            super().__init__()
            self.gain, self.partly = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
            self.register_buffer("index", torch.arange(2), persistent=False)

        def reset_parameters(self):
            self.partly[0] = 1

    with pytest.raises(ValueError, match=r"no initialiser fills '0\.gain', '0\.partly'"):
        from_seed(nn.Sequential(hollow(Custom)), 0)
    save_file(Custom().state_dict(), tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match="no initialiser fills 'index'"):
        from_pretrained(hollow(Custom), tmp_path)


def test_initialiser_that_reads_another_tensor_is_refused():
    class Scaled(nn.LayerNorm):
        def reset_parameters(self):
            super().reset_parameters()
            self.bias.data.add_(self.weight.data)

    with pytest.raises(ValueError, match=r"cannot fill 'bias'.*values of another tensor"):
        from_seed(Scaled(2, device="meta"), 0)


@pytest.mark.slow
@pytest.mark.ranks
@pytest.mark.skipif(sys.platform != "linux", reason="reads the resident set from /proc")
def test_peak_memory_is_the_shards_and_one_full_tensor(tmp_path):
    side, count, file = 3000, 5, tmp_path / "model.safetensors"
    whole = 4 * side**2  # large enough that malloc returns it to the system

    def resident(field):
        return 1024 * int(re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[1])

    def peaks():
        mesh, found = mesh_of(dp=2), []
        layers = [nn.Linear(side, side, bias=False, device="meta") for _ in range(count)]
        from_seed(hollow(plain), 0, P("dp"), mesh)  # for what the first call imports
        for fill, source in ((from_seed, 0), (from_pretrained, file)):
            Path("/proc/self/clear_refs").write_text("5")
            before = resident("VmRSS")
            found.append(
                fill(nn.Sequential(*layers), source, P(None, "dp"), mesh)
            )  # kept, so that no memory is reused
            yield resident("VmHWM") - before

    save_file({f"{i}.weight": torch.ones(side, side) for i in range(count)}, file)
    for measured in on_ranks(2, lambda: list(peaks())):
        assert max(measured) < count * whole / 2 + 1.25 * whole
    file.unlink()
