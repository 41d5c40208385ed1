"""Following a model's operators on meta tensors, to see whether each token is treated on its own.

The shard of the sequence has a prime length that no other size shares, so a dim holds tokens if its
size is a multiple of that. An operator that is not known to work token by token leaves a `Fault`
on its results, which whatever is computed from them inherits. An unused result thus does no harm.
"""

import functools
import math
from collections import Counter
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._internals import TorchDispatchMode, parameters, written_parameters

_MOST_CALLS = 10_000  # far more operators than a module calls that does not loop over its tokens
_CONSTANTS = {"empty", "empty_strided", "zeros", "ones", "full", "rand", "randn"}
_RESHAPES = {"view", "_unsafe_view"}
# They leave each value as it is, and whether they are called may depend on a size.
_LAYOUTS = _RESHAPES | {
    *("alias", "clone", "detach", "expand", "lift_fresh", "permute", "squeeze", "t", "transpose"),
    "unsqueeze",
}
# Besides those that torch tags as elementwise, and those that say along which dim they work.
_BY_TOKEN = _LAYOUTS | {
    *("_to_copy", "copy", "fill", "zero", "repeat", "stack", "view_as_complex", "view_as_real"),
    *("addmm", "baddbmm", "bmm", "mm", "mv", "embedding", "native_layer_norm", "_fused_rms_norm"),
    *("masked_fill", "where", "floor_divide"),
    *("gelu", "hardswish", "log_sigmoid_forward", "polar", "complex", "_prelu_kernel", "_conj"),
    *("constant_pad_nd", "index", "index_put"),
}
_ELEMENTWISE = {torch.Tag.pointwise, torch.Tag.nondeterministic_seeded}
_DIMS = {"dim", "dims", "dimension"}
_SIZES = {"size", "stride", "split_size", "split_sizes", "start", "end", "repeats"}
_COMPETING = {"cumsum", "topk", "_softmax"}  # along the tokens, they would contend for experts
_HOST_READS = {"_local_scalar_dense", "nonzero", "equal"}


class Fault(NamedTuple):
    """What a module does, in words that follow its name."""

    module: str
    deed: str


class Origin(NamedTuple):
    """Where a tensor came from.

    Attributes:
        inputs: the names of the model's inputs that it depends on.
        fault: the first on its way.
        digest: a hash of the operators that made it, and of their arguments other than sizes.
    """

    inputs: frozenset[str] = frozenset()
    fault: Fault | None = None
    digest: int = 0


class ShardError(Exception):
    """The run cannot go on. Its argument is a `Fault`."""


