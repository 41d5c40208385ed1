"""Pickling a job and its results."""

import importlib
import io
from types import ModuleType
from typing import Any

import cloudpickle
import torch
from torch import Tensor


def dumps(value: Any) -> bytes:
    """`cloudpickle.dumps`, which also takes FP8 tensors and modules such as `torch.ops`."""
    file = io.BytesIO()
    _Pickler(file).dump(value)
    return file.getvalue()


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, ModuleType) and type(obj) is not ModuleType:
            return importlib.import_module, (obj.__name__,)
        if type(obj) is Tensor and obj.is_floating_point() and obj.itemsize == 1:
            return _from_bytes, (obj.view(torch.uint8), obj.dtype, obj.requires_grad)
        return super().reducer_override(obj)


def _from_bytes(x: Tensor, dtype: torch.dtype, requires_grad: bool) -> Tensor:
    """torch pickles an FP8 tensor as it is, but cannot load it again."""
    return x.view(dtype).requires_grad_(requires_grad)
