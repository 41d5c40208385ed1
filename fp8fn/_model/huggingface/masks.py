"""What a mask of transformers hides, read from the function that it would be built from."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._model.huggingface.attention import documents_of

Ids = tuple[Tensor | None, Tensor | None]  # those of the queries and of the keys
InputsOf = Callable[[Any], frozenset[str]]  # the names of the model's inputs behind some tensors

_HOME = "transformers.masking_utils"


class Grouping(NamedTuple):
    """What splits a sequence into groups of tokens that do not see each other.

    Attributes:
        pads: whether the model heeds `attention_mask`.
        packs: whether a jump in `position_ids` starts a document. With a mask, none does.
        chunk: the size of the chunks of chunked attention.
        restarts: whether chunks are counted by position in packed sequences.
    """

    pads: bool = False
    packs: bool = False
    chunk: int | None = None
    restarts: bool = False

    def ids(self, mask: Tensor | None, positions: Tensor | None, tokens: Tensor) -> Ids:
        """For a whole batch of `tokens`. Padding is unseen, but sees the tokens before it."""
        mask, batch = mask if self.pads else None, tokens.shape[0]
        positions = positions if self.packs and mask is None else None
        ids = None if positions is None else documents_of(positions, batch)
        if self.chunk is not None:
            index = torch.arange(tokens.shape[1], device=tokens.device).expand(batch, -1)
            if mask is not None:  # the first chunk starts at the first token
                index = index - ((mask != 0).cumsum(1) == 0).sum(1, keepdim=True)
            if self.restarts and positions is not None and ids is not None:
                index = torch.where(ids.any(), positions, index)
            starts = (index % self.chunk == 0).cumsum(1, dtype=torch.int32)
            ids = starts if ids is None else ids + starts
        if mask is None:
            return ids, ids
        ids = torch.zeros_like(mask, dtype=torch.int32) if ids is None else ids
        return ids, ids.masked_fill(mask == 0, -1)


class MaskRule(NamedTuple):
    """With `images`, tokens that `token_type_ids` marks also see later ones."""

    causal: bool = False
    window: int | None = None
    grouping: Grouping = Grouping()
    images: bool = False


def read_mask(function: Any, padding: Tensor | None, inputs_of: InputsOf) -> MaskRule | None:
    """The rule for these arguments of a mask builder, or None if no rule describes them."""
    behind = inputs_of(padding)
    if behind - {"attention_mask"}:
        return None
    return _narrowed(MaskRule(grouping=Grouping(pads=bool(behind))), function, inputs_of)


def _narrowed(rule: MaskRule | None, function: Any, inputs_of: InputsOf) -> MaskRule | None:
    """`rule`, also hiding what `function` hides. Each is a closure, known by its maker's name."""
    if rule is None or getattr(function, "__module__", None) != _HOME:
        return None
    maker, held = function.__qualname__.split(".")[0], inspect.getclosurevars(function).nonlocals
    grouping, parts = rule.grouping, held.get("mask_functions", ())
    match maker:
        case "bidirectional_mask_function":
            return rule
        case "causal_mask_function":
            return rule._replace(causal=True)
        case "sliding_window_overlay" if rule.window is None and held["sliding_window"] > 0:
            return rule._replace(window=held["sliding_window"])
        case "sliding_window_bidirectional_overlay" if rule.window is None:
            return rule._replace(window=held["sliding_window"] + 1)
        case "chunked_overlay" if grouping.chunk is None:
            return rule._replace(grouping=grouping._replace(chunk=held["chunk_size"]))
        case "packed_sequence_mask_function" if inputs_of(held) <= {"position_ids"}:
            return rule._replace(grouping=grouping._replace(packs=bool(inputs_of(held))))
        case "remap_positions_for_packed_sequence":
            rule = rule._replace(grouping=grouping._replace(restarts=True))
            return _narrowed(rule, held["mask_function"], inputs_of)
        case "and_masks":
            for part in parts:
                rule = _narrowed(rule, part, inputs_of)
            return rule
        case "or_masks" if len(parts) == 2 and _marks_images(parts[1], inputs_of):
            return _narrowed(rule._replace(images=True), parts[0], inputs_of)
    return None


def _marks_images(overlay: Any, inputs_of: InputsOf) -> bool:
    is_theirs = inspect.isfunction(overlay) and overlay.__module__.startswith("transformers.")
    return is_theirs and inputs_of(inspect.getclosurevars(overlay).nonlocals) == {"token_type_ids"}
