"""Recomputation in backward, under every function transform and under `torch.compile`.

`torch.utils.checkpoint` rests on saved-tensor hooks, which `torch.func.grad` refuses. Here the
function runs on detached arguments, so that it saves nothing. A Function then ties its results to
the real arguments, and its backward runs it again under `vjp`.
"""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor, nn

from fp8fn._autograd import seal
from fp8fn._internals import dynamo_bypassing_wrapper, is_tracked, torch_pytree, version
from fp8fn._replay import Replay

P = ParamSpec("P")
R = TypeVar("R")


def remat(f: Callable[P, R]) -> Callable[P, R]:
    """`f`, keeping only its arguments for backward and recomputing the rest there.

    Arguments and results are pytrees. Random numbers, such as dropout's, and autocast are the same
    in both runs; a `torch.Generator` of your own must be an argument. `f` must not change its
    arguments. It may be a module, whose parameters and buffers then count as arguments.

    Pass in every tensor that is differentiated. One that `f` closes over still gets its gradient,
    but eager code then has to keep the activations that lead to it, and warns.

    >>> torch.func.grad(remat(lambda x: x.sin().square()))(torch.tensor(1.0))
    tensor(0.9093)
    """

    def wrapped(*args: P.args, **kwargs: P.kwargs) -> R:
        if isinstance(f, nn.Module):
            return remat_module(f, f, args, kwargs)
        return _remat(f, args, kwargs)

    return wrapped if torch.compiler.is_compiling() else functools.wraps(f, updated=())(wrapped)


def remat_module(module: nn.Module, f: Callable[..., R], args: Any, kwargs: Any) -> R:
    """`remat(f)(*args, **kwargs)`, where `f` reads the tensors that `module` holds right now.

    By the time of backward, `functional_call` has taken them out of the module again.
    """
    if torch.compiler.is_compiling() or not torch.is_grad_enabled():
        return _remat(f, args, kwargs)
    holder = _Holder(module, f)
    params, buffers = slots(holder)
    params |= {name: buffers.pop(name) for name in list(buffers) if is_tracked(buffers[name])}
    # Only the first run may update the buffers, and every run must start from the same ones.
    before = {name: buffer.clone() for name, buffer in buffers.items()}
    first = [buffers]

    def run(params: dict[str, Tensor], /, *args: Any, **kwargs: Any) -> R:
        buffers = first.pop() if first else {name: b.clone() for name, b in before.items()}
        return torch.func.functional_call(holder, params | buffers, args, kwargs, tie_weights=False)

    return _remat(run, (params, *args), kwargs)


def slots(module: nn.Module) -> tuple[dict[str, Tensor], dict[str, Tensor]]:
    """Parameters and buffers, under one name for each place that holds one, tied or not."""
    params: dict[str, Tensor] = {}
    buffers: dict[str, Tensor] = {}
    for prefix, owner in module.named_modules():
        params.update(owner.named_parameters(prefix, recurse=False, remove_duplicate=False))
        buffers.update(owner.named_buffers(prefix, recurse=False, remove_duplicate=False))
    return params, buffers


class _Holder(nn.Module):
    """Lets `functional_call` fill `module` and call something other than its `forward`."""

    def __init__(self, module: nn.Module, f: Callable[..., Any]) -> None:
        super().__init__()
        self.module = module
        self.f = functools.partial(f)  # not a submodule, even if it is a module

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.f(*args, **kwargs)


def _remat(f: Callable[..., R], args: Any, kwargs: Any) -> R:
    if not torch.is_grad_enabled():
        return f(*args, **kwargs)
    for arg in (*args, *kwargs.values()):
        if not isinstance(arg, Tensor) and hasattr(arg, "get_seq_length"):
            raise ValueError(
                "remat: recomputing would write to the key-value cache twice. Pass "
                "use_cache=False, or generate under torch.no_grad()."
            )
    if torch.compiler.is_compiling():
        # Dynamo traces `f` into a graph, whose arguments include all that `f` closes over.
        return dynamo_bypassing_wrapper(_remat_graph, lambda: f(*args, **kwargs))
    return _run(f, args, kwargs, compiled=False)


def _remat_graph(graph: Callable[..., R]) -> Callable[..., R]:
    return lambda *args: _run(graph, args, {}, compiled=True)


