"""The arguments and the result of a call of a language model whose sequences are sharded."""

import inspect
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._internals import check_on_device
from fp8fn._model.huggingface.adapters import base_model
from fp8fn._model.huggingface.context_parallel import (
    Shards,
    Transport,
    first_input,
    groupings_of,
    keeps_some_logits,
)
from fp8fn._model.huggingface.masks import Ids
from fp8fn._model.huggingface.modules import has_causal_loss
from fp8fn._model.huggingface.sequence_plan import SequencePlan
from fp8fn._model.places import tensors_in

_TENSORS = {
    *("input_ids", "inputs_embeds", "attention_mask", "position_ids", "token_type_ids"),
    *("labels", "shift_labels", "num_items_in_batch", "cache_position", "mm_token_type_ids"),
}


class WholeInputs:
    """Checks the arguments of a model's calls, and makes each call's `Shards`."""

    def __init__(self, module: Any, plan: SequencePlan, transport: Transport) -> None:
        base = base_model(module)
        self._transport, self._groupings, self._images = transport, groupings_of(plan), plan.images
        self.has_own_loss = not any(map(_calls_loss_function, module.modules()))
        self._records = bool(getattr(base.config, "output_hidden_states", False))

    def shards(self, args: Any, kwargs: Any) -> Shards:
        if len(args) > 1:
            raise ValueError("apply: on the axis 'cp', pass all but the tokens by keyword.")
        if kwargs.get("use_cache") or keeps_some_logits(kwargs):
            raise ValueError("apply: use_cache and logits_to_keep cannot work on the axis 'cp'.")
        for name, x in kwargs.items():
            if name not in _TENSORS and (hasattr(x, "get_seq_length") or list(tensors_in(x))):
                raise ValueError(f"apply: the axis 'cp' takes text alone, and cannot take {name}.")
        tokens = first_input(args, kwargs)
        (batch, length), mask = tokens.shape[:2], kwargs.get("attention_mask")
        if mask is not None and (not isinstance(mask, Tensor) or mask.shape != (batch, length)):
            raise ValueError(
                f"apply: on the axis 'cp', attention_mask must be [{batch}, {length}], with 0 for "
                "padding. To pack documents, start position_ids anew for each."
            )
        if self._images and (types := kwargs.get("token_type_ids")) is not None:
            _check_no_images("token_type_ids", types)
        if (types := kwargs.get("mm_token_type_ids")) is not None:
            _check_no_images("mm_token_type_ids", types)
        positions = kwargs.get("position_ids")
        if positions is not None and positions.ndim != 2 and any(g.packs for g in self._groupings):
            raise ValueError(f"apply: on the axis 'cp', position_ids must be [{batch}, {length}].")
        ids = [grouping.ids(mask, positions, tokens) for grouping in self._groupings]
        records = self._records or bool(kwargs.get("output_hidden_states"))
        own = tuple([self._shard_ids(*pair, length) for pair in ids])
        return Shards(self._transport, length, own, not records, [])

    def _shard_ids(self, of_queries: Tensor | None, of_keys: Tensor | None, length: int) -> Ids:
        if of_queries is None or of_keys is None:
            return None, None
        own = self._transport.shard(of_queries, 1, length)
        return own, own if of_keys is of_queries else self._transport.shard(of_keys, 1, length)

    def finished(self, result: Any, shards: Shards) -> Any:
        """`result`, in which the hidden states that were recorded whole are shards too."""
        shards.known.clear()
        if states := getattr(result, "hidden_states", None):
            size = result.logits.shape[1]

            def own(index: int, x: Any) -> Any:
                is_whole = x is not None and x.shape[-2] == shards.length
                is_whole = is_whole and (size != shards.length or index == 0)
                return shards.shard(-2, False, x) if is_whole else x

            result.hidden_states = tuple([own(index, x) for index, x in enumerate(states)])
        return result


def _calls_loss_function(module: nn.Module) -> bool:
    """Whether it hands its labels to the function that a mesh replaces."""
    forwards = (
        inspect.unwrap(vars(c)["forward"]) for c in type(module).__mro__ if "forward" in vars(c)
    )
    return has_causal_loss(module) and any(
        "loss_function" in f.__code__.co_names for f in forwards if inspect.isfunction(f)
    )


def _check_no_images(name: str, types: Tensor) -> None:
    message = f"apply: {name} marks images, but the axis 'cp' takes text alone."
    if torch.compiler.is_compiling() or not types.is_cpu:
        check_on_device((types == 0).all(), message)
    elif types.any():
        raise ValueError(message)
