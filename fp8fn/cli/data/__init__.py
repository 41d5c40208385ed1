"""From the files that --data names to batches: records, their tokens, a cache, and sequences."""

from fp8fn.cli.data.loading import Batches, load_batches

__all__ = ["Batches", "load_batches"]
