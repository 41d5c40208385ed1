"""What a trained model can do: its held-out loss, and a sample of its text."""

import torch
from torch import Tensor

import fp8fn
from fp8fn.cli.step import Training, logits, loss

_TEMPERATURE = 0.7


@torch.no_grad()
def mean_loss(model: fp8fn.Transformed, now: Training, sequences: Tensor, at_once: int) -> float:
    """The mean loss over `sequences`, taken `at_once` at a time."""
    parts = sequences.split(at_once)
    total = sum(float(loss(model, now.params, now.state, part)) * len(part) for part in parts)
    return total / len(sequences)


@torch.no_grad()
def sample(
    model: fp8fn.Transformed, now: Training, prompt: Tensor, *, length: int, window: int, seed: int
) -> list[int]:
    """`prompt` and up to `length` more tokens, each drawn given the `window` tokens before it."""
    generator = torch.Generator().manual_seed(seed)
    tokens: list[int] = prompt.tolist()
    for _ in range(length):
        context = torch.tensor([tokens[-window:]], device=prompt.device)
        scores = logits(model, now.params, now.state, context)[0, -1].cpu()
        chances = (scores / _TEMPERATURE).softmax(-1)
        if not chances.isfinite().all():
            break
        tokens.append(int(torch.multinomial(chances, 1, generator=generator)))
    return tokens
