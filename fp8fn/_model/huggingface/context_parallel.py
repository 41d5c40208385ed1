"""A transformers language model whose ranks each hold a shard of the sequence."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._model.huggingface.adapters import base_model
from fp8fn._model.huggingface.attention import documents_of, other_layer_types, unknown_option
from fp8fn._model.huggingface.modules import is_causal_lm

_IMPLEMENTATION = "fp8fn_ring"


def check_model(module: Any) -> None:
    """Tokens may meet in attention alone, and only in ways that the ring has."""
    if reason := _obstacle(base_model(module)):
        raise ValueError(
            f"parallelize: the axis 'cp' cannot cut the sequences of {type(module).__name__}, "
            f"because {reason}. A model written by hand can call ring_attention itself."
        )


def _obstacle(module: Any) -> str | None:
    if not is_causal_lm(module) or not module.is_backend_compatible():
        return "it is not a transformers causal language model with exchangeable attention"
    if others := other_layer_types(module.config):
        return f"it has layers of the types {others}"
    if any(isinstance(m, (nn.Conv1d, nn.RNNBase)) for m in module.modules()):
        return "it has convolutions or recurrences along the sequence"
    for owner in module.modules():
        if any(kind in str(getattr(owner, "rope_type", "")) for kind in ("dynamic", "longrope")):
            return f"its rotary embedding, {owner.rope_type}, depends on the longest position"
    return None


def has_own_positions(module: Any) -> bool:
    """Whether positions may be other than 0, 1, 2, ..., as with most learned tables."""
    tables = sum(isinstance(m, nn.Embedding) for m in module.modules())
    return tables > 1 and module.config.model_type != "gpt2"


def route_attention(module: Any) -> None:
    """Make the model call `_attend`. transformers builds no mask for it."""
    import transformers

    transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)
    for owner in module.modules():  # a block that PEFT has copied has a config of its own
        if isinstance(config := getattr(owner, "config", None), transformers.PreTrainedConfig):
            config._attn_implementation = _IMPLEMENTATION


def first_input(args: Any, kwargs: Any) -> Tensor:
    inputs = (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *kwargs.values())
    return next(x for x in inputs if isinstance(x, Tensor))


def sequence_of(args: Any, kwargs: Any) -> Tensor:
    """An empty tensor that is as long as the first input: ids [..., length] or vectors."""
    if _keeps_some_logits(kwargs):
        raise ValueError("apply: logits_to_keep cannot work while the tokens are cut over ranks.")
    x = first_input(args, kwargs)
    return x.new_empty((x.shape[-2 if x.is_floating_point() else -1], 0), dtype=torch.uint8)


def _keeps_some_logits(kwargs: Any) -> bool:
    keep = kwargs.get("logits_to_keep", 0)
    return not isinstance(keep, int) or keep != 0


def shard_inputs(
    args: Any, kwargs: Any, shard: Callable[..., Tensor], ring: Callable[..., Tensor]
) -> dict[str, Any]:
    """The model's arguments for this rank's shard. The loss shards the labels.

    `shard` and `ring` are `shard_sequence` and `ring_attention`, with their axis given.
    """
    if len(args) > 1:
        raise ValueError("apply: on the axis 'cp', pass all but the tokens by keyword.")
    kwargs = {**kwargs, "input_ids": args[0]} if args else dict(kwargs)
    if kwargs.get("use_cache") or _keeps_some_logits(kwargs):
        raise ValueError("apply: use_cache and logits_to_keep cannot work on the axis 'cp'.")
    key = "inputs_embeds" if kwargs.get("input_ids") is None else "input_ids"
    batch, length = kwargs[key].shape[:2]
    positions, mask = kwargs.get("position_ids"), kwargs.pop("attention_mask", None)
    documents = _documents(positions, mask, batch, length)
    if positions is None:
        positions = torch.arange(length, device=kwargs[key].device).unsqueeze(0)
    return kwargs | {
        key: shard(kwargs[key]),
        "position_ids": shard(positions),
        _IMPLEMENTATION: (ring, length, None if documents is None else shard(documents, fill=-1)),
    }


def _documents(positions: Tensor | None, mask: Any, batch: int, length: int) -> Tensor | None:
    """As transformers reads them: padding from a mask, or else documents from jumps in position."""
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != (batch, length):
            raise ValueError(
                f"apply: on the axis 'cp', attention_mask must be [{batch}, {length}], with 0 for "
                "padding. To pack documents, start position_ids anew for each."
            )
        return torch.where(mask != 0, 0, -1)
    return None if positions is None else documents_of(positions, batch)


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    if _IMPLEMENTATION not in options:
        raise ValueError(
            f"apply: {type(module).__name__} does not get the model's keyword arguments."
        )
    ring, length, documents = options.pop(_IMPLEMENTATION)
    if "sliding_window" not in options and _configured_window(module):
        raise ValueError(
            f"apply: the config has a sliding_window, but {type(module).__name__} does not say "
            "whether it applies. If the model ignores it, set it to None."
        )
    window = options.pop("sliding_window", None)
    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    options |= {"dropout": dropout != 0, "a mask": attention_mask, "later tokens": not causal}
    if name := unknown_option(options):
        raise ValueError(f"apply: this attention needs {name}, which the axis 'cp' lacks.")
    out = ring(query, key, value, length=length, documents=documents, window=window, scale=scaling)
    return out.transpose(1, 2).contiguous(), None


def _configured_window(module: Any) -> int | None:
    """The window that the config names for this layer."""
    config = getattr(module, "config", None)
    types = getattr(config, "layer_types", None)
    if types and types[module.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None
