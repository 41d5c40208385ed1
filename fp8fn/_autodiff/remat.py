"""Recomputation in backward, under every function transform and under `torch.compile`."""

from __future__ import annotations  # Dynamo cannot evaluate P.args

import functools
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from fp8fn._autodiff.closures import Surroundings
from fp8fn._autodiff.recompute import run_graph, run_region
from fp8fn._internals import call_as_graph, is_tracked

P = ParamSpec("P")
R = TypeVar("R")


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
    around = Surroundings(f if module is None else module, args, kwargs)
    if not around.modules:
        return run_region(f, args, kwargs, around)
    return _remat_module(_Holder(around.modules, f), args, kwargs, around)


def has_cache(args: Any, kwargs: Any) -> bool:
    """Whether one of the arguments is a key-value cache of transformers."""
    given = (*args, *kwargs.values())
    return any(not isinstance(x, Tensor) and hasattr(x, "get_seq_length") for x in given)


def _remat_graph(graph: Callable[..., Any]) -> Callable[..., Any]:
    if not isinstance(graph, torch.fx.GraphModule):
        return lambda: graph(False)
    return lambda *args: run_graph(graph, *args)


def _remat_module(holder: nn.Module, args: Any, kwargs: Any, around: Surroundings) -> Any:
    """Make the modules' tensors arguments: by backward, `functional_call` has taken them away."""
    params, buffers = slots(holder)
    names = list(buffers)
    params |= {name: buffers.pop(name) for name in names if is_tracked(buffers[name])}
    # Only the first run may update the buffers, and every run must start from the same ones.
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    first = [buffers]

    def run(params: dict[str, Tensor], /, *args: Any, **kwargs: Any) -> Any:
        updated = names if first else []
        given = params | (first.pop() if first else {n: b.clone() for n, b in before.items()})
        tensors = dict(given)
        result = torch.func.functional_call(holder, tensors, args, kwargs, tie_weights=False)
        for name in updated:
            if tensors[name] is not given[name]:  # rebound, which functional_call has undone
                owner, _, attribute = name.rpartition(".")
                setattr(holder.get_submodule(owner), attribute, tensors[name])
        return result

    return run_region(run, (params, *args), kwargs, around)


def slots(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Parameters and buffers, under one name for each place that holds one, tied or not."""
    params: dict[str, Tensor] = {}
    buffers: dict[str, Tensor] = {}
    for prefix, owner in module.named_modules():
        params.update(owner.named_parameters(prefix, recurse=False, remove_duplicate=False))
        buffers.update(owner.named_buffers(prefix, recurse=False, remove_duplicate=False))
    return params, buffers


class _Holder(nn.Module):
    """Lets `functional_call` fill `modules` and call something other than their `forward`."""

    def __init__(self, modules: list[nn.Module], f: Callable[..., Any]) -> None:
        super().__init__()
        self.held = nn.ModuleList(modules)
        self.f = functools.partial(f)  # not a submodule, even if it is a module

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.f(*args, **kwargs)
