"""The experts' kernels on a GPU, against the CPU's loop over groups."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fp8fn._layers.grouped.linear import grouped_linear
from fp8fn._layers.grouped.mlp import expert_mlp
from fp8fn._recipe import Recipe
from fp8fn._state import init_linear_state
from fp8fn.kernels import targets
from fp8fn.kernels.check_step import relative_error

_SIZES, _WIDTH = (133, 0, 27), 160


def grouped_errors(recipe: Recipe, device: torch.device) -> Iterator[tuple[str, float]]:
    """In bf16, which the vendor's GEMMs take. Rows differ in magnitude, and a group is empty."""
    generator, sizes = torch.Generator().manual_seed(0), torch.tensor(_SIZES)
    count, rows = len(_SIZES), sum(_SIZES)
    x, grad, weight, shares = (
        (torch.randn(shape, generator=generator) * torch.rand(*shape[:-1], 1, generator=generator))
        for shape in ((rows, _WIDTH), (rows, _WIDTH), (count, _WIDTH, _WIDTH), (rows, 2))
    )
    experts = torch.randint(count, (rows, 2), generator=generator)

    def results(where: torch.device) -> list[list[Tensor]]:
        state = init_linear_state(experts=count, device=where) if recipe.delayed else {}
        leaves = [t.to(where, torch.bfloat16).requires_grad_() for t in (x, weight)]
        with torch.enable_grad():
            y = grouped_linear(leaves[0], leaves[1], sizes.to(where), recipe=recipe, state=state)
        grads = torch.autograd.grad(y, leaves, grad.to(y))
        rows, stack = (leaf.detach() for leaf in leaves)
        stacks, routing = (stack, stack[..., : _WIDTH // 2]), (experts.to(where), shares.to(where))
        summed = expert_mlp(rows, *stacks, *routing, recipe=recipe, state=[state] * 2)
        return [[y.detach(), *grads], [summed]]

    found = results(device)
    with targets.assume(targets.CPU):
        expected = results(torch.device("cpu"))
    for name, ours, theirs in zip(("grouped matmuls", "experts"), found, expected, strict=True):
        yield name, max(map(relative_error, ours, theirs))
