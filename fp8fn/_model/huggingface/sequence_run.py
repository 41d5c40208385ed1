"""One run of a language model on meta tensors, with its blocks on a shard of the sequence."""

import contextlib
import contextvars
import functools
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fp8fn._model.huggingface.attention import HARMLESS, unknown_option
from fp8fn._model.huggingface.masks import MaskRule, read_mask
from fp8fn._model.places import Path, changed_at, tensors_in
from fp8fn._model.token_flow import Fault, Origin, ShardError, TokenFlow

IMPLEMENTATION = "fp8fn_probe"
# What the ring takes, and what only other libraries' kernels read.
OPTIONS = HARMLESS | {
    *("dropout", "scaling", "is_causal", "softcap", "s_aux", "sliding_window", "token_type_ids"),
    *("labels", "logits_to_keep", "mm_token_type_ids"),
}
_BATCH = 2
_RUN: contextvars.ContextVar["Run"] = contextvars.ContextVar("run")
_METADATA = ("__get__", "size", "dim", "is_floating_point", "untyped_storage")


class Layout(NamedTuple):
    """Where a run goes from the whole sequence to a shard and back, by the modules' names.

    Attributes:
        blocks: they get a shard of each argument that is whole.
        gathered: those within blocks that get the whole sequence, and return a shard.
        rejoining: the blocks whose result is gathered.
        decoders: if there are any, the modules around them, whose result is sharded again.
        routing: those that sort tokens by expert in a way of their own.
    """

    blocks: list[str]
    gathered: list[str]
    rejoining: list[str]
    decoders: list[str]
    routing: list[str]


# For a module's "arguments" or "result", each tensor's dim of tokens, from the end, if it moves.
Moves = dict[tuple[str, str], dict[Path, int | None]]


