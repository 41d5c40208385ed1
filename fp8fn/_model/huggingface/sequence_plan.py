"""Finding out how a transformers language model can run on shards of its sequences.

All before its blocks runs on the whole sequence, so positions and lengths are right there. Names
only suggest where the blocks and their attention are. Runs on meta tensors decide.
"""

import inspect
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8fn._model.huggingface import anatomy, sequence_run
from fp8fn._model.huggingface.adapters import base_model
from fp8fn._model.huggingface.experts import experts_layout
from fp8fn._model.huggingface.masks import Grouping, MaskRule
from fp8fn._model.huggingface.modules import disable_cache, find_head
from fp8fn._model.huggingface.sequence_run import Layout, Moves, Run
from fp8fn._model.skeleton import weightless_copy
from fp8fn._model.token_flow import Fault, ShardError, TokenFlow

_LONG, _SHORT = 1_048_583, 2  # lengths of a shard: a prime beyond any threshold, and the least
_PRIMES = [n for n in range(3, 62) if all(n % k for k in range(2, n))]
_RECORDINGS = ("_output_attentions", "output_hidden_states", "output_router_logits")


class RingConfig(NamedTuple):
    """How one module's attention goes through the ring.

    Attributes:
        causal: None if the call says.
        caps: whether its own implementation heeds a soft cap.
        warms: whether its queries need Llama 4's temperature.
    """

    causal: bool | None
    window: int | None
    grouping: Grouping
    caps: bool
    warms: bool


class SequencePlan(NamedTuple):
    """How a model runs on shards.

    Attributes:
        embedding: the name of an embedding that need only see the shard.
        images: whether tokens that `token_type_ids` marks see later ones, which the ring lacks.
        no_ring: why attention gathers the sequence instead, if it does.
    """

    layout: Layout
    moves: Moves
    rings: dict[str, RingConfig]
    embedding: str | None
    images: bool
    no_ring: str | None

    @property
    def gathers(self) -> bool:
        return bool(self.layout.gathered or self.layout.rejoining)


def plan_sequence(module: Any) -> SequencePlan:
    """The first layout that works, of those that gather ever more. Raises if none does."""
    base = base_model(module)
    if not hasattr(base, "can_record_outputs") or find_head(base) is None:
        raise _refusal(module, "it is not a transformers causal language model")
    if not any(anatomy.block_lists(module, "")):
        raise _refusal(module, "none of its blocks holds a module that is recognised as attention")
    with torch.inference_mode(False), torch.no_grad():
        probe, gathered, reason = _Probe(module), list[str](), None
        kinds = {name: type(module.get_submodule(name)) for name in probe.attention}
        if foreign := _foreign_attention(module):
            gathered, reason = (
                list(kinds),
                f"its attention function {foreign!r} is not transformers'",
            )
        while isinstance(found := probe.search(gathered, reason), Fault):
            if len(gathered) == len(kinds):
                raise _refusal(module, _in_words(module, found))
            # First only attention of the kind that is at fault, and then all.
            kind = next((kinds[name] for name in kinds if _is_within(found.module, name)), None)
            more = [name for name in kinds if kinds[name] is kind and name not in gathered]
            gathered = gathered + more if more else list(kinds)
            reason = _in_words(module, found) if more else reason or _in_words(module, found)
    return found


def _foreign_attention(module: nn.Module) -> str | None:
    """The name of an implementation that the user has registered, which may compute anything."""
    import transformers

    functions = transformers.AttentionInterface()
    for name in (config._attn_implementation for config in _configs(module)):
        home = str(getattr(functions[name], "__module__", None)) if name in functions else None
        if home and not home.startswith(("transformers.", "fp8fn.")):
            return str(name)
    return None


def _is_within(name: str, outer: str) -> bool:
    return f"{name}.".startswith(f"{outer}.")


