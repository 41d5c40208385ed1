"""Which linear layers are too small for FP8 to pay for its casts."""

import functools
import glob
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._layers.linear import apply_linear
from fp8fn._layers.memo import Memo
from fp8fn._layers.weights import Weight, linear_bins
from fp8fn._model.huggingface.modules import is_conv1d
from fp8fn._model.linear import is_linear
from fp8fn._recipe import Recipe, quantizes, resolve
from fp8fn._state import init_linear_state
from fp8fn.costs._gpus import GPU, resolve_gpu
from fp8fn.costs._trace import trace
from fp8fn.parallel._plan.assign import assign

# Layers that are called with the input of a sibling, and so find it cast already.
_FOLLOWS = {
    **dict.fromkeys(("k_proj", "v_proj"), "q_proj"),
    **dict.fromkeys(("key", "value"), "query"),
    **dict.fromkeys(("wk", "wv"), "wq"),
    "up_proj": "gate_proj",
    "w3": "w1",
}


def too_small(
    module: nn.Module,
    recipe: str | Recipe = "rowwise",
    *,
    tokens: int,
    gpu: str | GPU = "h100",
    tp: int = 1,
) -> list[str]:
    """The linear layers that are predicted to be no faster under `recipe` than in bf16, for `skip`.

    Each is traced forward and backward, with `tokens` rows of input on one GPU, and with its weight
    sharded over `tp` ranks as by `parallelize`. Only time counts, not the memory saved.

    >>> with torch.device("meta"):
    ...     module = nn.Sequential(nn.Linear(4096, 8192), nn.ReLU(), nn.Linear(8192, 16))
    >>> too_small(module, "delayed", tokens=8192)
    ['2']
    """
    if not isinstance(module, nn.Module):
        raise TypeError(f"too_small: module must be an nn.Module, not {type(module).__name__}.")
    check_counts("too_small", tokens=tokens, tp=tp)
    recipe, gpu = resolve(recipe), resolve_gpu(gpu)
    if not quantizes(recipe):
        return []
    assignment = assign(module, None, tp, 0)
    layers = {name: layer for name, layer in module.named_modules() if is_linear(layer)}

    def gains(name: str) -> bool:
        weight: Any = layers[name].weight
        n, k = weight.shape[::-1] if is_conv1d(layers[name]) else weight.shape
        if name in assignment.rows:
            n = sum(length for _, length in assignment.rows[name])
        elif assignment.styles.get(name) == "column":
            n = -(-n // tp)
        elif assignment.styles.get(name) == "row":
            k = -(-k // tp)
        own = name.rpartition(".")[2]
        leader = name.removesuffix(own) + _FOLLOWS.get(own, "?")
        shared = leader in layers and gains(leader)
        case = (tokens, k, n, weight.dtype, weight.requires_grad, shared)
        return _seconds(recipe, gpu, *case) < _seconds(Recipe.named("none"), gpu, *case)

    return [glob.escape(name) for name in layers if not gains(name)]


def check_counts(where: str, **counts: Any) -> None:
    for name, count in counts.items():
        if not isinstance(count, int) or isinstance(count, bool) or count < 1:
            raise ValueError(f"{where}: {name} must be a positive integer, not {count!r}.")


@functools.lru_cache(maxsize=256)
def _seconds(
    recipe: Recipe, gpu: GPU, m: int, k: int, n: int, dtype: Any, trained: bool, shared: bool
) -> float:
    """The time of a layer. If its input is `shared`, that is what a second such layer adds."""
    with torch.device("meta"):
        x, grad = torch.empty(m, k, dtype=torch.bfloat16), torch.empty(m, n, dtype=torch.bfloat16)
        weight = torch.empty(n, k, dtype=dtype if dtype == torch.float32 else torch.bfloat16)
        state = init_linear_state() if recipe.delayed else None
    bins = linear_bins("too_small", "state", recipe, state)

    def run(count: int) -> Any:
        def layers(x: Tensor, *weights: Tensor) -> list[Tensor]:
            memo, weights = Memo.new(x.device), weights or (weight,) * count
            return [apply_linear(x, Weight.fresh(w, recipe, bins), None, memo) for w in weights]

        results, pullback = torch.func.vjp(layers, x, *[weight] * (count * trained))[:2]
        return results, pullback([grad] * count)

    alone = trace(run, 1, gpu=gpu).seconds
    return trace(run, 2, gpu=gpu).seconds - alone if shared else alone
