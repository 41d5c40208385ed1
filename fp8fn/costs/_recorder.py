"""Running a function on meta tensors, and noting every operator that it calls."""

import contextlib
import functools
import inspect
import math
from collections.abc import Iterator
from typing import Any

import optree
import torch
from einops import rearrange
from torch import Tensor

from fp8fn import _internals
from fp8fn.costs import _operations
from fp8fn.costs._grouped import Padding
from fp8fn.costs._operations import Access, Buffer, Kind, Operation, tensors
from fp8fn.kernels import ops

# The compiler takes these apart into reductions and pointwise operations.
_DECOMPOSED = {
    *("_softmax", "_softmax_backward_data", "_log_softmax", "_log_softmax_backward_data"),
    *("nll_loss_forward", "nll_loss_backward", "native_layer_norm", "native_layer_norm_backward"),
}
_LOOKUPS = {"embedding", "gather", "index", "index_select"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided"}
_OVERWRITES = {"copy_", "fill_", "zero_"}

_OPERATOR = ops.matmul.__code__  # the wrapper that all of the library's operators share


class _Schema:
    def __init__(self, op: Any) -> None:
        self.namespace, _, overload = op.name().partition("::")
        self.name = overload.partition(".")[0]
        self.parameters = dict(_internals.parameters(op))
        self.written = _internals.written_parameters(op)
        self.is_composite = _internals.is_composite(op)


_schema = functools.cache(_Schema)


class Recorder(_internals.TorchDispatchMode):
    """While active, collects in `operations` what would run on the device."""

    def __init__(self) -> None:
        super().__init__()
        self.operations: list[Operation] = []
        self.buffers: dict[torch.UntypedStorage, Buffer] = {}
        self._results: dict[Any, tuple[Any, ...]] = {}

    def access(self, x: Tensor, *, is_input: bool = True) -> Access:
        """The bytes behind `x`. A dim that is broadcast counts once."""
        storage = x.untyped_storage()
        if storage not in self.buffers:
            self.buffers[storage] = Buffer(storage.nbytes(), is_input)
        buffer = self.buffers[storage]
        count = math.prod([n for n, step in zip(x.shape, x.stride(), strict=True) if step or not n])
        nbytes = min(count * x.itemsize, buffer.nbytes)
        return Access(buffer, (x.storage_offset() * x.itemsize, nbytes), nbytes)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        schema, kwargs = _schema(op), kwargs or {}
        if schema.is_composite:  # these arrive only in decompositions, or in inference mode
            with self:
                composite = (
                    _attend if schema.name == "scaled_dot_product_attention" else op.decompose
                )
                return composite(*args, **kwargs)
        if op.is_view:
            return op(*args, **kwargs)
        if schema.name in _DECOMPOSED and _operator_arguments() is None:
            with self:
                return _internals.decomposition(op)(*args, **kwargs)
        if schema.name == "wait_tensor":
            self._note(schema.name, Kind.WAIT, args[:1], args[:1])
            return args[0]
        if schema.name == "traced_launch":
            return self._note_launch(*args)
        if op is torch.ops.aten.addmm.dtype_out and kwargs["out"].is_meta:
            result = kwargs["out"]  # the meta kernel of torch 2.11 takes out_dtype for beta
        else:
            result = op(*args, **kwargs) if schema.written else self._run(op, args, kwargs)
        self._note_call(schema, args, kwargs, result)
        return result

    def _run(self, op: Any, args: Any, kwargs: Any) -> Any:
        """`op`, whose result's layout is remembered: most meta kernels are slow Python."""
        leaves, structure = optree.tree_flatten((args, kwargs))  # type: ignore
        key = (op, structure, *map(_signature, leaves))
        if key in self._results:
            shape, strides, dtype = self._results[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        result = op(*args, **kwargs)
        if isinstance(result, Tensor) and result.is_meta:
            storage = result.untyped_storage()
            if all(x.untyped_storage() is not storage for x in tensors(args)):
                self._results[key] = (result.shape, result.stride(), result.dtype)
        return result

    def _note_launch(
        self, name: str, reads: list[Tensor], writes: list[Tensor], flops: int, fp32_flops: int = 0
    ) -> None:
        unit = "attention" if name.startswith("attention") else "fine_fp8"
        unit = _operations.unit_of(reads[0]) if name == "grouped_gemm" else unit
        work = {"flops": flops, "arithmetic": unit, "fp32_flops": fp32_flops}
        padding = Padding.of(_operator_arguments() or {})
        indices = [padding.groups.ends, padding.groups.sources] if padding else []
        noted = self._note(name, Kind.OPAQUE, [*reads, *indices], writes, **work)
        if padding:
            padding.trim(noted, reads, writes)

    def _note_call(self, schema: _Schema, args: Any, kwargs: Any, result: Any) -> None:
        name = schema.name
        named = schema.parameters | dict(zip(schema.parameters, args, strict=False)) | kwargs
        skipped = schema.written if name in _OVERWRITES or not name.endswith("_") else ()
        inputs = tensors([value for key, value in named.items() if key not in skipped])
        outputs = tensors([named[key] for key in schema.written] or result)
        for x in tensors([*named.values()]):
            self.access(x)
        fresh = [x for x in outputs if x.untyped_storage() not in self.buffers]
        for x in fresh:
            self.access(x, is_input=False)
        changed = outputs if schema.written else fresh
        if name in _ALLOCATIONS or not any(x.is_meta for x in changed):
            return
        if schema.namespace == "_c10d_functional":
            sent, ranks = _operations.sent_by(name, args)
            noted = self._note(name, Kind.COLLECTIVE, inputs, outputs, sent=sent, ranks=ranks)
            noted.to_all = name == "all_to_all_single" and all(args[2] or ())
            return
        if name.endswith("_like") or name.startswith("new_"):
            inputs = []
        flops, unit = _operations.arithmetic(name, args, named, result)
        arguments = _operator_arguments()
        opaque = unit or schema.namespace != "aten" or arguments is not None
        kind = Kind.OPAQUE if opaque else _operations.kind_of(name, inputs, outputs, named)
        noted = self._note(name, kind, inputs, outputs, flops=flops, arithmetic=unit)
        if (padding := Padding.of(arguments or {})) and flops:
            padding.trim(noted, inputs, outputs)
        if name == "after":  # it only waits for its second argument
            noted.reads[1:] = [read._replace(nbytes=0) for read in noted.reads[1:]]
        if name in _LOOKUPS and noted.reads:
            table = noted.reads[0]
            found = min(table.nbytes, outputs[0].nbytes)
            noted.reads[0] = Access(table.buffer, len(self.operations), found)

    def _note(self, name: str, kind: Kind, reads: Any, writes: Any, **more: Any) -> Operation:
        accesses = ([self.access(x) for x in xs if x.is_meta] for xs in (reads, writes))
        self.operations.append(Operation(name, kind, next(accesses), next(accesses), **more))
        return self.operations[-1]


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value.shape, value.stride(), value.dtype, value.is_meta
    return type(value), value


def _operator_arguments() -> dict[str, Any] | None:
    """Those of the library's operator that is running, whose insides the compiler cannot fuse."""
    frame = inspect.currentframe()
    while frame and frame.f_back:
        if frame.f_back.f_code is _OPERATOR:
            return dict(frame.f_locals)
        frame = frame.f_back
    return None


@contextlib.contextmanager
def flash_attention() -> Iterator[None]:
    """Give meta tensors a GPU's attention kernels. By default they would store all the scores."""
    with _internals.scoped_library("aten", "IMPL") as library:
        for key in ("AutogradMeta", "AutogradOther"):  # under torch.func, meta tensors are "other"
            library.impl("scaled_dot_product_attention", _attend, key)
        yield


def _attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    **_: Any,
) -> Tensor:
    """A mask is left out: it hides scores, but saves none of the work."""
    shape = (*q.shape[:-1], v.shape[-1])
    q, k, v = (x if x.ndim == 4 else rearrange(x, "... t d -> 1 (...) t d") for x in (q, k, v))
    if q.shape[-1] == v.shape[-1]:
        out = _internals.fused_attention("flash")(q, k, v, 0.0, is_causal)[0]
    else:
        out = _internals.fused_attention("efficient")(q, k, v, None, True, 0.0, is_causal)[0]
    return out.reshape(shape)
