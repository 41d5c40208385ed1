"""A transformers language model whose blocks each see a shard of the sequence.

The model gets whole inputs. A `SequencePlan` says where tensors are sharded or gathered, and what
each attention's mask would have hidden. transformers builds no mask for the ring.
"""

import functools
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._internals import has_hooks
from fp8fn._layers.attention import check_sinks, operands
from fp8fn._model.context import Converted, mix_in
from fp8fn._model.huggingface.attention import unknown_option
from fp8fn._model.huggingface.masks import Grouping, Ids
from fp8fn._model.huggingface.sequence_plan import RingConfig, SequencePlan, set_implementation
from fp8fn._model.huggingface.sequence_run import OPTIONS
from fp8fn._model.places import Path, changed_at

_IMPLEMENTATION = "fp8fn_ring"

Places = tuple[tuple[Path, int], ...]  # tensors, each with its dim of tokens


@dataclass(frozen=True)
class Transport:
    """What the axis does.

    Attributes:
        shard, gather: functions of a tensor, its dim of tokens and the whole length.
        ring: the attention of shards.
    """

    shard: Callable[[Tensor, int, int], Tensor]
    gather: Callable[[Tensor, int, int], Tensor]
    ring: Callable[..., Tensor]


@dataclass(frozen=True)
class Shards:
    """What the modules share during one call.

    Attributes:
        ids: this rank's, for each of the model's groupings.
        embeds_shard: whether the embedding may leave out other ranks' tokens.
        known: pairs of a whole tensor and its shard, so that blocks share one copy.
    """

    transport: Transport
    length: int
    ids: tuple[Ids, ...]
    embeds_shard: bool
    known: list[tuple[Tensor, Tensor]]

    def shard(self, dim: int, remember: bool, x: Tensor) -> Tensor:
        for whole, shard in self.known:
            if whole is x:
                return shard
        if x.shape[dim] != self.length:
            raise ValueError(
                f"apply: on the axis 'cp', a block expects all {self.length} tokens in dim {dim} "
                f"of a tensor of shape {list(x.shape)}. Every input must be of whole sequences."
            )
        shard = self.transport.shard(x, dim, self.length)
        if remember:
            self.known.append((x, shard))
        return shard

    def gather(self, dim: int, x: Tensor) -> Tensor:
        return self.transport.gather(x, dim, self.length)

    def moved(self, tree: Any, places: Places, to_shard: bool) -> Any:
        for index, (path, dim) in enumerate(places):
            # The first may be the hidden states, which are large and which no other block gets.
            shard = functools.partial(self.shard, dim, index > 0)
            tree = changed_at(
                tree, path, shard if to_shard else functools.partial(self.gather, dim)
            )
        return tree


class Resharded(Converted):
    """A block, which shards its arguments, or attention, which gathers them."""

    fp8_places: tuple[
        Places, Places, bool
    ]  # of its arguments and its result; whether it is a block

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        shards, (arguments, result, is_block) = self.fp8_context.shards, self.fp8_places
        args, kwargs = shards.moved((args, kwargs), arguments, is_block)
        return shards.moved(super().forward(*args, **kwargs), result, not is_block)


class ShardEmbedding(Converted):
    """Embeds this rank's tokens. It returns a stand-in for all, which blocks exchange for those."""

    def forward(self, input: Tensor) -> Tensor:
        shards = self.fp8_context.shards
        if not shards.embeds_shard:
            return super().forward(input)
        rows = super().forward(shards.shard(1, False, input))
        stand_in = rows.new_full((), torch.nan).expand(*input.shape, rows.shape[-1])
        shards.known.append((stand_in, rows))
        return stand_in


class RingAttention(Converted):
    fp8_ring: RingConfig
    fp8_grouping: int  # the index of its ids


def open_attention(module: nn.Module, plan: SequencePlan) -> None:
    """The changes that belong inside a recomputed block."""
    import transformers

    transformers.AttentionInterface.register(_IMPLEMENTATION, _attend)
    if plan.rings:
        set_implementation(module, _IMPLEMENTATION)
    groupings = groupings_of(plan)
    for name, ring in plan.rings.items():
        layer: Any = module.get_submodule(name)
        mix_in(layer, RingAttention, fp8_ring=ring, fp8_grouping=groupings.index(ring.grouping))
        if ring.warms:
            layer.attn_temperature_tuning = False
    _reshard(module, plan, plan.layout.gathered, False)
    if plan.no_ring:
        warnings.warn(f"parallelize: {gathering_note(plan)}.", stacklevel=6)