class TokenFlow(TorchDispatchMode):
    """Gives each tensor an `Origin`. A value that the host reads is zero.

    Attributes:
        module: the name of the module that is running, which its caller keeps up to date.
        routing: whether that one sorts its tokens by expert, which loses sight of them.
    """

    def __init__(self, length: int | None, results: dict[Any, Any]) -> None:
        """Without a `length`, nothing is a fault. `results` is a cache that runs may share."""
        super().__init__()
        self.module, self.routing = "", False
        self.last_fault: Fault | None = None
        self._length, self._results, self._calls = length, results, Counter[str]()
        self._origins: dict[int, tuple[Any, Origin]] = {}  # by storage, which views share

    def origin(self, *tensors: Tensor) -> Origin:
        found = [self._origins.get(id(x.untyped_storage()), (None, Origin()))[1] for x in tensors]
        if len(found) == 1:
            return found[0]
        fault = next((one.fault for one in found if one.fault), None)
        inputs = frozenset[str]().union(*(one.inputs for one in found))
        return Origin(inputs, fault, hash(tuple(one.digest for one in found)))

    def mark(self, x: Tensor, origin: Origin) -> Tensor:
        storage = x.untyped_storage()
        self._origins[id(storage)] = storage, origin
        return x

    def token_dims(self, x: Tensor) -> list[int]:
        length = self._length
        return [dim for dim, n in enumerate(x.shape) if length and n and n % length == 0]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._calls[self.module] += 1
        if self._calls[self.module] > _MOST_CALLS:
            raise ShardError(Fault(self.module, "loops over the sequence"))
        name, kwargs = op.overloadpacket.__name__.removesuffix("_"), kwargs or {}
        named = _defaults(op) | dict(zip(_defaults(op), args, strict=False)) | kwargs
        inputs = _tensors(named.values())
        if name in _CONSTANTS or name.startswith("new_") or name.endswith("_like"):
            inputs = []
        origin = self.origin(*inputs)
        copies_out = name == "_to_copy" and str(kwargs.get("device", "meta")) != "meta"
        if (name in _HOST_READS or copies_out) and inputs[0].is_meta:
            return self._read(name, inputs[0], origin, kwargs)
        if name == "split_with_sizes" and self.routing and not any(args[1]):  # sizes that were read
            args = args[0], [args[0].shape[named["dim"]], *args[1][1:]], *args[2:]
        if name == "index":  # a mask of rows selects them all
            args = args[0], [i.long() if _is_row_mask(i) else i for i in args[1]]
        result = self._run(op, args, kwargs, inputs)
        outputs = _tensors([result])
        if not origin.fault and outputs and (deed := self._deed(op, name, named, inputs, outputs)):
            self.last_fault = Fault(self.module, deed)
            origin = origin._replace(fault=self.last_fault)
        if name not in _LAYOUTS and not (name == "slice" and outputs[0].shape == inputs[0].shape):
            numbers = [x for key, x in named.items() if key not in _SIZES and _is_number(x)]
            origin = origin._replace(digest=hash((name, origin.digest, repr(numbers))))
        for x in outputs:
            self.mark(x, origin)
        return result

    def _read(self, name: str, x: Tensor, origin: Origin, kwargs: dict[str, Any]) -> Any:
        if origin.fault or (self.token_dims(x) and not self.routing):
            raise ShardError(origin.fault or Fault(self.module, "branches on its tokens' values"))
        if name == "nonzero":
            return self.mark(x.new_empty((1, x.ndim), dtype=torch.int64), origin)
        if name == "_to_copy":
            zero = torch.zeros((), dtype=kwargs.get("dtype") or x.dtype, device="cpu")
            return self.mark(zero.expand(x.shape), origin)
        return False if name == "equal" else torch.zeros((), dtype=x.dtype, device="cpu").item()

    def _run(self, op: Any, args: Any, kwargs: dict[str, Any], inputs: list[Tensor]) -> Any:
        """Most meta kernels are slow Python, and each block of a model calls the same ones."""
        if not any(x.is_meta for x in inputs) or op.is_view:
            return op(*args, **kwargs)
        if written_parameters(op) == ["self"] and torch.Tag.inplace_view not in op.tags:
            return args[0]
        args, key = _on_meta(args), (op, _key(args), _key(list(kwargs.items())))
        if key not in self._results:
            self._results[key] = op(*args, **kwargs)
        return _fresh(self._results[key])

    def _deed(
        self, op: Any, name: str, named: dict[str, Any], inputs: list[Tensor], outputs: list[Tensor]
    ) -> str | None:
        """What the operator does that depends on other tokens or on their number, if anything."""
        made = [self.token_dims(x) for x in outputs]
        if not any(map(self.token_dims, inputs)):
            counts = any(made) and (inputs or name in ("arange", "linspace", "eye", "randperm"))
            if counts and name not in ("expand", "repeat") and not self.routing:
                return f"numbers its tokens from the length of its input, by {name}"
            return None
        worked = _worked_dims(name, named, inputs[0], outputs[0])
        is_along = any(dim in worked for dim in self.token_dims(inputs[0]))
        if self.routing:
            return f"lets tokens compete, by {name}" if is_along and name in _COMPETING else None
        if any(len(dims) > 1 for dims in made):
            return f"relates each token to the others, by {name}"
        if (
            is_along
            or not made[0]
            or (name in _RESHAPES and self._scrambles(inputs[0], outputs[0]))
        ):
            return f"mixes tokens along the sequence, by {name}"
        is_known = _ELEMENTWISE.intersection(op.tags) or name in _BY_TOKEN or _DIMS & named.keys()
        if is_known and "attention" not in name:  # which has dropout, and so the tag
            return None
        return f"calls {name}, which is not known to work token by token"

    def _scrambles(self, x: Tensor, view: Tensor) -> bool:
        """Whether a reshape has put other elements in the tokens' place."""
        ends = [
            (y.shape[dim], math.prod(y.shape[dim + 1 :]))
            for y in (x, view)
            for dim in self.token_dims(y)[:1]
        ]
        return all(size == self._length for size, _ in ends) and ends[0] != ends[1]


@functools.cache
def _defaults(op: Any) -> dict[str, Any]:
    return dict(parameters(op))


def _worked_dims(name: str, named: dict[str, Any], x: Tensor, result: Tensor) -> Sequence[int]:
    """The dims of the first operand `x` along which elements meet or move."""
    if name in _LAYOUTS or name == "stack" or (name == "slice" and x.shape == result.shape):
        return []
    if name in ("index", "index_put"):
        return [dim for dim, index in enumerate(named["indices"]) if index is not None]
    if name == "constant_pad_nd":
        return [x.ndim - 1 - place // 2 for place, amount in enumerate(named["pad"]) if amount]
    if "normalized_shape" in named:
        return range(x.ndim - len(named["normalized_shape"]), x.ndim)
    if name in _BY_TOKEN:
        return []
    if not (keys := _DIMS & named.keys()):
        return []
    dims = named[keys.pop()]
    dims = [dims] if isinstance(dims, int) else dims or range(x.ndim)
    return [dim % max(x.ndim, 1) for dim in dims]


def _is_row_mask(index: Tensor | None) -> bool:
    return index is not None and index.is_meta and index.dtype == torch.bool and index.ndim == 1


def _is_number(x: Any) -> bool:
    return isinstance(x, (int, float, complex))


def _tensors(values: Iterable[Any]) -> list[Tensor]:
    lists = (x if isinstance(x, (list, tuple)) else [x] for x in values)
    return [x for items in lists for x in items if isinstance(x, Tensor)]


def _on_meta(x: Any) -> Any:
    if isinstance(x, (list, tuple)):
        return type(x)(map(_on_meta, x))
    return x.to("meta") if isinstance(x, Tensor) and not x.is_meta else x


def _key(x: Any) -> Any:
    if isinstance(x, (list, tuple)):
        return tuple(map(_key, x))
    return (x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else (type(x), x)


def _fresh(x: Any) -> Any:
    if isinstance(x, (list, tuple)):
        return type(x)(map(_fresh, x))
    return x.new_empty_strided(x.shape, x.stride()) if isinstance(x, Tensor) else x
