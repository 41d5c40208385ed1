"""Cutting a stream of tokens into training batches and held-out sequences."""

import numpy as np
import torch
from torch import Tensor

from fp8fn.cli import UserError

_HELD_OUT_SHARE = 0.05
_MOST_HELD_OUT = 64


class Batches:
    """Sequences of `seq_len + 1` tokens: the inputs, and the last one's target.

    The end of the stream is held out. The rest is shuffled anew for each pass over it.
    """

    def __init__(
        self, tokens: Tensor, source: str, *, batch_size: int, seq_len: int, seed: int
    ) -> None:
        needed = (batch_size + 1) * seq_len + 1
        if len(tokens) < needed:
            raise UserError(
                f"too little data: {source} has {len(tokens)} tokens, but a batch of {batch_size} "
                f"sequences of {seq_len} and one held-out sequence need {needed}. Use more text, "
                "or a smaller --batch-size or --seq-len."
            )
        sequences = tokens.unfold(0, seq_len + 1, seq_len)
        count = len(sequences)
        held_out = max(1, min(int(count * _HELD_OUT_SHARE), _MOST_HELD_OUT, count - batch_size))
        self.training, self.held_out = sequences[:-held_out], sequences[-held_out:]
        self._batch_size, self._seed = batch_size, seed
        self._order: tuple[int, Tensor] | None = None

    def __getitem__(self, index: int) -> Tensor:
        """The batch of a step, counted from 0. It depends on nothing that happened before."""
        epoch, position = divmod(index, len(self.training) // self._batch_size)
        if self._order is None or self._order[0] != epoch:
            order = np.random.default_rng([self._seed, epoch]).permutation(len(self.training))
            self._order = epoch, torch.from_numpy(order)
        start = position * self._batch_size
        return self.training[self._order[1][start : start + self._batch_size]]
