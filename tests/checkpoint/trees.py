"""Trees to save, and an exact comparison of them."""

from typing import NamedTuple

import torch
from torch.utils import _pytree as pytree

import fp8fn


class Position(NamedTuple):
    epoch: int
    offsets: list


def mixed_tree():
    """Every kind of leaf. The committed fixture holds these values, so they must not change."""
    data = torch.tensor([[1.0, -448.0], [0.5, 3.5]]).to(torch.float8_e4m3fn)
    carrier = torch.zeros((), dtype=torch.bfloat16).expand(2, 2)
    return {
        "params": {
            "layer.weight": torch.arange(6.0).view(3, 2),
            "layer.bias": torch.ones(3).half(),
        },
        "q": fp8fn.Quantized(data, torch.tensor([[2.0], [0.25]]), carrier, (1, -1), True),
        "state": {"input": fp8fn.ScaleState(torch.arange(256.0), 300, 1)},
        "step": torch.tensor(7),
        "wide": torch.tensor([1 + 2j], dtype=torch.complex128),
        "position": Position(2**70, [0.1, float("-inf"), "é", None, True]),
        "nothing": {},
    }


def on_meta(tree):
    """The structure of `tree` without any of its values."""
    return pytree.tree_map(
        lambda x: torch.empty(x.shape, dtype=x.dtype, device="meta") if torch.is_tensor(x) else 0,
        tree,
    )


def assert_identical(actual, expected):
    def describe(x):
        if not torch.is_tensor(x):
            return type(x), repr(x)
        plain = x.detach().resolve_conj().contiguous().unsqueeze(-1)
        return x.dtype, x.shape, plain.view(torch.uint8).tolist()

    assert pytree.tree_structure(actual) == pytree.tree_structure(expected)
    for a, b in zip(pytree.tree_leaves(actual), pytree.tree_leaves(expected), strict=True):
        assert describe(a) == describe(b)


def listing(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}
