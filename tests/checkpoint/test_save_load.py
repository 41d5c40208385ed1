import json
import math
import re
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import fp8fn
from fp8fn.checkpoint import _files, is_complete, load, read_metadata, save
from fp8fn.parallel import P
from tests.checkpoint.trees import assert_identical, mixed_tree, on_meta

FIXTURE = Path(__file__).with_name("version-1")


@pytest.mark.parametrize(
    "tree",
    [mixed_tree(), {}, torch.ones(2), 3.5, [math.nan, -0.0, ()], {1: torch.zeros(0, 3), "": 2}],
    ids=["mixed", "empty", "tensor", "number", "odd-floats", "odd-keys"],
)
def test_tree_comes_back(tmp_path, tree):
    save(tmp_path / "a" / "b", tree)
    assert_identical(load(str(tmp_path / "a" / "b"), on_meta(tree)), tree)


def test_every_dtype_keeps_its_bits(tmp_path):
    names = """uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float32 float64
    complex64 complex128 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz float8_e8m0fnu
    float4_e2m1fn_x2"""
    bits = torch.arange(256, dtype=torch.uint8).view(4, 64)
    tree = {name: bits.view(getattr(torch, name)) for name in names.split()}
    tree |= {f"scalar {name}": x[1, 1] for name, x in tree.items()} | {"bool": bits > 9}
    save(tmp_path, tree)
    assert_identical(load(tmp_path, on_meta(tree)), tree)


def test_views_and_aliases_come_back_as_tensors_of_their_own(tmp_path):
    x = torch.randn(4, 6, requires_grad=True)
    tree = [x, x, x.mT, x[1:3], x[:, ::2], x[0, 0].expand(3), torch.tensor([1j]).conj()]
    save(tmp_path, tree)
    first = load(tmp_path, tree)
    assert_identical(first, tree)
    first[0].zero_()
    assert_identical(first[1:], tree[1:])
    assert_identical(load(tmp_path, tree), tree)


@pytest.mark.parametrize("block", [None, (1, -1), (16, 16)])
def test_carrier_is_not_stored_and_takes_no_memory(tmp_path, block):
    q = fp8fn.quantize(torch.randn(40, 24).bfloat16(), block=block).mT
    save(tmp_path, {"q": q})
    assert set(load_file(next(tmp_path.rglob("*.safetensors")))) == {"q/data", "q/scale"}
    loaded = load(tmp_path, on_meta({"q": q}))["q"]
    assert_identical(loaded, q)
    assert loaded.carrier.untyped_storage().nbytes() == 2


def test_files_are_json_and_plain_tensors_under_the_models_names(tmp_path, monkeypatch):
    monkeypatch.setattr(_files, "FILE_BYTES", 64)
    params = dict(torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 2)).state_dict())
    save(tmp_path, params)
    manifest, *files = sorted(p for p in tmp_path.rglob("*") if p.is_file())
    assert json.loads(manifest.read_text())["version"] == 1
    assert len(files) == 3
    assert {file.stat().st_mode for file in files} == {manifest.stat().st_mode}
    stored = {name: x for file in files for name, x in load_file(file).items()}
    assert_identical({name: stored[name] for name in params}, params)
    assert_identical(load(tmp_path, params), params)


def test_checkpoint_of_version_1_opens():
    """Written by two ranks. Never write it again: add a fixture for each new version."""
    assert_identical(load(FIXTURE, on_meta(mixed_tree())), mixed_tree())
    assert read_metadata(FIXTURE) == {"recipe": "delayed"}


def test_newer_version_is_refused_and_left_alone(tmp_path):
    (tmp_path / "fp8fn-checkpoint.json").write_text('{"version": 2}')
    for f in (is_complete, read_metadata, lambda p: load(p, {}), lambda p: save(p, {})):
        with pytest.raises(ValueError, match=r"version 2.*Upgrade"):
            f(tmp_path)
    assert [p.read_text() for p in tmp_path.iterdir()] == ['{"version": 2}']


def test_misfits_are_listed_by_path(tmp_path):
    save(tmp_path, mixed_tree())
    like = mixed_tree()
    like["params"] = {"layer.weight": torch.ones(2, 3), "layer.gain": torch.ones(3)}
    like["step"], like["wide"] = torch.tensor(7.0), 1
    like["state"]["input"] = fp8fn.init_scale_state(history=8)
    like["q"] = fp8fn.quantize(torch.ones(2, 2).bfloat16(), block=(1, 2), power_of_two=True)
    with pytest.raises(ValueError, match="does not fit") as raised:
        load(tmp_path, like)
    for expected in (
        "Missing from the checkpoint: 'params/layer.gain'.",
        "Only in the checkpoint: 'params/layer.bias'.",
        "'params/layer.weight' has shape [2, 3] but was saved with [3, 2]",
        "'step' has dtype float32 but was saved with int64",
        "'wide' has kind value but was saved with tensor",
        "'state/input' has history 8 but was saved with 300",
        "'q' has block [1, 2] but was saved with [1, -1]",
    ):
        assert expected in str(raised.value)


def test_partial_leaves_out_whole_entries_only(tmp_path):
    tree = mixed_tree()
    save(tmp_path, tree)
    part = {"params": tree["params"]}
    assert_identical(load(tmp_path, on_meta(part), partial=True), part)
    with pytest.raises(ValueError, match="partial=True"):
        load(tmp_path, part)
    for like, name in (
        ({"params": {"layer.bias": tree["params"]["layer.bias"]}}, "params/layer.weight"),
        ({**part, "state": {}}, "state/input"),
        ({**part, "other": 1}, "other"),
    ):
        with pytest.raises(ValueError, match=name):
            load(tmp_path, like, partial=True)


def test_order_of_keys_does_not_matter(tmp_path):
    save(tmp_path, {"a": torch.ones(1), "b": torch.zeros(1), "c": 1, "d": None})
    expected = {"d": None, "c": 1, "b": torch.zeros(1), "a": torch.ones(1)}
    assert_identical(load(tmp_path, on_meta(expected)), expected)


@pytest.mark.parametrize(
    ("tree", "options", "message"),
    [
        ({"a": [object()]}, {}, "tree['a'][0] has type object"),
        ({"a": torch.ones(1, device="meta")}, {}, "meta device, without values: tree['a']"),
        ({"a": torch.eye(2).to_sparse()}, {}, "tree['a'] is not a dense tensor"),
        ({"a/b": 1, "a": {"b": 2}}, {}, "both be named 'a/b'"),
        ({"__metadata__": torch.ones(1)}, {}, "header of a safetensors file"),
        ({}, {"metadata": {"x": torch.ones(1)}}, "metadata must be JSON"),
        ({}, {"metadata": [1]}, "metadata must be a dict"),
        (torch.ones(2), {"specs": P("dp")}, "specs need their mesh"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(tmp_path, tree, options, message):
    with pytest.raises((TypeError, ValueError), match=re.escape(message)):
        save(tmp_path / "new", tree, **options)
    assert not list(tmp_path.iterdir())
