"""Training on a mesh of ranks: everything that communicates."""

from fp8fn.parallel._comm.collectives import (
    all_gather,
    all_to_all,
    pmax,
    pmean,
    ppermute,
    psum,
    psum_scatter,
)
from fp8fn.parallel._comm.gather_fp8 import all_gather_fp8
from fp8fn.parallel._comm.mesh import make_mesh
from fp8fn.parallel._experts.dispatch import Routing, combine, dispatch
from fp8fn.parallel._launch.launch import RankError, launch
from fp8fn.parallel._linear.layers import column_linear, row_linear
from fp8fn.parallel._linear.loss import linear_cross_entropy
from fp8fn.parallel._model.parallelize import Parallelized, check_mesh, parallelize
from fp8fn.parallel._ring.attention import ring_attention
from fp8fn.parallel._ring.sequence import shard_sequence, unshard_sequence
from fp8fn.parallel._sharding.drawing import plot_pieces
from fp8fn.parallel._sharding.dtensor import from_dtensor, to_dtensor
from fp8fn.parallel._sharding.reductions import cross_entropy, global_norm
from fp8fn.parallel._sharding.shard import shard, unshard
from fp8fn.parallel._sharding.shard_map import shard_map
from fp8fn.parallel._sharding.specs import P

__all__ = [
    "P",
    "Parallelized",
    "RankError",
    "Routing",
    "all_gather",
    "all_gather_fp8",
    "all_to_all",
    "check_mesh",
    "column_linear",
    "combine",
    "cross_entropy",
    "dispatch",
    "from_dtensor",
    "global_norm",
    "launch",
    "linear_cross_entropy",
    "make_mesh",
    "parallelize",
    "plot_pieces",
    "pmax",
    "pmean",
    "ppermute",
    "psum",
    "psum_scatter",
    "ring_attention",
    "row_linear",
    "shard",
    "shard_map",
    "shard_sequence",
    "to_dtensor",
    "unshard",
    "unshard_sequence",
]
