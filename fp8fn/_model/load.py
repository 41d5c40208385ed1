"""How a batch's tokens spread over the experts, and the two ways to even that out."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fp8fn._model.context import Context

Total = Callable[[Tensor], Tensor] | None


class Load(NamedTuple):
    """What the routers did with the whole batch. Every rank of a mesh has the same.

    Attributes:
        counts: for each module of experts, by name, the tokens that each expert got, as int64 [E].
        loss: the balancing loss times the config's coefficient, or 0 if the model has none.
    """

    counts: dict[str, Tensor]
    loss: Tensor


def token_mask(context: Context, args: Any, kwargs: Any) -> Tensor | None:
    """For each token that this rank routes, 0 if it is padding."""
    return attention_mask(args, kwargs) if context.mask is None else context.mask


def attention_mask(args: Any, kwargs: Any) -> Tensor | None:
    """That of a call of a transformers model, if it is [batch, length]."""
    mask = kwargs.get("attention_mask", args[1] if len(args) > 1 else None)
    return mask if isinstance(mask, Tensor) and mask.ndim == 2 else None


def _counted(mask: Tensor | None, rows: int) -> Tensor | None:
    """Whether each of a layer's `rows` counts, as [rows, 1]. None if they are other tokens.

    With a cache they are the mask's last ones, and Llama 4 has several rows for each.
    """
    if mask is None or not mask.numel() or rows % mask.shape[0]:
        return None
    length = rows // mask.shape[0]
    mask = mask[:, max(mask.shape[1] - length, 0) :] != 0
    if not length or length % mask.shape[1]:
        return None
    return mask.unsqueeze(2).expand(-1, -1, length // mask.shape[1]).reshape(rows, 1)


def _counts(chosen: Tensor, number: int, mask: Tensor | None) -> Tensor:
    """How often each of a `number` of experts is among `chosen` [rows, k]."""
    ones, counted = torch.ones_like(chosen, dtype=torch.int64), _counted(mask, chosen.shape[0])
    ones = ones if counted is None else ones * counted
    return ones.new_zeros(number).scatter_add(0, chosen.flatten().long(), ones.flatten())


def count_tokens(
    chosen: Mapping[str, Sequence[Tensor]],
    numbers: Mapping[str, int],
    mask: Tensor | None,
    total: Total,
    device: torch.device,
) -> dict[str, Tensor]:
    """`Load.counts`, from the experts that each module's calls were given, in one collective."""
    counts = []
    for name, number in numbers.items():
        none = torch.zeros(number, dtype=torch.int64, device=device)
        counts.append(sum([_counts(ids, number, mask) for ids in chosen[name]], none))
    if counts and total is not None:
        counts = list(total(torch.cat(counts)).split(list(numbers.values())))
    return dict(zip(numbers, counts, strict=True))


def balancing_loss(
    logits: Sequence[Tensor], top_k: int, mask: Tensor | None, total: Total
) -> Tensor:
    """E times the sum over experts of their choices per token times their mean probability.

    The tokens of all layers are pooled, as in transformers. Perfect balance gives `top_k`.
    """
    sums = router_sums(logits, top_k, mask)
    counts, mass = sums if total is None else total(sums)
    return balance_of(counts, mass, top_k)


def router_sums(logits: Sequence[Tensor], top_k: int, mask: Tensor | None) -> Tensor:
    """Over the tokens of these layers, each expert's choices and its probability, as [2, E]."""
    terms, number = [], logits[0].shape[-1]
    for layer in logits:
        probabilities = layer.reshape(-1, number).softmax(-1)
        counts = _counts(probabilities.topk(top_k).indices, number, mask)
        counted = _counted(mask, probabilities.shape[0])
        kept = probabilities.float() if counted is None else probabilities.float() * counted
        terms.append(torch.stack([counts.float(), kept.sum(0)]))
    return torch.stack(terms).sum(0)


def balance_of(counts: Tensor, mass: Tensor, top_k: int) -> Tensor:
    """`balancing_loss` from the two `router_sums`. It is linear in `mass`."""
    tokens = (counts.detach().sum() / top_k).clamp_min(1)
    return counts.shape[0] * (counts.detach() / tokens * (mass / tokens)).sum()


def balanced(bias: Tensor, counts: Tensor, rate: float | Tensor) -> Tensor:
    """`bias` up by `rate` for experts with fewer tokens than the mean, and down for the others."""
    below = (counts.sum() - counts * counts.shape[0]).sign()
    return bias + (rate * below.float()).view(bias.shape)