def _refusal(module: nn.Module, reason: str) -> ValueError:
    return ValueError(
        f"parallelize: the axis 'cp' cannot cut the sequences of {type(module).__name__}, "
        f"because {reason}. A model written by hand can call ring_attention itself."
    )


def _in_words(module: nn.Module, fault: Fault) -> str:
    kind = type(module.get_submodule(fault.module)).__name__
    return f"{fault.module!r}, a {kind}, {fault.deed}" if fault.module else f"it {fault.deed}"


def set_implementation(module: nn.Module, name: str) -> None:
    for config in _configs(module):
        config._attn_implementation = name


def _configs(module: nn.Module) -> list[Any]:
    """A block that PEFT has copied has a config of its own."""
    import transformers

    configs = (getattr(owner, "config", None) for owner in module.modules())
    return list(
        {id(x): x for x in configs if isinstance(x, transformers.PreTrainedConfig)}.values()
    )


class _Probe:
    """A weightless copy of a model, and the runs that try a layout on it."""

    def __init__(self, module: Any) -> None:
        self._original, self._model = module, weightless_copy(module).float().train()
        self._results: dict[Any, Any] = {}
        self._own = [(config, config._attn_implementation) for config in _configs(self._model)]
        disable_cache(self._model)
        for config, _ in self._own:
            vars(config).update({key: False for key in _RECORDINGS if vars(config).get(key)})
        owner: Any
        for owner in self._model.modules():
            if experts_layout(owner):
                owner.forward = _experts
            elif isinstance(owner, nn.Linear) and not owner.weight.is_floating_point():
                vars(owner)["forward"] = nn.Linear(
                    owner.in_features, owner.out_features, device="meta"
                ).forward
            if "gradient_checkpointing" in vars(owner):
                owner.gradient_checkpointing = False
        self._warm = {name: m for name, m in self._model.named_modules() if _has_temperature(m)}
        self._lists = dict(anatomy.block_lists(self._model, ""))
        blocks = itertools.chain(*self._lists.values())
        self.attention = [x for name in blocks for x in anatomy.attention_within(self._model, name)]
        self._whole = _whole_length(self._model)
        self._embedding = self._tokenwise_embedding()
        accepted = inspect.signature(base_model(self._model).forward).parameters
        takes_any = any(x.kind is x.VAR_KEYWORD for x in accepted.values())
        self._packed = ["input_ids"] + ["position_ids"] * (takes_any or "position_ids" in accepted)
        self._padded = ["input_ids", "attention_mask"]
        if "token_type_ids" in accepted:
            self._packed.append("token_type_ids")
            self._padded.append("token_type_ids")

    def search(self, gathered: list[str], reason: str | None) -> SequencePlan | Fault:
        """Code after or between the blocks may need whole sequences too."""
        blocks = [name for names in self._lists.values() for name in names]
        routing = [name for name, m in self._model.named_modules() if anatomy.routes_tokens(m)]
        decoders = [name for one in self._lists for name in anatomy.decoder_of(self._model, one)]
        faults = []
        for rejoining in [], [names[-1] for names in self._lists.values()], blocks:
            layout = Layout(blocks, gathered, rejoining, decoders if rejoining else [], routing)
            try:
                return self._plan(layout, reason)
            except ShardError as error:
                faults.append(error.args[0])
            if any(faults[-1].module.startswith(f"{name}.") for name in blocks):
                return faults[-1]
        return faults[0]

    def _plan(self, layout: Layout, no_ring: str | None) -> SequencePlan:
        for config, own in self._own:
            config._attn_implementation = own if own == "sdpa" else "eager"
        if has_ring := len(layout.gathered) < len(self.attention):
            set_implementation(self._model, sequence_run.IMPLEMENTATION)
        for layer in self._warm.values():
            layer.attn_temperature_tuning = not has_ring
        moves: Moves = {}
        packed, padded, short = (
            Run(self._model, layout, moves, self._whole, shard, shard == _SHORT, self._results)
            for shard in (_LONG, _LONG, _SHORT)
        )
        origin = packed(self._packed, self._embedding)
        padded(self._padded, self._embedding)
        if short(self._packed, None).digest != origin.digest:
            pairs = zip(packed.digests, short.digests, strict=False)
            name = next((one[0] for one, other in pairs if one != other), "")
            raise ShardError(Fault(name, "computes with the length of its input"))
        rings = {
            name: self._ring(name, packed.rules, padded.rules)
            for name in packed.rules | padded.rules
        }
        if has_ring and not rings:
            raise ShardError(Fault("", "does not call transformers' attention function"))
        embedding = self._embedding if packed.embeds_only and padded.embeds_only else None
        images = any(rule and rule.images for rule in padded.rules.values())
        return SequencePlan(layout, moves, rings, embedding, images, no_ring)

    def _ring(self, name: str, *rules: dict[str, MaskRule | None]) -> RingConfig:
        packed, padded = (one.get(name) for one in rules)
        config = getattr(self._original.get_submodule(name), "config", None)
        own = (config or base_model(self._original).config)._attn_implementation
        caps, warms = own != "sdpa" or not _sdpa_ignores_caps(), name in self._warm
        if packed is None and padded is None:
            return RingConfig(False if own == "eager" else None, None, Grouping(), caps, warms)
        if not (packed and padded) or (packed[:2], packed.grouping.chunk) != (
            padded[:2],
            padded.grouping.chunk,
        ):
            raise ShardError(Fault(name, "is called with masks of several kinds"))
        packs = packed.grouping.packs or "flash" in str(own)  # which reads the positions itself
        grouping = packed.grouping._replace(pads=padded.grouping.pads, packs=packs)
        return RingConfig(packed.causal, packed.window, grouping, caps, warms)

    def _tokenwise_embedding(self) -> str | None:
        try:
            embedding = base_model(self._model).get_input_embeddings()
            with torch.device("meta"), TokenFlow(_LONG, self._results) as flow:
                rows = embedding(torch.empty(1, _LONG, dtype=torch.int64))
            if flow.origin(rows).fault or rows.shape[:-1] != (1, _LONG):
                return None
        except Exception:  # whatever it is, it will get the whole sequence
            return None
        return next((name for name, m in self._model.named_modules() if m is embedding), None)