def open_blocks(module: nn.Module, plan: SequencePlan) -> None:
    """The changes that go around all others."""
    for name, owner in module.named_modules():
        runs_blocks = any(key.startswith(f"{name}.") for key, _ in plan.moves)
        if owner.training and getattr(owner, "layerdrop", 0) and runs_blocks:
            raise ValueError(
                f"parallelize: {name!r} drops blocks at random, and the ranks of the axis 'cp' "
                "would not agree on which. Set the config's layerdrop to 0."
            )
    _reshard(module, plan, plan.layout.blocks, True)
    _reshard(module, plan, plan.layout.decoders, False)
    if plan.embedding is not None:
        watched = (module.get_submodule(name) for name in (plan.embedding, *plan.layout.blocks))
        if not any(map(has_hooks, watched)):  # they would see the stand-in
            mix_in(module.get_submodule(plan.embedding), ShardEmbedding)


def _reshard(module: nn.Module, plan: SequencePlan, names: list[str], is_block: bool) -> None:
    for name in dict.fromkeys(names):
        moves = [plan.moves.get((name, part)) for part in ("arguments", "result")]
        if moves != [None, None]:
            places = (
                tuple((p, dim) for p, dim in (x or {}).items() if dim is not None) for x in moves
            )
            mix_in(module.get_submodule(name), Resharded, fp8_places=(*places, is_block))


def gathering_note(plan: SequencePlan) -> str:
    count = sum((name, "arguments") in plan.moves for name in plan.layout.gathered)
    return (
        f"on the axis 'cp', {count} of {count + len(plan.rings)} attention modules gather the "
        "whole sequence, which saves them no time or memory. They cannot use the ring: "
        f"{plan.no_ring}"
    )


def groupings_of(plan: SequencePlan) -> list[Grouping]:
    return list(dict.fromkeys(ring.grouping for ring in plan.rings.values()))


def first_input(args: Any, kwargs: Any) -> Tensor:
    inputs = (*args, kwargs.get("input_ids"), kwargs.get("inputs_embeds"), *kwargs.values())
    return next(x for x in inputs if isinstance(x, Tensor))


def sequence_of(args: Any, kwargs: Any) -> Tensor:
    """An empty tensor that is as long as the first input: ids [..., length] or vectors."""
    if keeps_some_logits(kwargs):
        raise ValueError("apply: logits_to_keep cannot work while the tokens are cut over ranks.")
    x = first_input(args, kwargs)
    return x.new_empty((x.shape[-2 if x.is_floating_point() else -1], 0), dtype=torch.uint8)


def keeps_some_logits(kwargs: Any) -> bool:
    keep = kwargs.get("logits_to_keep", 0)
    return not isinstance(keep, int) or keep != 0


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    if options.get("dropout"):
        raise ValueError(
            "apply: this attention needs dropout, which the axis 'cp' lacks. Set its rate in the "
            "config, such as attention_dropout or attn_pdrop, to 0."
        )
    lacking = {"a mask": attention_mask}
    lacking["to be called in another way"] = not isinstance(module, RingAttention)
    if name := unknown_option(lacking, set()) or unknown_option(options, OPTIONS):
        raise ValueError(f"apply: this attention needs {name}, which the axis 'cp' lacks.")
    config, shards, causal = module.fp8_ring, module.fp8_context.shards, options.get("is_causal")
    causal = getattr(module, "is_causal", True) if causal is None else causal
    causal = causal if config.causal is None else config.causal
    if config.warms:
        index = shards.shard(0, False, torch.arange(shards.length, device=query.device))
        steps = torch.floor((index.float() + 1) / module.floor_scale)
        query = (query * (torch.log1p(steps) * module.attn_scale + 1)[:, None]).to(query.dtype)
    q, k, v = operands("apply", query, key, value, "local sequence")
    cap, sinks = options.get("softcap") if config.caps else None, options.get("s_aux")
    check_sinks("apply", sinks, q)
    out = shards.transport.ring(
        q, k, v, *shards.ids[module.fp8_grouping], causal, config.window,
        options.get("scaling"), cap, sinks, length=shards.length,
    )  # fmt: skip
    return out.transpose(1, 2).contiguous(), None
