"""Running the Triton kernels of attention, the loss and the optimizer against their references."""

import functools
import math
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from fp8fn.kernels import adamw, compact, noise, sums
from fp8fn.kernels import softmax_gradient as softmax
from fp8fn.kernels.attention.whole import attend_whole, attend_whole_backward
from fp8fn.kernels.targets import target_of

Draw = Callable[..., Tensor]
_Pairs = Iterator[tuple[Tensor, Tensor]]

# A result that differs in fp32's last bits is now and then rounded to its neighbour in bf16.
_TOLERANCES = {torch.float32: 1e-5, torch.bfloat16: 2e-3}
_ATTENTION_TOLERANCE = 2**-6  # its probabilities are rounded to 16 bits too


def check_step_kernels(device: torch.device) -> list[tuple[str, str, float, bool]]:
    """The fields of a `KernelCheck` for each. There are none where Triton does not run."""
    if not target_of(device).plain_triton:
        return []
    generator, rows = torch.Generator().manual_seed(0), []

    def draw(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.randn(shape, generator=generator, device="cpu").to(dtype)

    kernels = {
        "attention over documents": _attention,
        "softmax gradient": _softmax,
        "capped softmax on a shard": _sharded_softmax,
        "AdamW": _adamw,
        "compact AdamW": _compact_adamw,
        "sums of gradients": _sums,
    }
    for name, pairs in kernels.items():
        with torch.no_grad():
            errors = [(relative_error(a, b), _tolerance(b)) for a, b in pairs(draw, device)]
        ok = all(error <= tolerance for error, tolerance in errors)
        rows.append((name, "the same in plain torch", max(errors)[0], ok))
    return rows


def _tolerance(expected: Tensor) -> float:
    return _ATTENTION_TOLERANCE if expected.dtype == torch.float64 else _TOLERANCES[expected.dtype]


def _attention(draw: Draw, device: torch.device) -> _Pairs:
    dtype = torch.float16 if device.type == "cpu" else torch.bfloat16  # the interpreter lacks bf16
    ids = torch.tensor([[0] * 70 + [1] * 3 + [2] * 90 + [-1] * 7], device="cpu")
    same = (ids[:, :, None] == ids[:, None]) & (ids >= 0)
    visible, length = same.tril().unsqueeze(1), ids.shape[1]
    for head_dim, v_dim, cap in ((64, 64, None), (128, 128, None), (192, 128, 2.0)):
        q, k = (draw(1, n, length, head_dim, dtype=dtype) for n in (2, 1))
        v, grad = (draw(1, n, length, v_dim, dtype=dtype) for n in (1, 2))
        *operands, there, cotangent = _copies([q, k, v, ids, grad], device)
        arguments = (*operands, there, there, [length, 0], None, cap)
        out, lse = attend_whole(*arguments)  # type: ignore[arg-type, call-arg]
        grads = attend_whole_backward(*arguments, out, lse, cotangent)  # type: ignore[arg-type, call-arg]

        def dense(q: Tensor, k: Tensor, v: Tensor, cap: float | None = cap) -> Tensor:
            logits = q @ k.mT / math.sqrt(q.shape[-1])
            logits = logits if cap is None else cap * torch.tanh(logits / cap)
            return (logits.masked_fill(~visible, -1e30).softmax(-1) * visible) @ v

        expected, pullback = torch.func.vjp(dense, q.double(), k.double(), v.double())[:2]
        yield from zip((out, *grads), (expected, *pullback(grad.double())), strict=True)


def _softmax(draw: Draw, device: torch.device) -> _Pairs:
    for classes, has_bias in ((1531, True), (40000, False)):  # ragged, and of several tiles
        logits = 4 * draw(5, classes, dtype=torch.bfloat16)
        bias = draw(classes, dtype=torch.bfloat16) if has_bias else None
        logits[0, :1100], logits[1, -2] = -math.inf, math.nan
        labels = torch.tensor([classes - 1, 0, -100, 0, 1200], device="cpu")
        results = []
        for f, where in ((softmax.softmax_gradient, device), (softmax.reference, logits.device)):
            there = softmax.Labels(labels.to(where), -100, torch.tensor(4, device=where))
            losses, shift = torch.empty(5, device=where), None if bias is None else bias.to(where)
            gradient = f(logits.to(where, copy=True), shift, there, losses, logits.dtype)
            assert gradient is not None
            results.append((losses, gradient))
        yield from zip(*results, strict=True)


def _sharded_softmax(draw: Draw, device: torch.device) -> _Pairs:
    """The second of three shards. The others' statistics are made up."""
    logits, weights = 4 * draw(4, 1531), draw(4)
    others = draw(2, 4, 3).abs() + 1
    labels, results = torch.tensor([3, 1000, -100, 2530], device="cpu"), []
    for f, where in ((softmax.softmax_gradient, device), (softmax.reference, logits.device)):
        y, ids, each, theirs = _copies([logits, labels, weights, others], where)
        shard = softmax.Shard(1000, 3000, functools.partial(_stack_between, theirs))
        there, losses = softmax.Labels(ids, -100, None, each), torch.empty(4, device=where)
        gradient = f(y, None, there, losses, y.dtype, softmax.Capping(0.7, 5.0), shard)
        assert gradient is not None
        results.append((losses, gradient))
    yield from zip(*results, strict=True)


def _stack_between(others: Tensor, mine: Tensor) -> Tensor:
    return torch.stack([others[0], mine, others[1]])


def _adamw(draw: Draw, device: torch.device) -> _Pairs:
    leaves = [
        (draw(48, 160), draw(48, 160), draw(48, 160), draw(48, 160).square()),
        (draw(37, 91, dtype=torch.bfloat16), draw(91, 37).mT, draw(37, 91), draw(37, 91).square()),
    ]
    for skip, donate in ((False, False), (False, True), (True, True)):
        results = []
        for f, where in ((adamw.update, device), (adamw.reference, torch.device("cpu"))):
            step, lr, factor, skipped = (torch.tensor(x, device=where) for x in (2, 0.1, 0.5, skip))
            settings = adamw.Settings(step, lr, (0.9, 0.999), 1e-8, 0.1, factor, skipped, donate)
            copies = [_copies(leaf, where) for leaf in leaves]
            updated, step = f([adamw.Leaf(p, g, m, s, True) for p, g, m, s in copies], settings)
            results.append([step.float(), *(x for three in updated for x in three)])
        yield from zip(*results, strict=True)


def _compact_adamw(draw: Draw, device: torch.device) -> _Pairs:
    """Decoded. Both round with the same numbers, so only a few codes may differ, by one."""
    for dtype in compact.PARAM_DTYPES:
        values = draw(37, 391), draw(37, 391), draw(37, 391).square() + 1
        places = noise.ramp(37 * 391, noise.DITHER, torch.device("cpu")).view(37, 391)
        (param, mean, square), results = compact.encode(values, dtype, places, 0), []
        tensors = param, draw(391, 37, dtype=dtype).mT, mean, square
        for f, where in ((adamw.update, device), (adamw.reference, torch.device("cpu"))):
            settings = adamw.Settings(torch.tensor(2, device=where), 0.1, (0.9, 0.99), 1e-8, 0.1)
            p, g, m, s = _copies(tensors, where)
            (updated,), _ = f([adamw.Leaf(p, g, m, s, True)], settings)
            results.append([x.bfloat16() for x in compact.decode(*updated)])
        yield from zip(*results, strict=True)


def _sums(draw: Draw, device: torch.device) -> _Pairs:
    tensors = [draw(96, 128), draw(96, 128, dtype=torch.bfloat16), draw(37, 91), draw(16)]
    there = _copies(tensors, device)
    yield sums.sum_of_squares(there), torch.stack([x.float().square().sum() for x in tensors]).sum()
    mean = sums.weighted_sum(there[:2], (3, 2), 5, torch.float32)
    yield mean, sums.weighted_sum_reference(tensors[:2], (3, 2), 5)


def _copies(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    return [x.to(device, copy=True) for x in tensors]


def relative_error(actual: Tensor, expected: Tensor) -> float:
    """Relative, in norm, and infinite if the two disagree about which values are finite."""
    actual, expected, finite = actual.cpu().double(), expected.double(), expected.isfinite()
    if not torch.equal(actual.isfinite(), finite):
        return math.inf
    difference = (actual - expected)[finite].norm()
    return float(difference / expected[finite].norm()) if difference else 0.0
