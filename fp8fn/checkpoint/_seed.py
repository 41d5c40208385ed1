"""A module's first parameters from a seed, one tensor at a time."""

import hashlib
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._checks import some
from fp8fn._internals import TorchDispatchMode, reset_method, torch_pytree
from fp8fn._model.skeleton import real_buffers, weightless_copy
from fp8fn.checkpoint._module import Sharder, Tensors


def from_seed(
    module: nn.Module, seed: int, specs: Any = None, mesh: DeviceMesh | None = None
) -> tuple[Tensors, Tensors]:
    """This rank's shards of new parameters for `module`, and its buffers.

    `module` may be on the meta device. It is not changed, nor is the global random state. Each
    tensor is made on the CPU by the module's own initialisers, `reset_parameters` and transformers'
    `_init_weights`, so the values are the same on every mesh. A rank holds its shards and one full
    tensor at most, and nothing is sent. Buffers that have values keep them.

    >>> params, buffers = from_seed(nn.LayerNorm(2, device="meta"), 0)
    >>> params
    {'weight': tensor([1., 1.]), 'bias': tensor([0., 0.])}
    """
    if not isinstance(seed, int):
        raise TypeError(f"from_seed: seed must be an integer, not {type(seed).__name__}.")
    sharder = Sharder("from_seed", module, specs, mesh)
    params = _initialize(sharder, dict(module.named_parameters()), seed)
    return params, complete_buffers(sharder, {}, seed)


def rebuild_buffers(module: nn.Module, stored: Tensors) -> Tensors:
    """All of `module`'s buffers: those in `stored`, and the others as its initialisers make them.

    So a checkpoint needs only the persistent ones, and outlives changes to the rest.
    """
    return complete_buffers(Sharder("rebuild_buffers", module, None, None), dict(stored))


def complete_buffers(sharder: Sharder, known: Tensors, seed: int = 0) -> Tensors:
    """All buffers: the `known` ones, then those with values, and the others from initialisers."""
    rest = {name: x for name, x in real_buffers(sharder.module).items() if name not in known}
    empty = {name: x for name, x in rest.items() if x.is_meta}
    buffers = {name: sharder.shard(name, x, x.dtype) for name, x in rest.items() if not x.is_meta}
    buffers |= known | _initialize(sharder, empty, seed)
    return {name: buffers[name] for name, _ in sharder.module.named_buffers()}


def _initialize(sharder: Sharder, wanted: Tensors, seed: int) -> Tensors:
    """Shards of the `wanted` tensors. Each has a random stream of its own."""
    if not wanted:
        return {}
    where, module = sharder.where, sharder.module
    skeleton, shards = weightless_copy(module), {}
    # The CPU generator reads 32 bits of a seed. Counting keeps a model's streams distinct.
    first = int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:4])
    names = [name for name, _ in (*module.named_parameters(), *module.named_buffers())]
    streams = {name: first + index for index, name in enumerate(names)}
    for name, like in wanted.items():
        if not sharder.holds(name):
            shards[name] = sharder.nothing_of(name, like.dtype)
            continue
        try:
            full = _full_tensor(skeleton, name, like, streams[name])
        except Exception as error:
            raise ValueError(
                f"{where}: cannot fill {name!r}. Its initialiser ran with all other tensors on the "
                f"meta device, and raised {type(error).__name__}: {error}"
            ) from error
        if full is not None:
            shards[name] = sharder.shard(name, full, like.dtype)
        del full
    if unfilled := [repr(name) for name in wanted if name not in shards]:
        raise ValueError(
            f"{where}: no initialiser fills {some(unfilled, 20)}. Give the module that holds each "
            "a reset_parameters method that sets all of it."
        )
    return shards


def _full_tensor(skeleton: nn.Module, name: str, like: Tensor, stream: int) -> Tensor | None:
    """The tensor, or None if the initialisers leave any of it unwritten."""
    if like.is_floating_point() or like.is_complex():
        x = _run(skeleton, name, like, stream, torch.nan)
        parts = torch.view_as_real(x) if x.is_complex() else x
        return None if x.numel() and parts.amax().isnan() else x
    x, other = (_run(skeleton, name, like, stream, fill) for fill in (0, 1))
    return x if torch.equal(x, other) else None


@torch.no_grad()
def _run(skeleton: nn.Module, name: str, like: Tensor, stream: int, fill: float) -> Tensor:
    """What the initialisers make of a tensor full of `fill`, the only real one in `skeleton`."""
    prefix, _, slot = name.rpartition(".")
    owner = skeleton.get_submodule(prefix)
    placeholder = getattr(owner, slot)
    with torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.default_generator.manual_seed(stream)
        x = torch.full(like.shape, fill, dtype=like.dtype)
        setattr(owner, slot, nn.Parameter(x, False) if isinstance(like, nn.Parameter) else x)
        with _NoMetaOperands():
            for initialiser in _initialisers(skeleton, prefix):
                initialiser()
    x = getattr(owner, slot).detach()
    setattr(owner, slot, placeholder)
    if x.is_meta or x.shape != like.shape:
        raise ValueError(f"it was replaced by a tensor of shape {list(x.shape)} on {x.device}")
    return x


class _NoMetaOperands(TorchDispatchMode):
    """Raises for `real.mul_(meta)` and its like, which torch skips without a word."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        inputs = [x for x in torch_pytree.tree_leaves((args, kwargs)) if isinstance(x, Tensor)]
        if any(x.is_meta for x in inputs) and any(x is result and not x.is_meta for x in inputs):
            raise ValueError(f"{op} needs the values of another tensor")
        return result


def _initialisers(root: nn.Module, prefix: str) -> Iterator[Callable[[], Any]]:
    """A submodule's initialisers, then those of each module around it, which may overrule them."""
    chain = [root]
    for child in prefix.split(".") if prefix else ():
        chain.insert(0, chain[0].get_submodule(child))
    for depth, owner in enumerate(chain):
        if reset := reset_method(owner):
            yield reset
        models: list[Any] = [m for m in chain[depth:] if hasattr(m, "base_model_prefix")]
        if models:
            yield partial(models[0]._init_weights, owner)
