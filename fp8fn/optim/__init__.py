"""Pure optimizers, schedules, and the operations on trees of gradients that a step needs."""

from fp8fn.optim._accumulate import accumulate
from fp8fn.optim._adamw import adamw
from fp8fn.optim._clipping import clip_by_global_norm, clip_factor, global_norm
from fp8fn.optim._muon import muon
from fp8fn.optim._optimizer import Optimizer
from fp8fn.optim._partition import partition
from fp8fn.optim._schedules import warmup_cosine, warmup_linear, warmup_stable_decay
from fp8fn.optim._where import where

__all__ = [
    "Optimizer",
    "accumulate",
    "adamw",
    "clip_by_global_norm",
    "clip_factor",
    "global_norm",
    "muon",
    "partition",
    "warmup_cosine",
    "warmup_linear",
    "warmup_stable_decay",
    "where",
]
