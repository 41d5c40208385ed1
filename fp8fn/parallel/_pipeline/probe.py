"""One run of a language model on a few tokens, which shows where it can be cut into stages."""

import functools
import warnings
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fp8fn._internals import tensor_dicts
from fp8fn._layers.cross_entropy import IGNORED
from fp8fn._model.huggingface.adapters import base_model
from fp8fn._model.huggingface.loss import shifted
from fp8fn._model.huggingface.modules import disable_cache, find_head, use_cpu_attention
from fp8fn._model.skeleton import real_buffers, weightless_copy
from fp8fn._names import join_name
from fp8fn.parallel._pipeline import messages
from fp8fn.parallel._pipeline.dataflow import Dataflow, Sources, tensor_leaves, zeros
from fp8fn.parallel._pipeline.messages import Form, Path

ROWS, LENGTH = 3, 7  # of the tokens. Few other dims have these sizes.
_HEAD = "the head's result"  # a source


class Result(NamedTuple):
    """A source: the tensor at `path` in what a block hands on."""

    block: int
    path: Path


class Inside(NamedTuple):
    """A source: a tensor that a block made and did not hand on."""

    block: int


@dataclass(frozen=True)
class Flow:
    """How values pass through a model. A slot is a place in a module that holds a parameter.

    A block hands on a pair: its result, and by their keys the `shared` arguments.

    Attributes:
        blocks: the names of those that run, in their order.
        reads: for each block, and then for the logits, the sources: slots, `Result` and `Inside`.
        forms: that of what each block hands on.
        shared: the positions or keywords of the arguments that are dicts in which blocks leave
            tensors for later ones, such as shared keys and values.
        lookups: for each embedding outside the blocks, the dims that it adds to its ids.
        shift: as from `label_shift`.
    """

    blocks: list[str]
    reads: list[Sources]
    forms: list[Form]
    shared: set[int | str]
    lookups: dict[str, tuple[int, ...]]
    shift: int | None


def refusal(module: nn.Module, cause: str) -> ValueError:
    name = type(base_model(module)).__name__
    return ValueError(f"parallelize: the axis 'pp' cannot cut {name} into stages, because {cause}.")


def probe(module: nn.Module, training: bool | None) -> Flow:
    """It needs no values, and changes neither `module` nor the random state."""
    if not hasattr(base_model(module), "config") or find_head(module) is None:
        raise refusal(module, "it is not a transformers language model")
    if (module.training if training is None else training) and any(
        getattr(owner, "layerdrop", 0) for owner in module.modules()
    ):
        raise refusal(module, "it skips blocks at random. Set the config's layerdrop to 0")
    for blocks in _lists(module):
        for with_labels in (True, False):  # its own loss may be what fails
            run = _Run(module, blocks, training)
            try:
                flow = run.flow(with_labels)
                break
            except _Unfit as error:
                raise refusal(module, str(error)) from None
            except Exception as error:  # each architecture has its own kinds
                if not with_labels:
                    cause = f"a trial on {ROWS} x {LENGTH} tokens raised {error!r:.300}"
                    raise refusal(module, cause) from error
        if flow is not None:
            return flow
    raise refusal(module, "it has no list of two or more blocks that it calls in turn")


def label_shift(module: nn.Module, training: bool | None) -> int | None:
    """How far ahead of a token its label is, if `labels` give a mean cross-entropy and no more."""
    try:
        return _Run(module, [], training).call(with_labels=True)[1]
    except Exception:  # as in `probe`. Then only `shift_labels` will do.
        return None


def _lists(module: nn.Module) -> Iterator[list[str]]:
    """The names of the items of each list, the largest first. It may be a vision tower's."""
    lists = {
        name: owner
        for name, owner in module.named_modules()
        if isinstance(owner, (nn.ModuleList, nn.Sequential)) and len(owner) > 1
    }
    outermost = [n for n in lists if not any(n.startswith(f"{outer}.") for outer in lists)]
    for name in sorted(outermost, key=lambda n: -sum(x.numel() for x in lists[n].parameters())):
        yield [join_name(name, key) for key, _ in lists[name].named_children()]


def shared_arguments(args: Any, kwargs: Any) -> dict[int | str, Any]:
    """The arguments that a block could leave something in."""
    pairs = (*enumerate(args), *kwargs.items())
    return {key: x for key, x in pairs if isinstance(x, MutableMapping)}


class _Unfit(Exception):
    pass


