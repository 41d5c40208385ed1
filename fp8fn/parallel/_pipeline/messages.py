"""What one stage hands to the next: tensors, and in JSON how they are nested."""

import itertools
from collections.abc import Callable, Container, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._quantized import Quantized

Form = Any  # JSON: a scalar, or a dict with one of the keys "tensor", "tuple", "list" and "dict"
Path = tuple[Any, ...]

_SCALARS = (type(None), bool, int, float, str)


class Entry(NamedTuple):
    """A tensor in a form. One that nothing reads is not sent."""

    shape: list[int]
    dtype_name: str
    requires_grad: bool
    is_sent: bool

    @property
    def dtype(self) -> torch.dtype:
        return getattr(torch, self.dtype_name)


class Message(NamedTuple):
    form: Form
    tensors: list[Tensor]


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def dtype_of(x: Tensor | Quantized) -> torch.dtype:
    return x.carrier.dtype if isinstance(x, Quantized) else x.dtype


def pack(tree: Any, unread: Container[Path] = ()) -> Message:
    """Raises TypeError with the name of a class that cannot be sent."""
    tensors = []

    def form(node: Any, path: Path) -> Form:
        if isinstance(node, Tensor):
            is_sent = path not in unread
            tensors.extend([node] * is_sent)
            return {"tensor": [[*node.shape], dtype_name(node.dtype), node.requires_grad, is_sent]}
        if type(node) in (tuple, list):
            return {type(node).__name__: [form(x, (*path, i)) for i, x in enumerate(node)]}
        if _is_dict(node) and all(isinstance(key, _SCALARS) for key in node):
            return {"dict": [[key, form(x, (*path, key))] for key, x in node.items()]}
        if isinstance(node, _SCALARS):
            return node
        raise TypeError(type(node).__name__)

    return Message(form(tree, ()), tensors)


def _is_dict(node: Any) -> bool:
    """transformers' outputs are mappings too, but are read by attribute and by index."""
    return isinstance(node, Mapping) and not hasattr(node, "to_tuple")


def build(form: Form, make: Callable[[Path, Entry], Any], path: Path = ()) -> Any:
    """The tree of this form, with what `make` gives for each tensor."""
    if not isinstance(form, dict):
        return form
    ((kind, content),) = form.items()
    if kind == "tensor":
        return make(path, Entry(*content))
    if kind == "dict":
        return {key: build(x, make, (*path, key)) for key, x in content}
    items = [build(x, make, (*path, i)) for i, x in enumerate(content)]
    return tuple(items) if kind == "tuple" else items


def unpack(message: Message, device: torch.device) -> Any:
    """The tree, with a `placeholder` for each tensor that was not sent."""
    rest: Iterator[Tensor] = iter(message.tensors)
    return build(
        message.form,
        lambda _, x: next(rest) if x.is_sent else placeholder(x.shape, x.dtype, device),
    )


def entries(form: Form) -> list[Entry]:
    """Those of the tensors that are sent, in their order."""
    found: list[Entry] = []
    build(form, lambda _, entry: found.append(entry))
    return list(itertools.compress(found, [entry.is_sent for entry in found]))


def placeholder(shape: Any, dtype: torch.dtype, device: torch.device) -> Tensor:
    """It takes no memory, and is NaN, so that no result can depend on it unnoticed."""
    value = torch.nan if dtype.is_floating_point else 0
    return torch.full((), value, dtype=dtype, device=device).expand(shape)
