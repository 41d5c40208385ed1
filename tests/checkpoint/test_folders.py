"""from_pretrained picks the files of a model's folder as transformers does."""

import json

import pytest
import torch
from safetensors.torch import save_file

from fp8fn.checkpoint import _stored, from_pretrained
from tests.checkpoint.models import hollow, params_of, reload
from tests.support import assert_same, tiny_llama

pytestmark = pytest.mark.filterwarnings("error:from_pretrained")


def assert_loads_as_in_transformers(folder, **options):
    params, _ = from_pretrained(hollow(lambda: tiny_llama(**options)), folder)
    assert_same(params, params_of(reload(folder)))


def test_second_index_is_passed_over(tmp_path):
    tiny_llama().save_pretrained(tmp_path, max_shard_size="40KB")
    save_file({"output.weight": torch.ones(2)}, tmp_path / "consolidated.safetensors")
    index = {"weight_map": {"output.weight": "consolidated.safetensors"}}
    (tmp_path / "consolidated.safetensors.index.json").write_text(json.dumps(index))
    assert_loads_as_in_transformers(tmp_path)


def test_bin_file_wins_over_unrelated_safetensors(tmp_path):
    module = tiny_llama()
    module.config.save_pretrained(tmp_path)
    torch.save(module.state_dict(), tmp_path / "pytorch_model.bin")
    save_file({"weight": torch.ones(2)}, tmp_path / "value_head.safetensors")
    assert_loads_as_in_transformers(tmp_path)


def test_config_may_name_the_file(tmp_path):
    tiny_llama().save_pretrained(tmp_path)
    save_file(tiny_llama().state_dict(), tmp_path / "tuned.safetensors", {"format": "pt"})
    config = json.loads((file := tmp_path / "config.json").read_text())
    file.write_text(json.dumps(config | {"transformers_weights": "tuned.safetensors"}))
    assert_loads_as_in_transformers(tmp_path)


def test_header_is_parsed_once_however_many_tensors_it_lists(tmp_path, monkeypatch):
    module, opened, safe_open = tiny_llama(), [], _stored.safe_open
    module.save_pretrained(tmp_path)
    monkeypatch.setattr(_stored, "safe_open", lambda *a: opened.append(a) or safe_open(*a))
    assert_loads_as_in_transformers(tmp_path)
    assert len(opened) == 1
