"""Recomputation in backward, under every function transform and under `torch.compile`."""

from __future__ import annotations  # Dynamo cannot evaluate P.args

import contextlib
import functools
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any, ParamSpec, TypeVar

import optree
import torch
from torch import Tensor, nn

from fp8fn._autodiff.recompute import run_eagerly, run_traced
from fp8fn._autodiff.snapshot import Snapshot
from fp8fn._internals import OPTREE_AS_TORCH, call_as_graph, is_tracked, tensor_dicts
from fp8fn._tree import partition

P = ParamSpec("P")
R = TypeVar("R")

Slot = tuple[dict[str, Any], str]  # where a module keeps a tensor: one of its dicts, and a name

# A module's lock is held while other tensors stand in for its own.
_LOCKS: weakref.WeakKeyDictionary[nn.Module, threading.RLock] = weakref.WeakKeyDictionary()


def remat(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, keeping only its arguments for backward and recomputing the rest there.

    Arguments and results are pytrees. Random numbers, such as dropout's, autocast and the variables
    that `f` closes over are the same in both runs. `f` must not change a tensor argument. It may
    be a module, a method of one or a closure over one, whose parameters and buffers then count as
    arguments.

    Pass in and return every other tensor that is differentiated. One that `f` closes over, or
    stores somewhere, still gets its gradient, but eager code then has to keep activations.

    >>> torch.func.grad(remat(lambda x: x.sin().square()))(torch.tensor(1.0))
    tensor(0.9093)
    """

    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        return remat_call(f, args, kwargs, f if isinstance(f, nn.Module) else None)

    return wrapped if torch.compiler.is_compiling() else functools.wraps(f, updated=())(wrapped)


def remat_call(f: Callable[..., R], args: Any, kwargs: Any, module: nn.Module | None) -> R:
    """`remat(f)(*args, **kwargs)`, where `f` may read the tensors that `module` holds right now."""
    if not torch.is_grad_enabled():
        return f(*args, **kwargs)
    if has_cache(args, kwargs):
        raise ValueError(
            "remat: recomputing would write to the key-value cache twice. Pass "
            "use_cache=False, or generate under torch.no_grad()."
        )
    if torch.compiler.is_dynamo_compiling():
        return call_as_graph(
            _remat_graph, lambda: f(*args, **kwargs), lambda: remat_call(f, args, kwargs, module)
        )
    return _remat_eagerly(f, (args, kwargs), f if module is None else module)


def has_cache(args: Any, kwargs: Any) -> bool:
    """Whether one of the arguments is a key-value cache of transformers."""
    given = (*args, *kwargs.values())
    return any(not isinstance(x, Tensor) and hasattr(x, "get_seq_length") for x in given)


def _remat_graph(graph: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(graph, torch.fx.GraphModule):
        return lambda: graph(False)

    def call(*args: Any) -> Any:
        tensors, rebuild = partition(args)
        return run_traced(lambda inputs: graph(*rebuild(inputs)), tensors)

    return call


@torch.compiler.disable
def _remat_eagerly(f: Callable[..., R], arguments: Any, root: Any) -> R:
    """The tensors of the modules that `root` reaches become arguments.

    By backward, a `functional_call` around this one has taken them away.
    """
    snapshot = Snapshot(root, arguments)
    tensors, rebuild = partition(arguments)
    count = len(tensors)
    params: list[Slot] = []
    buffers: list[Slot] = []

    def first(inputs: list[Tensor]) -> R:
        with _filled(params, inputs[count:], keep_rebound=True):
            return _call_on_copies(f, arguments, rebuild(inputs[:count]))

    def again(inputs: list[Tensor]) -> R:
        held = [*inputs[count:], *(x.clone() for x in before)]
        with (
            _locked(snapshot.modules),
            snapshot.restored((f, rebuild(inputs[:count]))) as (g, (args, kwargs)),
            _filled(params + buffers, held, keep_rebound=False),
        ):
            return g(*args, **kwargs)

    with _locked(snapshot.modules):
        for own_params, own_buffers in map(tensor_dicts, snapshot.modules):
            params += [(own_params, name) for name, x in own_params.items() if x is not None]
            for name, x in own_buffers.items():
                if x is not None:
                    (params if is_tracked(x) else buffers).append((own_buffers, name))
        # Only the first run may update the buffers, and every run must start from the same ones.
        before = [held[name].clone() for held, name in buffers]
        tensors += [held[name] for held, name in params]
        return run_eagerly(first, again, tensors, snapshot.generators)


@contextlib.contextmanager
def _filled(slots: list[Slot], tensors: list[Tensor], *, keep_rebound: bool) -> Iterator[None]:
    """For a while, the slots hold `tensors`."""
    before = [held[name] for held, name in slots]
    try:
        for (held, name), x in zip(slots, tensors, strict=True):
            held[name] = x
        yield
    finally:
        for (held, name), x, old in zip(slots, tensors, before, strict=True):
            if not keep_rebound or (name in held and held[name] is x):
                held[name] = old


@contextlib.contextmanager
def _locked(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Threads take turns to fill a module that they share."""
    with contextlib.ExitStack() as stack:
        for module in sorted((m for m in modules if any(tensor_dicts(m))), key=id):
            stack.enter_context(_LOCKS.setdefault(module, threading.RLock()))
        # A GPU's backward has a thread of its own, which would wait for these locks.
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        yield


def _call_on_copies(f: Callable[..., R], arguments: Any, copies: Any) -> R:
    """Call `f` on `copies`. What it does to a list or a dict is then done to the caller's too."""
    pairs = [(x, y) for x, y in zip(_nodes(arguments), _nodes(copies), strict=True) if x is not y]
    originals = {id(copy): original for original, copy in pairs}
    containers = [(x, copy, _contents(copy)) for x, copy in pairs if not isinstance(x, Tensor)]
    result = f(*copies[0], **copies[1])
    for original, copy, before in containers:
        if _contents(copy) == before:
            continue
        if isinstance(copy, dict):
            original.clear()
            original.update({key: originals.get(id(x), x) for key, x in copy.items()})
        elif isinstance(copy, list):
            original[:] = [originals.get(id(x), x) for x in copy]
        else:
            raise ValueError(
                f"remat: the function changed an argument of type {type(copy).__name__}, of "
                "which it gets a copy. Return the new value instead."
            )
    return result


def _nodes(tree: Any) -> list[Any]:
    nodes: list[Any] = []
    optree.tree_leaves(tree, nodes.append, **OPTREE_AS_TORCH)  # type: ignore[arg-type]
    return nodes


def _contents(container: Any) -> tuple[list[Any], list[int]]:
    children, structure = optree.tree_flatten(
        container, lambda node: node is not container, **OPTREE_AS_TORCH
    )
    return structure.entries(), list(map(id, children))
