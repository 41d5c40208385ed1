"""Experts as the FP8 layouts hold them: each projection of each expert is a dense layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8fn._model.huggingface.experts import ExpertsLayout
from fp8fn._model.huggingface.modules import known_class


class Split(NamedTuple):
    """A stack of the module named `experts`, whose rows are those of `projections` in turn."""

    experts: str
    projections: list[str]
    transposed: bool

    def weights(self, stack: Tensor) -> dict[str, Tensor]:
        """Views of the dense layers' weights, named as before transformers' renamings."""
        return {
            f"{self.experts}.{index}.{projection}.weight": weight
            for index, matrix in enumerate(stack.mT if self.transposed else stack)
            for projection, weight in zip(
                self.projections, matrix.chunk(len(self.projections)), strict=True
            )
        }


def is_split_when_compressed(module: nn.Module) -> bool:
    """Whether transformers swaps these experts for dense layers to load compressed-tensors."""
    return bool(known_class(module, ["Llama4TextExperts"]))


def splits(model: Any, name: str, layout: ExpertsLayout, *, compressed: bool) -> dict[str, Split]:
    """For both stacks of the experts `name`, if transformers can load them as dense layers."""
    parts = [["gate_proj", "up_proj"], ["down_proj"]]
    if not is_split_when_compressed(model.get_submodule(name)):
        counts = zip(layout.weights, (1 + layout.has_gate, 1), strict=True)
        parts = [_projections(model, name, key, count) for key, count in counts]
    elif not compressed:
        return {}
    if layout.has_bias or not all(parts):
        return {}
    pairs = zip(layout.weights, parts, strict=True)
    return {f"{name}.{key}": Split(name, own, layout.transposed) for key, own in pairs}


def _projections(model: Any, name: str, key: str, count: int) -> list[str]:
    """What the family's files call a stack's `count` projections, if they hold them one by one.

    transformers is given a numbered stack to store, which shows where each row goes.
    """
    from transformers.core_model_loading import revert_weight_conversion

    probe = torch.arange(2 * count * 2 * 3, device="cpu").view(2, count * 2, 3)
    try:
        stored = revert_weight_conversion(model, {f"{name}.{key}": probe})
    except Exception:  # a rule that needs other tensors or the true shape, and so is not this one
        return []
    keys = sorted(stored, key=lambda key: int(stored[key].min()))
    projections = [key.split(".")[-2] for key in keys[:count]]
    dense = Split(name, projections, False).weights(probe) if len(keys) == 2 * count else {}
    again = revert_weight_conversion(model, dense)
    is_same = again.keys() == stored.keys() and all(torch.equal(stored[k], again[k]) for k in keys)
    return projections if is_same else []