def _experts(x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
    """In place of stacked experts, which treat each token on its own."""
    for routing in (*args, *kwargs.values()):
        x = x + routing[..., :1] if isinstance(routing, Tensor) else x
    return x


def _has_temperature(layer: Any) -> bool:
    """Llama 4 scales queries by their index, which the ring can do in its place."""
    forward = inspect.unwrap(layer.forward)
    is_theirs = getattr(forward, "__qualname__", None) == "Llama4TextAttention.forward"
    return is_theirs and bool(layer.attn_temperature_tuning) and not layer.use_rope


def _sdpa_ignores_caps() -> bool:
    """Some versions of transformers do, and the others raise."""
    from transformers.integrations.sdpa_attention import sdpa_attention_forward

    x = torch.empty(1, 1, 2, 8, device="meta")
    try:
        sdpa_attention_forward(nn.Module(), x, x, x, None, softcap=1.0)
    except ValueError:
        return False
    return True


def _whole_length(model: nn.Module) -> int:
    """One that fits a table of positions, and that no other size is likely to equal."""
    sizes = {n for x in itertools.chain(model.parameters(), model.buffers()) for n in x.shape}
    configs = _configs(model)
    sizes |= {n for config in configs for n in vars(config).values() if isinstance(n, int)}
    limits = [getattr(config, "max_position_embeddings", None) for config in configs]
    limit = min((n for n in limits if isinstance(n, int) and n > 0), default=_LONG)
    free = [p for p in _PRIMES if all(n % p for n in sizes if n)] or [67]
    return max((p for p in free if p <= limit), default=free[0])
