"""Groups of rows, and what the dense layers make of them one by one."""

import torch
import torch.nn.functional as F

import fp8fn


def state_for(recipe, count, **options):
    return fp8fn.init_linear_state(experts=count, **options) if recipe == "delayed" else {}


def problem(sizes, k=40, n=24, **options):
    """An input, a stack of weights and a gradient, whose groups have very different magnitudes."""
    sizes = torch.tensor(sizes)
    spread = 30.0 ** torch.arange(len(sizes))
    of_rows = spread.repeat_interleave(sizes)[:, None]
    x, grad = (torch.randn(len(of_rows), width) * of_rows for width in (k, n))
    weight = torch.randn(len(sizes), n, k) / spread[:, None, None]
    return *(t.to(**options) for t in (x, weight, grad)), sizes.to(options.get("device"))


def grouped_and_grads(x, weight, grad, sizes, recipe, state=None):
    state = state_for(recipe, len(sizes), device=x.device) if state is None else state
    y, pullback = torch.func.vjp(
        lambda x, w: fp8fn.grouped_linear(x, w, sizes, recipe=recipe, state=state), x, weight
    )
    return y, *pullback(grad)


def mlp_problem(tokens=37, hidden=40, width=24, count=4, k=2, **options):
    """The arguments of `expert_mlp`. The last expert gets no token."""
    x, gate_up = torch.randn(tokens, hidden), torch.randn(count, 2 * width, hidden) / hidden**0.5
    down, scores = torch.randn(count, hidden, width) / width**0.5, torch.rand(tokens, count - 1)
    weights, experts = scores.topk(k)
    floats = [t.to(**options) for t in (x, gate_up, down, weights)]
    return *floats[:3], experts.to(options.get("device")), floats[3]


def mlp_by_expert(x, gate_up, down, experts, weights, linear=F.linear):
    y = torch.zeros_like(x)
    for e in range(len(down)):
        tokens, slots = (experts == e).nonzero(as_tuple=True)
        gate, up = linear(x[tokens], gate_up[e]).chunk(2, -1)
        y = y.index_add(
            0, tokens, linear(F.silu(gate) * up, down[e]) * weights[tokens, slots, None]
        )
    return y


def mlp_and_grads(f, x, gate_up, down, experts, weights):
    y, pullback = torch.func.vjp(
        lambda x, a, b, weights: f(x, a, b, experts, weights), x, gate_up, down, weights
    )
    return y, *pullback(torch.arange(y.numel(), device=y.device).view(y.shape).cos().to(y.dtype))
