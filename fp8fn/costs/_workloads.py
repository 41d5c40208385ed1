"""The casts, linear layers and block that are both timed and traced, and their targets."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fp8fn._internals import torch_pytree
from fp8fn._layers.plan import make_plan
from fp8fn._model.transform import transform
from fp8fn._recipe import Recipe
from fp8fn._state import init_scale_state, update_state
from fp8fn.kernels import blocks, ops
from fp8fn.kernels.cast.prepare import prepare
from fp8fn.kernels.targets import target_of

# For an H100: a cast's share of the bandwidth of a copy, and speed-ups over compiled bf16.
CAST_TARGET = 0.85
LINEAR_TARGETS = {"delayed": 1.7, "tensorwise": 1.7, "rowwise": 1.55, "blockwise": 1.55}
BLOCK_TARGET, STEP_TARGET, EXPERTS_TARGET = 1.45, 1.35, 1.4


class Sizes(NamedTuple):
    """A Llama, and the length of the one sequence that it gets."""

    tokens: int
    width: int
    hidden: int
    heads: int
    shared_heads: int
    blocks: int = 2
    vocabulary: int = 256

    @property
    def linears(self) -> list[tuple[int, int]]:
        """K and N of its large linear layers."""
        return [(self.width, self.width), (self.width, self.hidden), (self.hidden, self.width)]


# An eighth of its blocks and of its vocabulary, so that a step fits a card in proportion.
LLAMA_3_8B = Sizes(8192, 4096, 14336, 32, 8, blocks=4, vocabulary=16000)
SMALL = Sizes(128, 128, 256, 4, 2)

# Tokens, width, hidden width, experts, and experts for each token.
QWEN3_30B_EXPERTS, SMALL_EXPERTS = (8192, 2048, 768, 128, 8), (128, 128, 64, 4, 2)


@dataclass(frozen=True)
class Layer:
    """Call it for the result of `forward(x)`, and the gradients of `x` and `leaves`."""

    forward: Callable[[Tensor], Tensor]
    leaves: list[Tensor]
    x: Tensor
    grad: Tensor

    def __call__(self) -> tuple[Tensor, ...]:
        y = self.forward(self.x)
        return y, *torch.autograd.grad(y, [self.x, *self.leaves], self.grad)


class Problem(NamedTuple):
    """A module in high precision, its input and keyword arguments, and its result's gradient."""

    module: nn.Module
    x: Tensor
    options: dict[str, Any]
    grad: Tensor

    def layer(self, module: nn.Module) -> Layer:
        """`module` in the place of the problem's own."""
        forward = functools.partial(module, **self.options)
        return Layer(forward, list(module.parameters()), self.x, self.grad)


def dtype_on(device: torch.device) -> torch.dtype:
    """Without bf16 instructions, a CPU multiplies bf16 about 100 times slower than fp32."""
    return torch.float32 if device.type == "cpu" else torch.bfloat16


def linear_problem(m: int, k: int, n: int, device: torch.device) -> Problem:
    like: dict[str, Any] = {"device": device, "dtype": dtype_on(device)}
    module = nn.Sequential(nn.Linear(k, n, bias=False, **like))
    return Problem(
        module, torch.randn(m, k, **like).requires_grad_(), {}, torch.randn(m, n, **like)
    )


def llama_config(sizes: Sizes) -> Any:
    from transformers import LlamaConfig

    return LlamaConfig(
        vocab_size=sizes.vocabulary,
        num_hidden_layers=sizes.blocks,
        max_position_embeddings=sizes.tokens,
        hidden_size=sizes.width,
        intermediate_size=sizes.hidden,
        num_attention_heads=sizes.heads,
        num_key_value_heads=sizes.shared_heads,
        attn_implementation="sdpa",
    )