class _Region:
    """A call as a function from its tensor arguments to its floating-point results."""

    def __init__(self, f: Callable[..., Any], args: Any, kwargs: Any, compiled: bool) -> None:
        leaves, self.structure = torch_pytree.tree_flatten((args, kwargs))
        self.f, self.compiled = f, compiled
        self.replay = Replay(leaves, compiled=compiled)
        self.constants = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, Tensor)}

    def call(self, tensors: Sequence[Tensor]) -> Any:
        remaining = iter(tensors)
        leaves = [
            self.constants[i] if i in self.constants else next(remaining)
            for i in range(len(tensors) + len(self.constants))
        ]
        args, kwargs = torch_pytree.tree_unflatten(leaves, self.structure)
        return self.f(*args, **kwargs)

    def pullback(self, tensors: Sequence[Tensor], wanted: Sequence[bool]) -> Any:
        """The pullback to the `wanted` tensors."""

        def floats(*primals: Tensor) -> list[Tensor]:
            remaining = iter(primals)
            merged = [next(remaining) if w else t for t, w in zip(tensors, wanted, strict=True)]
            if self.compiled:  # a graph may update buffers; the compiler drops needless copies
                merged = [t.clone() for t in merged]
            return [result for result in _tensors(self.call(merged)) if _is_float(result)]

        primals = [t for t, w in zip(tensors, wanted, strict=True) if w]
        return torch.func.vjp(floats, *primals)[1]


def _tensors(tree: Any) -> list[Tensor]:
    return [leaf for leaf in torch_pytree.tree_leaves(tree) if isinstance(leaf, Tensor)]


def _is_float(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and (leaf.is_floating_point() or leaf.is_complex())


def _run(f: Callable[..., R], args: Any, kwargs: Any, *, compiled: bool) -> R:
    tensors = _tensors((args, kwargs))
    if not any(map(is_tracked, tensors)) and compiled:
        return f(*args, **kwargs)
    region = _Region(f, args, kwargs, compiled)
    versions = [version(t) for t in tensors]
    before = [t.clone() for t in tensors] if compiled else tensors
    with region.replay.first_run():
        leaves, structure = torch_pytree.tree_flatten(region.call([t.detach() for t in tensors]))
    changed = [version(t) != v for t, v in zip(tensors, versions, strict=True)]
    if any(c and (is_tracked(t) or not compiled) for t, c in zip(tensors, changed, strict=True)):
        raise ValueError(
            "remat: the function changed an argument in place, so it cannot be run again. "
            "Clone the argument inside it, or use an operation that is not in place."
        )
    results = [leaf for leaf in leaves if _is_float(leaf)]
    if any(map(is_tracked, results)):
        warnings.warn(
            "remat: the function closes over a tensor that is differentiated, so the activations "
            "that lead to it are kept. Pass that tensor as an argument.",
            stacklevel=4,
        )
    if not results or not any(map(is_tracked, tensors)):
        return torch_pytree.tree_unflatten(leaves, structure)
    tied = iter(_Recompute.apply(region, len(results), *results, *before))
    leaves = [next(tied) if _is_float(leaf) else leaf for leaf in leaves]
    return torch_pytree.tree_unflatten(leaves, structure)


class _Recompute(torch.autograd.Function):
    """Takes a region's results and then its arguments, and returns the results."""

    generate_vmap_rule = True

    @staticmethod
    def forward(region: _Region, count: int, *tensors: Tensor) -> tuple[Tensor, ...]:
        return tuple(result.detach() for result in tensors[:count])

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.region, ctx.count, *tensors = inputs
        ctx.save_for_backward(*tensors[ctx.count :])

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor) -> Any:
        region, saved = ctx.region, ctx.saved_tensors
        needs = ctx.needs_input_grad[2:]
        closed_over, wanted = needs[: ctx.count], needs[ctx.count :]
        grads: Sequence[Tensor] = ()
        if any(wanted):
            tensors = [t.detach() for t in saved]
            if region.compiled:
                after = cotangents[0].detach()
                tensors = [_after(t, after) if _is_float(t) else t for t in tensors]
            with torch.no_grad():
                with region.replay.later_run():
                    pullback = region.pullback(tensors, wanted)
                grads = pullback(list(cotangents), retain_graph=False, create_graph=False)
        remaining = iter(seal(grads, [*saved, *cotangents]))
        return (
            None,
            None,
            *(c if needed else None for c, needed in zip(cotangents, closed_over, strict=True)),
            *(next(remaining) if needed else None for needed in wanted),
        )


@torch.library.custom_op("fp8fn::after", mutates_args=())
def _after(x: Tensor, cotangent: Tensor) -> Tensor:
    """A copy of `x` that exists only once `cotangent` does.

    The compiler would otherwise merge the recomputation with the first run, or move it there.
    """
    return x.clone()


_after.register_fake(lambda x, cotangent: torch.empty_like(x))
_after.register_vmap(lambda info, in_dims, x, cotangent: (_after(x, cotangent), in_dims[0]))
