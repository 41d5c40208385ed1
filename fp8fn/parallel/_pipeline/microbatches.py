"""A rank's batch as microbatches of one shape."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._checks import some
from fp8fn._layers.cross_entropy import IGNORED
from fp8fn._model.load import attention_mask

# Nothing says which rows other tensors belong to, such as the patches of images.
_BY_TOKEN = ("input_ids", "attention_mask", "position_ids", "token_type_ids")


class Microbatch(NamedTuple):
    """The model's arguments, each token's label, and 0 for the tokens that are no load."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    labels: Tensor | None
    mask: Tensor | None


def check_by_token(where: str, batch: Microbatch) -> Tensor:
    """The tokens of a batch that holds nothing but text."""
    args, kwargs = batch.args, batch.kwargs
    plain = (type(None), bool, int, float, str)
    others = [key for key, x in kwargs.items() if key not in _BY_TOKEN and not isinstance(x, plain)]
    others += [
        key for key in ("use_cache", "logits_to_keep") if key not in others and kwargs.get(key)
    ]
    if others:
        raise ValueError(
            f"{where}: stages and microbatches take {', '.join(_BY_TOKEN)}, but not {some(others)}."
        )
    tokens = args[0] if args else kwargs.get("input_ids")
    if len(args) > 1 or not isinstance(tokens, Tensor) or tokens.ndim != 2 or not tokens.numel():
        raise ValueError(
            f"{where}: stages and microbatches need tokens [batch, length], at least one on each "
            "rank, and all other arguments by keyword."
        )
    given = {"labels": batch.labels, "load_mask": batch.mask}
    for name, x in given.items():
        if x is not None and x.shape != tokens.shape:
            raise ValueError(
                f"{where}: {name} must be {list(tokens.shape)}, like the tokens, not "
                f"{list(x.shape)}."
            )
    return tokens


def split(where: str, batch: Microbatch, count: int) -> list[Microbatch]:
    """The rows as `tensor_split` deals them. A short part is filled with rows that do not count."""
    tokens = check_by_token(where, batch)
    rows, mask = len(tokens), batch.mask
    if rows % count and mask is None:
        mask = attention_mask(batch.args, batch.kwargs)
        mask = torch.ones_like(tokens) if mask is None else mask

    def part(index: int, x: Any, name: str = "", fill: int | None = None) -> Any:
        if not isinstance(x, Tensor):
            if name in _BY_TOKEN and x is not None:
                raise TypeError(f"{where}: {name} must be a tensor, not {type(x).__name__}.")
            return x
        dim = int(name == "position_ids" and x.ndim == 3)  # multimodal ones have a dim before
        if x.ndim == 1 or (x.shape[dim] == 1 and rows > 1):  # the same for all rows
            return x
        if x.shape[dim] != rows:
            raise ValueError(f"{where}: {name} has {x.shape[dim]} rows, but the tokens {rows}.")
        own, first = x.tensor_split(count, dim)[index], x.narrow(dim, 0, 1)
        if own.shape[dim] * count >= rows:
            return own
        return torch.cat([own, first if fill is None else torch.full_like(first, fill)], dim)

    return [
        Microbatch(
            tuple(part(index, x) for x in batch.args),
            {name: part(index, x, name) for name, x in batch.kwargs.items()},
            part(index, batch.labels, fill=IGNORED),
            part(index, mask, fill=0),
        )
        for index in range(count)
    ]