def block_problem(sizes: Sizes, device: torch.device) -> Problem:
    from transformers.models.llama import modeling_llama as llama

    config = llama_config(sizes)
    with device:
        x, grad = (torch.randn(1, sizes.tokens, sizes.width, dtype=dtype_on(device)) for _ in "xg")
        module = llama.LlamaDecoderLayer(config, layer_idx=0).to(x.dtype)
        rotation = llama.LlamaRotaryEmbedding(config)(x, torch.arange(sizes.tokens).unsqueeze(0))
    return Problem(module, x.requires_grad_(), {"position_embeddings": rotation}, grad)


def experts_problem(sizes: tuple[int, ...], device: torch.device) -> Problem:
    """transformers' grouped experts under a random routing, whose weights get gradients too."""
    from transformers.models.qwen3_moe import modeling_qwen3_moe as qwen

    tokens, width, hidden, count, top_k = sizes
    config = qwen.Qwen3MoeConfig(hidden_size=width, moe_intermediate_size=hidden, num_experts=count)
    config._experts_implementation = "grouped_mm"
    with device:
        x, grad = (torch.randn(tokens, width, dtype=dtype_on(device)) for _ in "xg")
        weights, chosen = torch.rand(tokens, count).topk(top_k)
        module = _Weighted(qwen.Qwen3MoeExperts(config), weights).to(x.dtype)
    for stack in module.experts.parameters():
        nn.init.normal_(stack, std=width**-0.5)
    return Problem(module, x.requires_grad_(), {"chosen": chosen}, grad)


class _Weighted(nn.Module):
    def __init__(self, experts: nn.Module, weights: Tensor) -> None:
        super().__init__()
        self.experts, self.weights = experts, nn.Parameter(weights)

    def forward(self, x: Tensor, chosen: Tensor) -> Tensor:
        return self.experts(x, chosen, self.weights)


def in_fp8(problem: Problem, recipe: str) -> Layer:
    """The problem's module through `transform`. A state is warm, and its observations are made."""
    model = transform(problem.module, recipe)
    params, state = dict(problem.module.named_parameters()), model.init_state()

    def layer(state: Any) -> Layer:
        bins = [leaf.requires_grad_() for leaf in torch_pytree.tree_leaves(state)]
        forward = functools.partial(model.apply, params, state, **problem.options)
        return Layer(forward, [*params.values(), *bins], problem.x, problem.grad)

    if state and not problem.x.is_meta:  # a trace takes any state for warm
        structure = torch_pytree.tree_structure(state)
        observed = layer(state)()[-structure.num_leaves :]
        with torch.no_grad():
            state = update_state(state, torch_pytree.tree_unflatten(observed, structure))
    return layer(state)


def cast(x: Tensor, name: str) -> Callable[[], Any]:
    """What a linear layer does to its input: a cast for forward, and one for backward."""
    recipe, bins = Recipe.named(name), None
    if recipe.delayed:
        state = init_scale_state(device=x.device)
        seen = ops.observe(x.abs().amax().float(), recipe.input_dtype)
        observed = torch_pytree.tree_map(lambda _: seen, state)
        (bins,) = torch_pytree.tree_leaves(update_state(state, observed))

    def run() -> Any:
        plan = make_plan(recipe, target_of(x.device))
        return prepare(x, plan.forward.a, plan.grad_weight.b, bins)

    return run


def least_cast_bytes(x: Tensor, name: str) -> int:
    """The traffic that `cast` cannot do without, leaving out scales.

    It takes two reads if a scale depends on a whole column or tensor, and otherwise one.
    """
    recipe = Recipe.named(name)
    assert recipe.forward is not None
    wanted = [recipe.forward[0] or blocks.TENSOR]
    if recipe.grad_weight is not None:
        wanted.append((recipe.grad_weight[1] or blocks.TENSOR)[::-1])
    reads = 2 if any(block[0] == -1 for block in wanted) and not recipe.delayed else 1
    return reads * x.nbytes + len(wanted) * x.numel()
