"""A batch of sequences, and each rank's share of it."""

from typing import Any, NamedTuple

import optree
import torch
from torch import Tensor

IGNORED = -100


class Batch(NamedTuple):
    """Tokens and the label of each. Positions start anew in each document, if there are several."""

    tokens: Tensor
    labels: Tensor
    positions: Tensor | None = None

    def split(self, parts: int) -> list["Batch"]:
        """Parts whose sizes differ by one at most."""
        return optree.tree_transpose_map(lambda x: list(x.tensor_split(parts)), self)  # type: ignore

    @staticmethod
    def joined(parts: list["Batch"]) -> "Batch":
        """The inverse of `split`."""
        return optree.tree_map(lambda *xs: torch.cat(xs), *parts)  # type: ignore

    def share(self, ranks: int, rank: int, device: str) -> "Batch":
        """A copy of one rank's sequences. A rank with none gets one whose labels do not count."""
        mine = self.split(ranks)[rank]
        if len(mine.tokens) == 0:
            mine = self.split(ranks)[0]
            mine = mine._replace(labels=torch.full_like(mine.labels, IGNORED))
        return optree.tree_map(lambda x: _copy(x, device), mine)  # type: ignore

    @property
    def options(self) -> dict[str, Any]:
        """The keyword arguments with which a transformers model takes the tokens."""
        packing = {} if self.positions is None else {"position_ids": self.positions}
        return {"use_cache": False, **packing}

    @property
    def in_use(self) -> Tensor:
        """Whether each token is at or before a label that counts, which padding never is."""
        return (self.labels != IGNORED).flip(1).cumsum(1).flip(1) > 0

    @property
    def counted(self) -> int:
        """The number of labels that count."""
        return int((self.labels != IGNORED).sum())


def _copy(x: Tensor, device: str) -> Tensor:
    """A copy from pinned memory is queued like a kernel, so the host does not wait for the GPU."""
    staged = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=device == "cuda").copy_(x)
    return staged.to(device, non_blocking=True)
