"""A transformers decoder's attention, without the mask that transformers would build.

A hook on the decoder turns its padding mask or its positions into ids, once for each call. They
travel to the layers as a keyword argument, beside an empty 4-D mask that transformers hands on as
it is. Any call that the ids cannot describe goes the way it would have gone.
"""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._internals import flash_is_enabled, has_hooks, has_keyword_hooks, sees_arguments
from fp8fn._layers.attention import attend, operands
from fp8fn._model.huggingface.families import (
    ALL_LAYERS_SLIDE,
    EAGER_FAMILIES,
    FAMILIES,
    LAYER_TYPES_SLIDE,
)
from fp8fn._model.selection import Selected

_IMPLEMENTATIONS = {"sdpa": "fp8fn", "eager": "fp8fn_eager"}  # ours, by the one that it replaces
_IDS = "fp8fn_ids"  # the keyword: the ids of the queries and of the keys, or two of None

# What models hand to their attention function without it changing the result.
HARMLESS = {
    *("position_ids", "cache_position", "use_cache", "return_dict", "output_hidden_states"),
    *("shift_labels", "ignore_index", "num_items_in_batch", "output_router_logits"),
}
_INPUTS = {"input_ids", "inputs_embeds", "attention_mask", "token_type_ids"}
_OPTIONS = {"dropout", "scaling", "sliding_window", "is_causal"}
_EAGER_OPTIONS = _OPTIONS | {"softcap", "s_aux"}
_LAYER_TYPES = {"full_attention", "sliding_attention"}


def other_layer_types(config: Any) -> list[str]:
    """Those that are neither full nor sliding attention."""
    return sorted(set(getattr(config, "layer_types", None) or ()) - _LAYER_TYPES)


def unknown_option(options: dict[str, Any], known: set[str] = HARMLESS) -> str | None:
    """The name of an option that is in use and may change the result."""
    for name, option in options.items():
        if name not in known and option is not None and option is not False:
            return name
    return None


def documents_of(positions: Tensor, batch: int) -> Tensor:
    """As transformers reads packed sequences: each jump in position starts a document."""
    jumps = positions.diff(dim=-1, prepend=positions[:, :1] - 1) != 1
    return jumps.expand(batch, -1).cumsum(-1, dtype=torch.int32)


def match_decoder(decoder: Any, selected: Selected) -> dict[nn.Module, bool] | None:
    """For each of its attention layers, whether the config's `sliding_window` applies."""
    family = type(decoder).__name__.removesuffix("Model")
    if family not in FAMILIES or not _is_original(decoder) or not _can_route(decoder, family):
        return None
    config, slides = decoder.config, dict[nn.Module, bool]()
    for index, (_, (layer,)) in enumerate(_blocks(decoder)):
        by_type = family in LAYER_TYPES_SLIDE and config.layer_types[index] == "sliding_attention"
        this = by_type or family in ALL_LAYERS_SLIDE
        if slides.setdefault(layer, this) != this:  # a block that is used in both ways
            return None
    window = config.sliding_window if any(slides.values()) else None
    return slides if window is None or window >= 1 else None


def convert_decoder(decoder: Any, slides: dict[nn.Module, bool]) -> None:
    for layer, this in slides.items():
        vars(layer)["fp8_slides"] = this
        if decoder.config._attn_implementation == "eager":
            home = next(c for c in type(layer).__mro__ if c.__module__.startswith("transformers."))
            vars(layer)["fp8_eager"] = sys.modules[home.__module__].eager_attention_forward
    decoder.register_forward_pre_hook(_DescribeMask(), with_kwargs=True)
    decoder.config._attn_implementation = _IMPLEMENTATIONS[decoder.config._attn_implementation]


def _can_route(decoder: Any, family: str) -> bool:
    """Whether it is causal, its attention is transformers' own, and no other code sees its mask."""
    import transformers

    config, sdpa = decoder.config, transformers.AttentionInterface()["sdpa"]
    is_eager = config._attn_implementation == "eager" and family in EAGER_FAMILIES
    if (
        not (is_eager or config._attn_implementation == "sdpa")
        or (is_eager and config.output_attentions)
        or not sdpa.__module__.startswith("transformers.")
        or other_layer_types(config)
        or has_keyword_hooks(decoder)
        or not getattr(config, "is_causal", True)
        or getattr(config, "use_bidirectional_attention", False)
        or len(_blocks(decoder)) > config.num_hidden_layers
    ):
        return False
    return all(
        len(layers) == 1  # a second would be cross attention
        and layers[0].is_causal
        and all(_is_original(x) and not sees_arguments(x) for x in (block, *layers))
        and layers[0].config is config
        and not (is_eager and has_hooks(layers[0]))  # which may read the probabilities
        for block, layers in _blocks(decoder)
    )


def _blocks(decoder: nn.Module) -> list[tuple[nn.Module, list[Any]]]:
    """Each block, with its attention layers."""
    blocks = [block for x in decoder.children() if isinstance(x, nn.ModuleList) for block in x]
    return [(block, [x for x in block.children() if hasattr(x, "is_causal")]) for block in blocks]


