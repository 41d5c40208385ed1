"""Recipes: which formats and blocks the three matmuls of a linear layer use."""

import dataclasses
import json
from dataclasses import dataclass
from typing import Any

import torch

from fp8fn._checks import as_block, check_format
from fp8fn.kernels.blocks import ROW, TENSOR, Block

Blocks = tuple[Block | None, Block | None]

MATMULS = ("forward", "grad_input", "grad_weight")


@dataclass(frozen=True, kw_only=True, repr=False)
class Recipe:
    """How a linear layer is quantized, for input X [M, K], weight W [N, K] and gradient G [M, N].

    Each matmul has a pair of blocks, one for each operand, or None to stay in high precision.
    A block is written with the contracted dim last, so `(1, 128)` always means runs of 128 along
    the dim that is summed over. The block None is one scale for the whole operand.

    Attributes:
        forward: the blocks of X and W, which contract K.
        grad_input: the blocks of G and W, which contract N.
        grad_weight: the blocks of G and X, which contract M.
        input_dtype, weight_dtype, grad_dtype: the FP8 formats of X, W and G.
        power_of_two: whether scales are rounded up to powers of two.
        delayed: whether scales come from state. It needs `power_of_two` and one scale per operand.

    >>> runs = ((1, 64), (1, 64))
    >>> mine = Recipe(forward=runs, grad_input=runs, grad_weight=None, power_of_two=True)
    >>> dataclasses.replace(Recipe.named("rowwise"), grad_dtype=torch.float8_e5m2).forward
    ((1, -1), (1, -1))
    """

    forward: Blocks | None = (None, None)
    grad_input: Blocks | None = (None, None)
    grad_weight: Blocks | None = (None, None)
    input_dtype: torch.dtype = torch.float8_e4m3fn
    weight_dtype: torch.dtype = torch.float8_e4m3fn
    grad_dtype: torch.dtype = torch.float8_e4m3fn
    power_of_two: bool = False
    delayed: bool = False

    def __post_init__(self) -> None:
        for name in ("input_dtype", "weight_dtype", "grad_dtype"):
            check_format("Recipe", name, getattr(self, name))
        for name in MATMULS:
            pair = _as_blocks(name, getattr(self, name))
            object.__setattr__(self, name, pair)
            if self.delayed and (pair != (None, None) or not self.power_of_two):
                raise ValueError(
                    "Recipe: delayed=True needs power_of_two=True and the blocks (None, None) in "
                    f"every matmul. Got power_of_two={self.power_of_two} and {name}={pair}."
                )

    @staticmethod
    def named(name: str) -> "Recipe":
        """The built-in recipe of this name."""
        if name not in _NAMED:
            raise ValueError(f"Unknown recipe {name!r}. The recipes are {', '.join(_NAMED)}.")
        return _NAMED[name]

    def __repr__(self) -> str:
        if known := name_of(self):
            return f"Recipe.named({known!r})"
        changed = [f.name for f in dataclasses.fields(self) if getattr(self, f.name) != f.default]
        return f"Recipe({', '.join(f'{name}={getattr(self, name)}' for name in changed)})"


torch.serialization.add_safe_globals([Recipe])


def _as_blocks(name: str, pair: Any) -> Blocks | None:
    if pair is None:
        return None
    if not (
        isinstance(pair, (tuple, list))
        and len(pair) == 2
        and all(b is None or (isinstance(b, (tuple, list)) and len(b) == 2) for b in pair)
    ):
        raise ValueError(
            f"Recipe: {name} must be None or a pair of blocks, one for each operand, such as "
            f"((1, 128), (128, 128)) or (None, None). Got {pair!r}."
        )
    first, second = as_block("Recipe", pair[0]), as_block("Recipe", pair[1])
    return None if first == TENSOR else first, None if second == TENSOR else second


def _everywhere(block: Block) -> Recipe:
    pair = (block, block)
    return Recipe(forward=pair, grad_input=pair, grad_weight=pair, power_of_two=True)


_BLOCKWISE = Recipe(
    forward=((1, 128), (128, 128)),
    grad_input=((1, 128), (128, 128)),
    grad_weight=((1, 128), (1, 128)),
    power_of_two=True,
)
_NAMED = {
    "tensorwise": Recipe(grad_dtype=torch.float8_e5m2),
    "delayed": Recipe(grad_dtype=torch.float8_e5m2, power_of_two=True, delayed=True),
    "rowwise": _everywhere(ROW),
    "rowwise_exact": dataclasses.replace(_everywhere(ROW), power_of_two=False),
    "rowwise_with_gw_hp": Recipe(
        forward=(ROW, ROW), grad_input=(ROW, None), grad_weight=None, power_of_two=True
    ),
    "blockwise": _BLOCKWISE,
    "blockwise_exact": dataclasses.replace(_BLOCKWISE, power_of_two=False),
    "mxfp8": _everywhere((1, 32)),
    "none": Recipe(forward=None, grad_input=None, grad_weight=None),
}

_FIELDS = tuple(field.name for field in dataclasses.fields(Recipe))


def resolve(recipe: str | Recipe) -> Recipe:
    """The recipe that a `recipe` argument stands for."""
    if isinstance(recipe, Recipe):
        return recipe
    if not isinstance(recipe, str):
        raise TypeError(f"recipe must be a name or a Recipe, not {type(recipe).__name__}.")
    return Recipe.named(recipe)


def name_of(recipe: Recipe) -> str | None:
    """The name of a built-in recipe, and None for any other."""
    return next((name for name, known in _NAMED.items() if known == recipe), None)


def quantizes(recipe: Recipe) -> bool:
    """Whether any matmul is in FP8."""
    return any(getattr(recipe, name) is not None for name in MATMULS)


def to_constants(recipe: Recipe) -> tuple[Any, ...]:
    """The recipe as plain constants, which a compiled graph can hold."""
    return tuple(getattr(recipe, name) for name in _FIELDS)


def from_constants(constants: tuple[Any, ...]) -> Recipe:
    """The inverse of `to_constants`."""
    return Recipe(**dict(zip(_FIELDS, constants, strict=True)))


def to_text(recipe: Recipe) -> str:
    """The recipe as a string, which an operator can take."""
    return json.dumps(to_constants(recipe), default=lambda dtype: str(dtype).removeprefix("torch."))


def from_text(text: str) -> Recipe:
    """The inverse of `to_text`."""
    fields = json.loads(text)
    return from_constants(tuple(getattr(torch, x) if isinstance(x, str) else x for x in fields))
