"""Muon and the presets on stacks of experts."""

import pytest
import torch

from fp8fn import optim
from fp8fn.optim._presets import preset
from fp8fn.parallel import P, shard, unshard
from tests.experts import tiny_moe
from tests.optim.support import ROUNDING
from tests.ranks import every_rank
from tests.support import error


def assert_moves_as_torch(new, old, grad, **options):
    """Each expert by itself, under torch.optim.Muon."""
    for actual, start, own in zip(new, old, grad, strict=True):
        expert = torch.nn.Parameter(start.clone())
        expert.grad = own
        torch.optim.Muon([expert], lr=0.1, **options).step()
        assert error(actual - start, expert.detach() - start) < ROUNDING


def uneven(*shape):
    """Gradients whose sizes differ between experts, and are zero for one that got no token."""
    return torch.randn(shape) * torch.tensor([1, 100, 0, 0.01]).view(4, 1, 1)


@pytest.mark.slow
@every_rank({"ep": 2}, {"ep": 3}, {"dp": 2, "ep": 2})
def test_muon_orthogonalises_each_expert_on_every_mesh(mesh):
    layouts = [P("ep"), P("ep"), *([P(("ep", "dp")), P("ep", "dp")] * (mesh.ndim - 1))]
    specs = dict(enumerate(layouts))
    whole, grads = ({i: make(4, 9, 6) for i in specs} for make in (torch.randn, uneven))
    optimizer, params = optim.muon(0.1, specs=specs, mesh=mesh), shard(whole, specs, mesh)
    new, _ = optimizer.update(params, shard(grads, specs, mesh), optimizer.init(params))
    for i, stack in unshard(new, specs, mesh).items():
        assert_moves_as_torch(stack, whole[i], grads[i])


@pytest.mark.parametrize("family", ["deepseek_v3", "gpt_oss", "llama4_text"])
def test_muon_preset_takes_the_experts_and_leaves_routers_to_adamw(family):
    module = tiny_moe(family)
    params = {name: x.detach() for name, x in module.named_parameters()}
    grads = {n: uneven(*x.shape) if x.ndim == 3 else torch.randn_like(x) for n, x in params.items()}
    optimizer = preset("muon", module, 0.1)
    new, state = optimizer.update(params, grads, optimizer.init(params))
    routers = [name for name in params if name.endswith((".gate.weight", ".router.weight"))]
    assert routers
    assert all(torch.is_tensor(state["*"]["mean"][name]) for name in routers)
    options = {"weight_decay": 0.01, "adjust_lr_fn": "match_rms_adamw"}
    for name in [name for name, x in params.items() if x.ndim == 3]:
        assert_moves_as_torch(new[name], params[name], grads[name], **options)


@pytest.mark.parametrize("name", ["adamw", "compact", "muon"])
def test_presets_do_not_decay_the_experts_biases(name):
    module = tiny_moe("gpt_oss", num_hidden_layers=1)
    params = {key: torch.ones_like(x) for key, x in module.named_parameters()}
    optimizer = preset(name, module, 0.5, weight_decay=1.0)
    zeros = {key: torch.zeros_like(x) for key, x in params.items()}
    new, _ = optimizer.update(params, zeros, optimizer.init(params))
    for key, x in new.items():
        is_decayed = not key.endswith(("bias", "norm.weight", "sinks"))
        assert x.unique().tolist() == [0.5 if is_decayed else 1], key