def _is_original(module: nn.Module) -> bool:
    homes = type(module).__module__, type(module).forward.__module__
    return "forward" not in vars(module) and all(x.startswith("transformers.") for x in homes)


class _DescribeMask:
    """The decoder's hook. Making one registers the implementation, in a new process too."""

    def __init__(self) -> None:
        import transformers
        from transformers.masking_utils import eager_mask, sdpa_mask

        for name, mask in zip(_IMPLEMENTATIONS.values(), (sdpa_mask, eager_mask), strict=True):
            transformers.AttentionInterface.register(name, _attend)
            transformers.AttentionMaskInterface.register(name, mask)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()

    def __call__(self, decoder: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        return args, kwargs | _in_place_of_a_mask(decoder, args, kwargs)


def _in_place_of_a_mask(decoder: Any, args: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    """The arguments that describe this call's mask, or none if it is left to transformers."""
    config, tokens = decoder.config, args[0] if args else kwargs.get("input_ids")
    x, ndim = (kwargs.get("inputs_embeds"), 3) if tokens is None else (tokens, 2)
    dropout = getattr(config, "attention_dropout", 0) or getattr(config, "attn_pdrop", 0)
    if (
        config._attn_implementation not in _IMPLEMENTATIONS.values()  # a ring has taken over
        or len(args) > 1
        or not (isinstance(x, Tensor) and x.ndim == ndim and x.numel())
        or kwargs.get("is_causal") is not None
        or not getattr(config, "is_causal", True)
        or unknown_option(kwargs, HARMLESS | _INPUTS)  # such as a cache
        or (decoder.training and (dropout or decoder.gradient_checkpointing))
        or not flash_is_enabled()  # as for second derivatives, which only the math kernel has
    ):
        return {}
    batch, length = x.shape[:2]
    ids: tuple[Tensor | None, ...] = (None, None)
    mask, positions = kwargs.get("attention_mask"), kwargs.get("position_ids")
    use_cache = config.use_cache if kwargs.get("use_cache") is None else kwargs["use_cache"]
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != (batch, length):
            return {}
        # Without sinks, "eager" gives padding that sees nothing the mean of all values.
        is_eager = config._attn_implementation == _IMPLEMENTATIONS["eager"]
        if is_eager and not hasattr(decoder.layers[0].self_attn, "sinks"):
            return {}
        # Padding is unseen, but sees the tokens before it, and its logits may count in the loss.
        key_ids = (mask.to(x.device) != 0).int() - 1
        ids = torch.zeros_like(key_ids), key_ids
    elif positions is not None and not use_cache:  # with a cache, transformers sees no documents
        if positions.shape not in ((1, length), (batch, length)):
            return {}
        ids = (documents_of(positions.to(x.device), batch),) * 2
    return {"attention_mask": x.new_empty((1, 1, 0, 0), dtype=torch.bool), _IDS: ids}


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, attention_mask: Any, **options: Any
) -> Any:
    from transformers.integrations.sdpa_attention import sdpa_attention_forward as sdpa

    eager = getattr(module, "fp8_eager", None)
    if _IDS not in options:
        return (eager or sdpa)(module, q, k, v, attention_mask, **options)
    query_ids, key_ids = options.pop(_IDS)
    window, scale = (
        module.config.sliding_window if module.fp8_slides else None,
        options.get("scaling"),
    )
    stores_scores = eager is not None or (q.is_cpu and k.shape != v.shape)
    if query_ids is None and (window is None or window >= q.shape[2]) and not stores_scores:
        return sdpa(module, q, k, v, None, **options)  # the call that `attention` makes on a GPU
    if (
        options.get("dropout")
        or unknown_option(options, HARMLESS | _INPUTS | (_EAGER_OPTIONS if eager else _OPTIONS))
        or k.shape[:3] != v.shape[:3]
        or (scale is not None and scale <= 0)
        or not (q.is_cpu or q.is_meta or (q.is_cuda and q.dtype != torch.float64))
    ):
        mask = _dense_mask(q, query_ids, key_ids, window)
        if eager is not None:
            mask = torch.where(mask, q.new_zeros(()), torch.finfo(q.dtype).min)
        return (eager or sdpa)(module, q, k, v, mask, **options)
    q, k, v = operands("apply", q, k, v, "sequence")
    cap, sinks = options.get("softcap"), options.get("s_aux")
    out = attend("apply", q, k, v, query_ids, key_ids, True, window, scale, cap, sinks)
    return out.transpose(1, 2).contiguous(), None


def _dense_mask(
    q: Tensor, query_ids: Tensor | None, key_ids: Tensor | None, window: int | None
) -> Tensor:
    """The mask that transformers would have built, for a layer that turns out to need it."""
    index = torch.arange(q.shape[2], device=q.device)
    back = index[None, None, :, None] - index
    visible = (back >= 0) if window is None else (back >= 0) & (back < window)
    if query_ids is None or key_ids is None:
        return visible
    return visible & (query_ids[:, None, :, None] == key_ids[:, None, None])
