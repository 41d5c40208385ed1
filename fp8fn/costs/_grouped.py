"""What a grouped kernel does of its matrices, which have room for the padding of any routing."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from torch import Tensor

from fp8fn.costs._operations import Access, Operation
from fp8fn.kernels.grouped.groups import Groups
from fp8fn.kernels.targets import TILE


class Padding(NamedTuple):
    """Of the `room` in a grouped matrix, `rows` are tokens, and kernels go through `filled`."""

    groups: Groups
    rows: int
    filled: int
    room: int

    @staticmethod
    def of(arguments: Mapping[str, Any]) -> "Padding | None":
        """From the arguments of one of the library's operators, if it has groups.

        Experts get about as many tokens each, so they pad half a tile on average, or fill one.
        """
        if "groups" in arguments and arguments.get("gemm", "") is None and arguments["b"].numel():
            raise ValueError(
                "trace: this GPU has no grouped matmul for the recipe, so experts run one by one, "
                "with shapes that depend on the routing. Skip them, or choose another GPU."
            )
        if not arguments.get("groups"):
            return None
        groups = Groups(*arguments["groups"])
        rows, room, tiles = len(groups.places), len(groups.owners), len(groups.sizes) * TILE
        return Padding(groups, rows, min(max(rows + tiles // 2, tiles), room), room)

    def trim(self, kernel: Operation, reads: list[Tensor], writes: list[Tensor]) -> None:
        """Take the unused room out of a kernel's work, and the padding out of its `flops`."""

        def used(access: Access, x: Tensor) -> Access:
            is_grouped = x.ndim == 2 and self.room in x.shape
            return access._replace(nbytes=access.nbytes * (share if is_grouped else 1))

        share, whole = self.filled / max(self.room, 1), kernel.flops
        kernel.reads[: len(reads)] = map(used, kernel.reads, reads)
        kernel.writes = list(map(used, kernel.writes, writes))
        kernel.flops = whole * self.rows // max(self.room, 1)
        kernel.padding_flops = round(whole * share) - kernel.flops
        kernel.fp32_flops = round(kernel.fp32_flops * share)