class _Run:
    """A copy of the module in fp32 with zeros for weights, and notes on its one call."""

    def __init__(self, module: nn.Module, blocks: list[str], training: bool | None) -> None:
        self.copy, self.dataflow = weightless_copy(module), Dataflow()
        self.blocks: list[str] = []  # those that have been called
        self.reads: list[Sources] = []
        self.forms: list[Form] = []
        self.shared: set[int | str] = set()
        self.lookups: dict[str, tuple[int, ...]] = {}
        self._behind_head: Sources = frozenset()
        if training is not None:
            self.copy.train(training)
        disable_cache(self.copy)
        use_cpu_attention(self.copy)
        self._fill(real_buffers(module))
        for name, owner in self.copy.named_modules():
            _use_plain_experts(getattr(owner, "config", None))
            if name in blocks:
                vars(owner)["forward"] = functools.partial(self._block, name, owner.forward)
            elif isinstance(owner, nn.Embedding):
                vars(owner)["forward"] = functools.partial(self._lookup, name, owner.forward)

    def _fill(self, buffers: Mapping[str, Tensor]) -> None:
        """Each slot gets a tensor of its own, so that tied ones can be told apart."""
        names = {id(x): name for name, x in self.copy.named_buffers()}
        for prefix, owner in self.copy.named_modules():
            for is_buffer, held in enumerate(tensor_dicts(owner)):
                for key, x in [item for item in held.items() if item[1] is not None]:
                    dtype = torch.float32 if x.is_floating_point() else x.dtype
                    held[key] = zeros(x.shape, dtype)
                    if not is_buffer:
                        self.dataflow.mark(held[key], join_name(prefix, key))
                    elif not buffers[names[id(x)]].is_meta:
                        held[key] = buffers[names[id(x)]].to("cpu", dtype)

    def call(self, with_labels: bool) -> tuple[Tensor, int | None]:
        """The logits, and the shift of the labels that gives the model's loss."""
        tokens = torch.arange(ROWS * LENGTH, device="cpu").view(ROWS, LENGTH) % 5 + 3
        labels, mask = tokens.masked_fill(tokens == 4, IGNORED), torch.ones_like(tokens)
        mask[0, -1] = 0
        options: dict[str, Any] = {"labels": labels, "attention_mask": mask} if with_labels else {}
        if asks_for_balancing(base_model(self.copy).config, {}):
            options["output_router_logits"] = False
        head = self.copy.get_submodule(find_head(self.copy) or "")
        head.register_forward_hook(lambda _, __, y: self._head(y))
        with (
            torch.random.fork_rng(devices=[]),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            warnings.catch_warnings(action="ignore"),  # the real calls will give them
        ):
            torch.default_generator.manual_seed(0)
            with torch.device("cpu"), self.dataflow:
                result = self.copy(input_ids=tokens, return_dict=True, **options)
        if not with_labels or result.logits.shape[:-1] != labels.shape:
            return result.logits, None
        if not self.dataflow.sources([result.loss]) <= self.dataflow.sources([result.logits]):
            return result.logits, None  # another term, which zeros for weights may hide
        logits = result.logits.flatten(0, 1)
        losses = [F.cross_entropy(logits, shifted(labels, n, IGNORED).flatten()) for n in (0, 1)]
        fits = [n for n, loss in enumerate(losses) if torch.allclose(loss, result.loss, 1e-6, 0)]
        return result.logits, fits[0] if len(fits) == 1 else None

    def flow(self, with_labels: bool) -> Flow | None:
        """None if the model does not call these blocks."""
        logits, shift = self.call(with_labels)
        if len(self.blocks) < 2:
            return None
        reads = [*self.reads, self.dataflow.sources([logits]) - {_HEAD} | self._behind_head]
        return Flow(self.blocks, reads, self.forms, self.shared, self.lookups, shift)

    def _block(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        dataflow, index = self.dataflow, len(self.blocks)
        if name in self.blocks:
            raise _Unfit(f"it calls {name!r} more than once")
        self.blocks.append(name)
        dicts = shared_arguments(args, kwargs)
        reads = dataflow.sources(tensor_leaves((args, kwargs, [dict(x) for x in dicts.values()])))
        dataflow.place = Inside(index)
        result = forward(*args, **kwargs)
        dataflow.place = None
        for key, x in dicts.items():
            if Inside(index) in dataflow.sources(tensor_leaves(dict(x))):
                self.shared.add(key)
        try:
            form, tensors = messages.pack(
                (result, {k: dicts[k] for k in dicts if k in self.shared})
            )
        except TypeError as error:
            raise _Unfit(f"{name!r} hands on a {error}, which cannot be sent") from None
        self.reads.append(reads | dataflow.sources(tensors))
        self.forms.append(form)
        rest = iter(tensors)
        result, contents = messages.build(
            form, lambda path, _: dataflow.mark(next(rest).clone(), Result(index, path))
        )
        for key, content in contents.items():
            dicts[key].update(content)
        return result

    def _head(self, y: Tensor) -> Tensor:
        """With noise, since zeros for weights give the same loss for any labels, or NaN."""
        self._behind_head |= self.dataflow.sources([y])
        return self.dataflow.mark(y.nan_to_num() + torch.randn_like(y), _HEAD)

    def _lookup(self, name: str, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = forward(*args, **kwargs)
        if self.dataflow.place is None and len(args) == 1 and not kwargs:
            ids = tuple(args[0].shape) if isinstance(args[0], Tensor) else None
            if ids and isinstance(result, Tensor) and result.shape[: len(ids)] == ids:
                self.lookups[name] = tuple(result.shape[len(ids) :])
        return result


def asks_for_balancing(config: Any, kwargs: Mapping[str, Any]) -> bool:
    """Whether a call with labels and these arguments adds a balancing loss."""
    asked = kwargs.get("output_router_logits")
    if asked is not None or not hasattr(config, "get_text_config"):
        return bool(asked)
    return bool(getattr(config.get_text_config(), "output_router_logits", False))


def _use_plain_experts(config: Any) -> None:
    """Other libraries' kernels may need a GPU."""
    if getattr(config, "_experts_implementation", None) is not None:
        config._experts_implementation = "eager"