class Run(TorchFunctionMode):
    """Records `moves`, or with `replays` only follows them, so that `shard` may be any length.

    Attributes:
        rules: for each module that called the attention function, its mask's rule, if it had one.
        digests: each module's name and its result's digest, as they finished.
        embeds_only: whether the embedding's result went to the blocks, and nowhere else.
    """

    def __init__(
        self, model: Any, layout: Layout, moves: Moves, whole: int, shard: int, replays: bool,
        results: dict[Any, Any],
    ) -> None:  # fmt: skip
        super().__init__()
        self._modules = dict(model.named_modules())
        self.flow = TokenFlow(None if replays else shard, results)
        self.rules: dict[str, MaskRule | None] = {}
        self.digests: list[tuple[str, int]] = []
        self.embeds_only = False
        self._layout, self._moves, self._replays = layout, moves, replays
        self._whole, self._shard = whole, shard
        self._stack = [""]
        self._masks: dict[int, tuple[Tensor, MaskRule | None]] = {}
        self._embedded: list[Tensor] = []

    def __call__(self, names: list[str], embedding: str | None) -> Origin:
        """The origin of the logits, for the inputs with these names."""
        import transformers

        shape, flow, model = (_BATCH, self._whole), self.flow, self._modules[""]
        transformers.AttentionInterface.register(IMPLEMENTATION, _attend)
        transformers.AttentionMaskInterface.register(IMPLEMENTATION, _build_mask)
        with torch.device("meta"), self._hooks(embedding), flow, self:
            inputs = {name: torch.empty(shape, dtype=torch.int64) for name in names}
            for name, x in inputs.items():
                flow.mark(x, Origin(frozenset([name])))
            try:
                result = model(**inputs)
            except ShardError:
                raise
            except Exception as error:
                raise ShardError(self._cause(error)) from error
        logits = result.logits if hasattr(result, "logits") else next(tensors_in(result))[1]
        if fault := flow.origin(logits).fault:
            raise ShardError(fault)
        if logits.shape[:2] != (_BATCH, self._shard):
            raise ShardError(Fault("", "does not give one row of logits for each token"))
        self.embeds_only &= len(self._embedded) == 1
        return flow.origin(logits)

    def _cause(self, error: Exception) -> Fault:
        if self.flow.last_fault and self.flow.last_fault.module == self.flow.module:
            return self.flow.last_fault
        said = str(error).strip().partition("\n")[0][:200]
        said = re.sub(rf"\b{self._whole}\b", "length", re.sub(rf"\b{self._shard}\b", "shard", said))
        return Fault(self.flow.module, f"fails on a shard of the sequence ({said})")

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.embeds_only and getattr(f, "__name__", None) not in _METADATA:
            self.embeds_only = all(
                x is not self._embedded[0] for _, x in tensors_in((args, kwargs))
            )
        result = f(*args, **kwargs)
        if f in (torch.tensor, torch.as_tensor) and args and not isinstance(args[0], Tensor):
            self.flow.mark(result, Origin(digest=hash(repr(args[0]))))  # no operator sees the data
        return result

    @contextlib.contextmanager
    def _hooks(self, embedding: str | None) -> Iterator[None]:
        """Tokens move where a mixin would move them: inside the module's own hooks."""
        layout = self._layout
        with contextlib.ExitStack() as stack:
            stack.callback(_RUN.reset, _RUN.set(self))
            for name, module in self._modules.items():
                before, after = module.register_forward_pre_hook, module.register_forward_hook
                stack.enter_context(before(functools.partial(self._enter, name), prepend=True))
                stack.enter_context(after(functools.partial(self._leave, name)))
                is_block, is_gathered = name in layout.blocks, name in layout.gathered
                if is_block or is_gathered:
                    hook = functools.partial(self._move_arguments, name, is_block)
                    stack.enter_context(before(hook, with_kwargs=True))
                to_shard = is_gathered or name in layout.decoders
                if to_shard or name in layout.rejoining:
                    hook = functools.partial(self._move_result, name, to_shard)
                    stack.enter_context(after(hook, prepend=True))
                if name == embedding:
                    stack.enter_context(after(self._note_embedding, prepend=True))
            yield

    def _enter(self, name: str, *_: Any) -> None:
        self._stack.append(name)
        self._locate()

    def _leave(self, name: str, module: Any, args: Any, result: Any) -> None:
        self.digests.append((name, self.flow.origin(*(x for _, x in tensors_in(result))).digest))
        self._stack.pop()
        self._locate()

    def _locate(self) -> None:
        self.flow.module = self._stack[-1]
        self.flow.routing = any(name in self._stack for name in self._layout.routing)

    def _note_embedding(self, module: Any, args: Any, result: Any) -> None:
        is_usual = len(args) == 1 and tuple(args[0].shape) == (_BATCH, self._whole)
        self._embedded.append(result)
        self.embeds_only = is_usual and isinstance(result, Tensor)

    def _move_arguments(self, name: str, to_shard: bool, _: Any, args: Any, kwargs: Any) -> Any:
        return self._move((name, "arguments"), (args, kwargs), to_shard, None)

    def _move_result(self, name: str, to_shard: bool, _: Any, args: Any, result: Any) -> Any:
        return self._move((name, "result"), result, to_shard, 1)

    def _move(self, key: tuple[str, str], tree: Any, to_shard: bool, most: int | None) -> Any:
        old, new = (self._whole, self._shard) if to_shard else (self._shard, self._whole)
        moves, embeds_only = self._moves.setdefault(key, {}), self.embeds_only
        for path, x in list(tensors_in(tree))[:most]:
            dims = [dim - x.ndim for dim, size in enumerate(x.shape) if size == old]
            dim = dims[0] if len(dims) == 1 else None  # a mask has two, and stays whole
            if not self._replays and moves.setdefault(path, dim) != dim:
                raise ShardError(Fault(key[0], "gets the whole sequence in only some calls"))
            if (dim := moves.get(path)) is not None:
                tree = changed_at(tree, path, functools.partial(self._resized, dim, new))
        self.embeds_only = embeds_only
        return tree

    def _resized(self, dim: int, size: int, x: Tensor) -> Tensor:
        shape = list(x.shape)
        shape[dim] = size
        return self.flow.mark(x.new_empty(shape), self.flow.origin(x))

    def build_mask(self, function: Any, padding: Tensor | None) -> Tensor:
        """A stand-in that is good for nothing but to be handed to the attention function."""
        rule = read_mask(function, padding, self._inputs_of)
        mask = torch.empty(1, 1, 1, 1, dtype=torch.bool)
        self._masks[id(mask)] = mask, rule
        fault = Fault(self.flow.module, "has a mask that more than the attention function reads")
        return self.flow.mark(mask, Origin(fault=fault))

    def _inputs_of(self, tree: Any) -> frozenset[str]:
        origin = self.flow.origin(*(x for _, x in tensors_in(tree)))
        # Gemma 4 has this in place of the blocks of `token_type_ids`, to say that there are none.
        is_text = origin == self.flow.origin(torch.full((1,), -1))
        return frozenset(["token_type_ids"]) if is_text else origin.inputs

    def attend(self, module: Any, qkv: tuple[Tensor, ...], mask: Any, options: Any) -> Tensor:
        name, (q, _, v) = self.flow.module, qkv
        rule = self._masks.get(id(mask), (None, None))[1]
        if mask is not None and rule is None:
            raise ShardError(Fault(name, "has a mask of its own kind"))
        if option := unknown_option(options, OPTIONS):
            raise ShardError(Fault(name, f"gives its attention function the option {option}"))
        fits = all(x.ndim == 4 and (x.shape[0], x.shape[2]) == (_BATCH, self._shard) for x in qkv)
        if not fits or module is not self._modules[name]:
            raise ShardError(Fault(name, "attends to other keys than those of its own tokens"))
        if self.rules.setdefault(name, rule) != rule:
            raise ShardError(Fault(name, "is called with masks of several kinds"))
        sinks = [x for x in [options.get("s_aux")] if x is not None]
        origin = self.flow.origin(*qkv, *sinks)
        numbers = repr([options.get(key) for key in ("scaling", "softcap")])
        out = q.new_empty((_BATCH, self._shard, q.shape[1], v.shape[3]))
        return self.flow.mark(out, origin._replace(digest=hash((origin.digest, numbers))))


def _build_mask(*, mask_function: Any, attention_mask: Tensor | None = None, **_: Any) -> Tensor:
    return _RUN.get().build_mask(mask_function, attention_mask)


def _attend(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    return _RUN.get().attend(module, (query, key, value), attention_mask, options), None
