"""What a model can do: its held-out loss, a sample of its text, and which tokens it looks at."""

import math

import torch
from torch import Tensor

from fp8fn import parallel
from fp8fn.cli.batches import IGNORED, Batch
from fp8fn.cli.step import Training, autocast, make_loss, my_share
from fp8fn.parallel import P, Parallelized

_TEMPERATURE = 0.7


@torch.no_grad()
def can_chunk_loss(model: Parallelized, params: dict[str, Tensor]) -> bool:
    """Whether the model's logits are its head's result. `model` must need no state."""
    tokens = torch.tensor([[1, 2, 3, 4]])
    try:
        make_loss(model)(params, {}, my_share(model, Batch(tokens, tokens, None)))
    except NotImplementedError:
        return False
    return True


@torch.no_grad()
def mean_loss(
    model: Parallelized, now: Training, batch: Batch, at_once: int, *, chunked: bool
) -> float:
    """The mean loss over `batch`, taken `at_once` sequences at a time."""
    loss = make_loss(model, chunked=chunked)
    parts = batch.split(math.ceil(len(batch.tokens) / at_once))
    losses = torch.stack([loss(now.params, now.state, my_share(model, part)) for part in parts])
    total = sum(mean * part.counted for mean, part in zip(losses.tolist(), parts, strict=True))
    return total / max(batch.counted, 1)


@torch.no_grad()
def sample(
    model: Parallelized, now: Training, prompt: Tensor, *, length: int, window: int, seed: int
) -> list[int]:
    """`prompt` and up to `length` more tokens, each drawn given the `window` tokens before it."""
    generator, mesh = torch.Generator().manual_seed(seed), model.mesh
    tokens: list[int] = prompt.tolist()
    for _ in range(length):
        context = torch.tensor([tokens[-window:]], device=mesh.device_type)
        with autocast(context):
            shard = model.apply(now.params, now.state, context, use_cache=False).logits
        last = parallel.unshard_sequence(shard, mesh["cp"], context.shape[1])[0, -1]
        logits = parallel.unshard(last, P("tp"), mesh).float().cpu()
        probabilities = (logits / _TEMPERATURE).softmax(-1)
        if not probabilities.isfinite().all():
            break
        tokens.append(int(torch.multinomial(probabilities, 1, generator=generator)))
    return tokens


@torch.no_grad()
def depends_on(
    model: Parallelized, params: dict[str, Tensor], *, position: int, token: int, packed: bool
) -> bool:
    """Whether the prediction at `position` of four changes with the one at `token`.

    If `packed`, they are two documents of two. `model` must not be in FP8, whose scales would tell.
    """
    tokens, labels = torch.tensor([[1, 2, 3, 4]]), torch.full((1, 4), IGNORED)
    labels[0, position] = 1
    positions = torch.tensor([[0, 1, 0, 1]]) if packed else None
    unchunked = make_loss(model, chunked=False)

    def loss(tokens: Tensor) -> float:
        batch = my_share(model, Batch(tokens, labels, positions))
        # Under vjp, so that a model that torch.func refuses is found out here.
        return float(torch.func.vjp(lambda p: unchunked(p, {}, batch), params)[0])

    first, second = loss(tokens), loss(tokens.index_fill(1, torch.tensor(token), 5))
    return abs(first - second) > 1e-4 * abs(first)
