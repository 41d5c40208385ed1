"""Running a model of any size on zeros, to learn which tensors each result is made from."""

import weakref
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch import Tensor

from fp8fn._internals import TorchDispatchMode, parameters, torch_pytree, written_parameters

Sources = frozenset[Hashable]

RANDOM = "a random number"  # no parameter has this name

_SMALL_WEIGHT, _SMALL_RESULT = 2**16, 2**23  # in elements


def zeros(shape: Iterable[int], dtype: torch.dtype, most: int = _SMALL_WEIGHT) -> Tensor:
    """With more than `most` elements, they take no memory."""
    size = torch.Size(shape)
    if size.numel() <= most:
        return torch.zeros(size, dtype=dtype, device="cpu")
    return torch.zeros((), dtype=dtype, device="cpu").expand(size)


def tensor_leaves(tree: Any) -> list[Tensor]:
    return [x for x in torch_pytree.tree_leaves(tree) if isinstance(x, Tensor)]


class Dataflow(TorchDispatchMode):
    """While active, each result gets the sources of the operator's arguments.

    Meta tensors would stop at the first branch on a value, so these are real. An operator that
    reads a large tensor from `zeros` is not run, and gives zeros.

    Attributes:
        place: if not None, a further source of each result that has any.
    """

    def __init__(self) -> None:
        super().__init__()
        self.place: Hashable = None
        self._sources: weakref.WeakKeyDictionary[Any, Sources] = weakref.WeakKeyDictionary()

    def sources(self, tensors: Iterable[Tensor]) -> Sources:
        return frozenset().union(*(self._sources.get(x.untyped_storage(), ()) for x in tensors))

    def mark(self, x: Tensor, source: Hashable) -> Tensor:
        """`x`, whose memory from now on has this source and no other."""
        self._sources[x.untyped_storage()] = frozenset([source])
        return x

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.is_view:
            return op(*args, **kwargs)
        inputs = tensor_leaves((args, kwargs))
        named = dict(zip([name for name, _ in parameters(op)], args, strict=False)) | kwargs
        written = tensor_leaves([named.get(name) for name in written_parameters(op)])
        if any(x.numel() > _SMALL_WEIGHT and not any(x.stride()) for x in inputs):
            result = written[0] if written else _zeros_for(op, args, kwargs)
        else:
            result = op(*args, **kwargs)
        name = op.name().partition("::")[2].partition(".")[0]
        reads_values = not (name.endswith("_like") or name.startswith("new_"))
        sources = self.sources(inputs if reads_values else ())
        if torch.Tag.nondeterministic_seeded in op.tags and self.place is None:
            sources |= {RANDOM}
        if sources and self.place is not None:
            sources |= {self.place}
        for x in (*tensor_leaves(result), *written) if sources else ():
            self._sources[x.untyped_storage()] = sources | self.sources([x])
        return result


def _zeros_for(op: Any, args: Any, kwargs: Any) -> Any:
    """Zeros in the shapes of the operator's results, unless those depend on values."""

    def on_meta(x: Tensor) -> Tensor:
        return torch.empty(x.shape, dtype=x.dtype, device="meta")

    meta_args, meta_kwargs = torch_pytree.tree_map_only(Tensor, on_meta, (args, kwargs))
    try:
        like = op(*meta_args, **meta_kwargs | ({"device": "meta"} if "device" in kwargs else {}))
    except (NotImplementedError, RuntimeError):
        return op(*args, **kwargs)
    return torch_pytree.tree_map_only(
        Tensor, lambda x: zeros(x.shape, x.dtype, _SMALL_RESULT), like
    )
