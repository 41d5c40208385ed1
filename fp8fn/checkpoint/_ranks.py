"""Steps that all ranks take together, so that either all go on or all raise."""

import builtins
import json
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch
from torch.distributed.device_mesh import DeviceMesh

from fp8fn.kernels.blocks import pad_to
from fp8fn.parallel._comm import wire
from fp8fn.parallel._comm.mesh import Axis, axes_of

R = TypeVar("R")

_SHARED_ERRORS = (FileNotFoundError, FileExistsError, OSError, TypeError, ValueError)


def position(axes: Iterable[Axis]) -> tuple[int, int]:
    """This rank's index among the ranks along `axes`, and their number."""
    index, count = 0, 1
    for axis in axes:
        index, count = index * axis.size + axis.rank, count * axis.size
    return index, count


class Ranks:
    """The ranks of a mesh, or this process alone. They talk in JSON, so nothing is unpickled."""

    def __init__(self, where: str, specs: Any, mesh: DeviceMesh | None) -> None:
        if mesh is None and specs is not None:
            raise ValueError(f"{where}: specs need their mesh. For full tensors, pass neither.")
        self.axes = [] if mesh is None else axes_of(where, mesh)
        self.device = torch.device("cpu" if mesh is None else mesh.device_type)
        self.rank, self.size = position(self.axes)

    def gather(self, value: Any) -> list[Any]:
        """Every rank's `value`, in the order of the mesh."""
        values = [value]
        for axis in [axis for axis in reversed(self.axes) if axis.size > 1]:
            text = bytearray(json.dumps(values).encode())
            mine = torch.frombuffer(text, dtype=torch.uint8).to(self.device)
            lengths = wire.stack(torch.tensor(len(text), device=self.device), axis).tolist()
            rows = wire.stack(pad_to(mine, [max(lengths)]), axis).cpu().numpy()
            texts = [row[:length].tobytes() for row, length in zip(rows, lengths, strict=True)]
            values = [value for text in texts for value in json.loads(text)]
        return values

    def each(self, step: Callable[[], R]) -> R:
        """This rank's `step()`, once it has succeeded on every rank."""
        try:
            result = step()
        except Exception as error:
            kind = next((k for k in _SHARED_ERRORS if isinstance(error, k)), RuntimeError)
            self.gather([kind.__name__, str(error)])
            raise
        for rank, failure in enumerate(self.gather(None)):
            if failure:
                raise getattr(builtins, failure[0])(f"{failure[1]} (on rank {rank})")
        return result

    def first(self, step: Callable[[], Any]) -> Any:
        """The result of `step()`, which only the first rank runs."""
        return self.gather(self.each(lambda: step() if self.rank == 0 else None))[0]
