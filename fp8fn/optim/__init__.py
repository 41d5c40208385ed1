"""A pure AdamW, and the operations on trees of gradients that a training step needs."""

from fp8fn.optim._accumulate import accumulate
from fp8fn.optim._adamw import adamw
from fp8fn.optim._clipping import clip_by_global_norm, clip_factor, global_norm
from fp8fn.optim._optimizer import Optimizer
from fp8fn.optim._trees import where

__all__ = [
    "Optimizer",
    "accumulate",
    "adamw",
    "clip_by_global_norm",
    "clip_factor",
    "global_norm",
    "where",
]
