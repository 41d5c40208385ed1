"""Stand-ins for a head's logits and for their cross-entropy, which note what a model does to them.

They are no tensors, so nothing can read a value from them. An operation that the chunked loss
cannot reproduce raises NotImplementedError.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn._layers.cross_entropy import IGNORED, Classifier


def refuse(cause: str) -> NoReturn:
    raise NotImplementedError(
        f"loss: this model {cause}. Use apply(..., labels=labels).loss, which holds all the logits."
    )


def _refusing(name: str) -> Callable[..., NoReturn]:
    return lambda self, *args: self.refuse(name)


class _StandIn:
    cause: str

    def refuse(self, operation: str) -> NoReturn:
        refuse(f"{self.cause}, by {operation}")

    def __getattr__(self, name: str) -> Any:
        if not name.startswith("_") and hasattr(Tensor, name):
            self.refuse(name)
        raise AttributeError(name)

    __add__ = __radd__ = _refusing("an addition")
    __sub__ = __rsub__ = __neg__ = _refusing("a subtraction")
    __mul__ = __rmul__ = __matmul__ = __rmatmul__ = __pow__ = _refusing("a product")
    __truediv__ = __rtruediv__ = _refusing("a division")
    __lt__ = __le__ = __gt__ = __ge__ = __abs__ = _refusing("a comparison")
    __getitem__ = __setitem__ = _refusing("indexing")

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.__name__
        if name not in _FUNCTIONS or not args or not isinstance(args[0], Logits):
            refuse(f"{cls.cause}, by {name}")
        return _FUNCTIONS[name](*args, **(kwargs or {}))


class Logits(_StandIn):
    """`gain * tanh(scale * y)` for the result y of `head`, or `scale * y` if `gain` is None.

    Attributes:
        start, classes: the first class that this rank's `head` has, and the number on all ranks.
        lead: the shape without its last dim.
        tokens: once some were left out, each remaining one's index among those of the head.
    """

    cause = "changes its logits after its head, or reads them"

    def __init__(self, head: Classifier, dtype: torch.dtype, start: int, classes: int) -> None:
        self.head, self.dtype, self.start, self.classes = head, dtype, start, classes
        self.device, self.lead = head.x.device, tuple(head.x.shape[:-1])
        self.scale: float = 1.0
        self.gain: float | None = None
        self.tokens: Tensor | None = None
        # Changes in place to all that may share memory, and how many of them this one has seen.
        self._changes, self._seen = [0], 0

    def copy(self) -> "Logits":
        if self._seen != self._changes[0]:
            self.refuse("a change in place to what may be a view of them")
        other = Logits(self.head, self.dtype, self.start, self.classes)
        other.lead, other.tokens = self.lead, self.tokens
        other.scale, other.gain = self.scale, self.gain
        other._changes, other._seen = self._changes, self._seen
        return other

    def _become(self, other: "Logits") -> "Logits":
        self.head, self.scale, self.gain = other.head, other.scale, other.gain
        self._changes[0] = self._seen = self._seen + 1
        return self

    def _with_head(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> "Logits":
        other = self.copy()
        other.head = Classifier(x, weight, bias, self.head.bins, self.head.recipe)
        return other

    @property
    def capping(self) -> tuple[float, float | None]:
        """`logit_scale` and `softcap`. tanh is odd, so the sign of the gain can move inside."""
        return (self.scale, None) if self.gain is None else (self.scale * self.gain, abs(self.gain))

    @property
    def shape(self) -> tuple[int, ...]:
        return (*self.lead, self.classes)

    @property
    def ndim(self) -> int:
        return len(self.lead) + 1

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def to(self, *args: Any, **kwargs: Any) -> "Logits":
        """The loss takes the logits in fp32 or better, whatever they are converted to."""
        other = self.copy()
        for given in (*args, *kwargs.values()):
            dtype = given.dtype if isinstance(given, Tensor) else given
            if isinstance(dtype, torch.dtype):
                if not dtype.is_floating_point or dtype.itemsize < 2:
                    self.refuse(f"a conversion to {dtype}")
                other.dtype = dtype
        return other

    type_as = contiguous = clone = to

    def mul(self, factor: Any) -> "Logits":
        x, weight, bias, _, _ = self.head
        if isinstance(factor, Tensor) and factor.ndim == 0 and self.gain is None:
            return self._with_head(x * factor, weight, None if bias is None else bias * factor)
        if not isinstance(factor, (int, float)) or not 0 < abs(factor) < math.inf:
            self.refuse("a factor that is neither a number nor, before any cap, a scalar tensor")
        other = self.copy()
        if self.gain is None:
            other.scale = self.scale * factor
        else:
            other.gain = self.gain * factor
        return other

    def div(self, divisor: Any) -> "Logits":
        return self.mul(1 / divisor if isinstance(divisor, (int, float, Tensor)) else None)

    def tanh(self) -> "Logits":
        if self.gain is not None:
            self.refuse("a second tanh")
        other = self.copy()
        other.gain = 1.0
        return other

    def add(self, term: Any) -> "Logits":
        """A number for each class, before any cap, joins the bias."""
        is_vector = isinstance(term, Tensor) and 0 < term.ndim <= self.ndim
        if (
            self.gain is not None
            or not is_vector
            or not term.numel() == term.shape[-1] == self.classes
        ):
            self.refuse("adding anything but a bias")
        x, weight, bias, _, _ = self.head
        term = term.flatten()[self.start : self.start + weight.shape[0]] / self.scale
        return self._with_head(x, weight, term if bias is None else bias + term)

    def mul_(self, factor: Any) -> "Logits":
        return self._become(self.mul(factor))

    def div_(self, divisor: Any) -> "Logits":
        return self._become(self.div(divisor))

    def add_(self, term: Any) -> "Logits":
        return self._become(self.add(term))

    def tanh_(self) -> "Logits":
        return self._become(self.tanh())

    __mul__ = __rmul__ = mul  # type: ignore[assignment]
    __truediv__, __add__ = div, add  # type: ignore[assignment]
    __imul__, __itruediv__, __iadd__ = mul_, div_, add_

    def reshape(self, *shape: Any) -> "Logits":
        *lead, last = shape[0] if isinstance(shape[0], (tuple, list)) else shape
        count, given = math.prod(self.lead), math.prod([n for n in lead if n != -1])
        lead = [count // max(given, 1) if n == -1 else n for n in lead]
        if last not in (-1, self.classes) or math.prod(lead) != count:
            self.refuse("a reshape that mixes tokens and classes")
        other = self.copy()
        other.lead = tuple(lead)
        other.tokens = None if self.tokens is None else self.tokens.reshape(lead)
        return other

    view = reshape

    def flatten(self, start_dim: int = 0, end_dim: int = -1) -> "Logits":
        start, end, shape = start_dim % self.ndim, end_dim % self.ndim + 1, self.shape
        return self.reshape(*shape[:start], math.prod(shape[start:end]), *shape[end:])

    def __getitem__(self, index: Any) -> "Logits":  # type: ignore[override]
        """Some of the tokens, none of them twice, and the first classes."""
        parts = list(index) if isinstance(index, tuple) else [index]
        masks = [part for part in parts if isinstance(part, Tensor) and part.dtype == torch.bool]
        plain = [part for part in parts if isinstance(part, (int, slice))]
        dots = [i for i, part in enumerate(parts) if part is ...]
        if len(masks) + len(plain) + len(dots) != len(parts):
            self.refuse("an index that is no slice, integer or mask")
        dims, other = len(plain) + sum([mask.ndim for mask in masks]), self.copy()
        if parts[-1] is not ... and (dots or dims == self.ndim):
            other = self._first_classes(parts.pop())
        if not all(part is ... or _is_everything(part) for part in parts):
            tokens = self.tokens
            if tokens is None:
                tokens = torch.arange(math.prod(self.lead), device=self.device).view(self.lead)
            other.tokens = tokens[tuple(parts)]
            other.lead = tuple(other.tokens.shape)
        return other

    def _first_classes(self, part: Any) -> "Logits":
        if not isinstance(part, slice) or part.start not in (None, 0) or part.step not in (None, 1):
            self.refuse("taking other classes than the first")
        if part.stop is None:
            return self.copy()
        classes = (
            max(self.classes + part.stop, 0) if part.stop < 0 else min(part.stop, self.classes)
        )
        (x, weight, bias, _, _), rows = self.head, max(classes - self.start, 0)
        other = self._with_head(x, weight[:rows], None if bias is None else bias[:rows])
        other.classes = classes
        return other

    # Last, since within the class these hide the builtins of their names.
    def dim(self) -> int:
        return self.ndim

    def float(self) -> "Logits":
        return self.to(torch.float32)


def _is_everything(part: Any) -> bool:
    return isinstance(part, slice) and part.start in (None, 0) and part.stop is part.step is None


class Loss(_StandIn):
    """The mean cross-entropy of `logits`, plus the `terms` that the model added to it."""

    cause = "has a loss of its own kind, which it makes from the cross-entropy"

    def __init__(
        self, logits: Logits, labels: Tensor, ignore_index: int, terms: Sequence[Any] = ()
    ) -> None:
        self.logits, self.labels, self.ignore_index = logits, labels, ignore_index
        self.terms, self.device, self.dtype = terms, logits.device, logits.dtype

    def add(self, term: Any) -> "Loss":
        if not isinstance(term, (int, float)) and not (isinstance(term, Tensor) and term.ndim == 0):
            self.refuse("adding anything but a scalar")
        return Loss(self.logits, self.labels, self.ignore_index, (*self.terms, term))

    def add_(self, term: Any) -> "Loss":
        self.terms = self.add(term).terms
        return self

    __add__ = __radd__ = add  # type: ignore[assignment]
    __iadd__ = add_


def _cross_entropy(
    input: Logits,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = IGNORED,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Loss:
    usual = weight is None and size_average is None and reduce is None and label_smoothing == 0
    if not usual or reduction != "mean" or input.ndim != 2 or target.is_floating_point():
        refuse("has a loss of its own kind, which is no plain mean of cross-entropies")
    return Loss(input.copy(), target, ignore_index)


_FUNCTIONS: dict[str, Callable[..., Any]] = {
    F.cross_entropy.__name__: _cross_entropy,
    "tanh": Logits.tanh,
    "mul": Logits.mul,
    "div": Logits.div,
}
