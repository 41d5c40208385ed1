"""FP8 training for PyTorch as pure functions."""

from fp8fn import checkpoint, costs, numerics, optim, parallel
from fp8fn._autodiff.grad import value_and_grad
from fp8fn._autodiff.remat import remat
from fp8fn._layers.attention import attention
from fp8fn._layers.check_kernels import check_kernels
from fp8fn._layers.cross_entropy import linear_cross_entropy
from fp8fn._layers.grouped.einsum import einsum
from fp8fn._layers.grouped.linear import grouped_linear
from fp8fn._layers.grouped.mlp import expert_mlp
from fp8fn._layers.linear import linear
from fp8fn._layers.mlp import gated_mlp
from fp8fn._layers.plan import describe_kernels
from fp8fn._layers.scaled_matmul import scaled_matmul
from fp8fn._model.load import Load
from fp8fn._model.transform import Transformed, transform
from fp8fn._quantized import Quantized, dequantize, quantize
from fp8fn._recipe import Recipe
from fp8fn._state import ScaleState, init_linear_state, init_scale_state, update_state
from fp8fn.parallel import all_gather_fp8, ring_attention, shard

__version__ = "0.1.0"

__all__ = [
    "Load",
    "Quantized",
    "Recipe",
    "ScaleState",
    "Transformed",
    "all_gather_fp8",
    "attention",
    "check_kernels",
    "checkpoint",
    "costs",
    "dequantize",
    "describe_kernels",
    "einsum",
    "expert_mlp",
    "gated_mlp",
    "grouped_linear",
    "init_linear_state",
    "init_scale_state",
    "linear",
    "linear_cross_entropy",
    "numerics",
    "optim",
    "parallel",
    "quantize",
    "remat",
    "ring_attention",
    "scaled_matmul",
    "shard",
    "transform",
    "update_state",
    "value_and_grad",
]
