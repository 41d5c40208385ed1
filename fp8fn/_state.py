"""The state of delayed scaling, and its update from what a step observed."""

from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor

from fp8fn._internals import register_dataclass
from fp8fn._tree import align
from fp8fn.kernels.scales import BINS, NON_FINITE_BIN, highest_bin

Tree = TypeVar("Tree")
Device = torch.device | str | int | None

LINEAR_TENSORS = ("input", "weight", "grad_output")

_MAX_HISTORY = 2**24  # fp32 counts exactly up to here
_MAX_MARGIN = 32
_LARGEST_BIN = 253  # the scale 2^126, whose reciprocal is still a normal number


@dataclass(frozen=True, eq=False, repr=False)
class ScaleState:
    """One tensor's recent scales. A pytree whose only leaf is `bins`, fp32 [256].

    The state of E experts, each of which has scales of its own, has bins [E, 256].

    Bin b stands for the scale 2^(b - 127) and holds the steps until it expires. The scale in use
    is the highest occupied bin; while there is none, the scale comes from the data.

    The gradient with respect to a state is an observation: a `ScaleState` whose bins count the
    tensors that needed each scale, with the last bin for tensors that were not finite. Sums and
    means of observations keep their highest bin, so they may be accumulated like any gradient.
    """

    bins: Tensor
    history: int
    margin: int

    def __repr__(self) -> str:
        return f"ScaleState({_describe(self.bins)}, history={self.history}, margin={self.margin})"


register_dataclass(ScaleState, ["bins"])


def _describe(bins: Any) -> str:
    if not isinstance(bins, Tensor):
        return repr(bins)
    if bins.ndim == 2:
        return f"{len(bins)} experts"
    try:
        top = int(highest_bin(bins))
    except RuntimeError:  # on the meta device, batched or being traced
        return f"bins={list(bins.shape)} on {bins.device}"
    return {0: "empty", NON_FINITE_BIN: "not finite"}.get(top, f"scale=2**{top - 127}")


def init_scale_state(*, history: int = 1024, margin: int = 0, device: Device = None) -> ScaleState:
    """An empty state for one tensor.

    Its scale will be the largest that the last `history` steps needed, times 2**`margin`.
    """
    if not isinstance(history, int) or not 1 <= history <= _MAX_HISTORY:
        raise ValueError(f"history must be an integer from 1 to {_MAX_HISTORY}, not {history!r}.")
    if not isinstance(margin, int) or not 0 <= margin <= _MAX_MARGIN:
        raise ValueError(f"margin must be an integer from 0 to {_MAX_MARGIN}, not {margin!r}.")
    return ScaleState(torch.zeros(BINS, dtype=torch.float32, device=device), history, margin)


def init_linear_state(
    *, history: int = 1024, margin: int = 0, device: Device = None, experts: int | None = None
) -> dict[str, ScaleState]:
    """Empty states for a linear layer's "input", "weight" and "grad_output".

    With `experts`, each has an entry for that many weights, as `grouped_linear` takes it.
    """
    if experts is not None and (not isinstance(experts, int) or experts < 0):
        raise ValueError(f"experts must be an integer of at least 0, not {experts!r}.")
    bins = init_scale_state(history=history, margin=margin, device=device).bins
    shape = (BINS,) if experts is None else (experts, BINS)
    return {name: ScaleState(bins.new_zeros(shape), history, margin) for name in LINEAR_TENSORS}


def bins_of(where: str, name: str, state: Any, experts: int | None = None) -> Tensor:
    """The bins of a state that a user passed as the argument `name`."""
    if not isinstance(state, ScaleState):
        raise TypeError(
            f"{where}: {name} must be one tensor's state, from init_scale_state(), "
            f"not {type(state).__name__}."
        )
    shape = [BINS] if experts is None else [experts, BINS]
    if state.bins.dtype != torch.float32 or list(state.bins.shape) != shape:
        advice = "Leave states out when you convert a tree's dtype"
        if experts is not None and state.bins.dtype == torch.float32:
            advice = f"Each weight has scales of its own: use init_linear_state(experts={experts})"
        raise ValueError(
            f"{where}: {name} must hold float32 {shape}, but holds {state.bins.dtype} "
            f"{list(state.bins.shape)}. {advice}."
        )
    return state.bins


def update_state(state: Tree, observed: Tree) -> Tree:
    """The states for the next step. Call it once per optimizer step.

    `state` is any pytree of states, and `observed` the gradient with respect to it. A tensor that
    did not occur in the step, was all zeros or was not finite keeps its state.

    >>> from fp8fn import dequantize, quantize
    >>> state = init_scale_state()
    >>> observed = torch.func.grad(lambda s: dequantize(quantize(torch.ones(4), s)).sum())(state)
    >>> update_state(state, observed)
    ScaleState(scale=2**-8, history=1024, margin=0)
    """
    pairs, rebuild = align("update_state", {"state": state, "observed": observed}, _is_state)
    # Alike states advance as one tensor: a model has hundreds, and each is tiny.
    groups: dict[tuple[Any, ...], list[int]] = {}
    for index, (old, seen) in enumerate(pairs):
        _check_pair(old, seen)
        kind = (old.history, old.margin, tuple(old.bins.shape[:-1]), str(old.bins.device))
        groups.setdefault(kind, []).append(index)
    updated = {}
    for (history, margin, _, _), indices in groups.items():
        bins, counts = (torch.stack([pairs[i][n].bins.detach() for i in indices]) for n in (0, 1))
        for i, row in zip(indices, _advance(bins, counts, history, margin).unbind(), strict=True):
            updated[i] = ScaleState(row.clone(), history, margin)
    return rebuild([updated[index] for index in range(len(pairs))])


def _is_state(node: Any) -> bool:
    return isinstance(node, ScaleState)


def _check_pair(old: Any, new: Any) -> None:
    if not _is_state(old):
        raise TypeError(f"update_state: state must hold scale states, not {type(old).__name__}.")
    if new.bins is None:
        raise ValueError(
            "update_state: an observation is None. With .backward(), call requires_grad_() on the "
            "bins of every state before the forward pass, and pass zeros for a layer that did "
            "not run."
        )
    if not isinstance(new.bins, Tensor) or new.bins.shape != old.bins.shape:
        found = list(new.bins.shape) if isinstance(new.bins, Tensor) else new.bins
        raise ValueError(
            f"update_state: a state of shape {list(old.bins.shape)} has the observation {found}. "
            "After vmap, sum the observations over the batch dim first."
        )


def _advance(bins: Tensor, counts: Tensor, history: int, margin: int) -> Tensor:
    needed = highest_bin(counts).unsqueeze(-1)
    index = torch.arange(BINS, device=bins.device)
    renewed = index == (needed + margin).clamp_max(_LARGEST_BIN)
    advanced = torch.where(renewed, history, (bins - 1).clamp_min(0))
    return torch.where((needed > 0) & (needed < NON_FINITE_BIN), advanced, bins)
