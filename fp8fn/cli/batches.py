"""Cutting a stream of tokens into training batches and held-out sequences."""

import zlib
from typing import Any, NamedTuple

import numpy as np
import optree
import torch
from einops import rearrange
from torch import Tensor

from fp8fn.cli import UserError

IGNORED = -100

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 64


class Batch(NamedTuple):
    """Tokens and the label of each. Positions start anew in each document, if there are several."""

    tokens: Tensor
    labels: Tensor
    positions: Tensor | None = None

    def split(self, parts: int) -> list["Batch"]:
        """Parts whose sizes differ by one at most."""
        return optree.tree_transpose_map(lambda x: list(x.tensor_split(parts)), self)  # type: ignore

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
    def counted(self) -> int:
        """The number of labels that count."""
        return int((self.labels != IGNORED).sum())


def _copy(x: Tensor, device: str) -> Tensor:
    """A copy from pinned memory is queued like a kernel, so the host does not wait for the GPU."""
    staged = torch.empty(x.shape, dtype=x.dtype, device="cpu", pin_memory=device == "cuda").copy_(x)
    return staged.to(device, non_blocking=True)


class Batches:
    """Documents packed end to end, and cut into sequences.

    The end of the stream is held out. The rest is shuffled anew for each pass over it.
    """

    def __init__(
        self, documents: list[list[int]], source: str, *, batch_size: int, seq_len: int, seed: int
    ) -> None:
        lengths = torch.tensor([len(tokens) for tokens in documents], dtype=torch.long)
        needed = (batch_size + 1) * seq_len + 1
        if lengths.sum() < needed:
            raise UserError(
                f"too little data: {source} has {int(lengths.sum())} tokens, but a batch of "
                f"{batch_size} sequences of {seq_len} and one held-out sequence need {needed}. Use "
                "more text, or a smaller --batch-size or --seq-len."
            )
        tokens = torch.tensor([token for tokens in documents for token in tokens])
        stream = torch.stack([tokens, torch.repeat_interleave(lengths)])
        windows = stream.unfold(1, seq_len + 1, seq_len)  # each has one more token, for the labels
        sequences = rearrange(windows, "field sequence position -> sequence field position")
        count = len(sequences)
        held_out = max(1, min(int(count * _HELD_OUT_SHARE), _MOST_HELD_OUT, count - batch_size))
        self.packed, self.checksum = len(documents) > 1, zlib.crc32(stream.numpy().tobytes())
        self.training, self.held_out = sequences[:-held_out], self._batch(sequences[-held_out:])
        self._batch_size, self.seed = batch_size, seed
        self._order: tuple[int, Tensor] | None = None

    def __getitem__(self, index: int) -> Batch:
        """The batch of a step, counted from 0. It depends on nothing that happened before."""
        epoch, position = divmod(index, len(self.training) // self._batch_size)
        if self._order is None or self._order[0] != epoch:
            order = np.random.default_rng([self.seed, epoch]).permutation(len(self.training))
            self._order = epoch, torch.from_numpy(order)
        start = position * self._batch_size
        return self._batch(self.training[self._order[1][start : start + self._batch_size]])

    def _batch(self, sequences: Tensor) -> Batch:
        """From [count, 2, length + 1]: tokens, and the document of each."""
        tokens, documents = sequences.unbind(1)
        if not self.packed:
            return Batch(tokens[:, :-1], tokens[:, 1:])
        ends, index = documents.diff() != 0, torch.arange(tokens.shape[1] - 1)
        starts = torch.where(ends.roll(1, 1), index, 0).cummax(1).values
        return Batch(tokens[:, :-1], tokens[:, 1:].masked_fill(ends, IGNORED), index - starts)
