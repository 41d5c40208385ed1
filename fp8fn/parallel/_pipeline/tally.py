"""The `Load` of a batch, from its microbatches and stages.

The balancing loss is a product of two sums over the tokens of all layers: the experts' counts, and
their probabilities. So those sums travel through the stages with the hidden state.
"""

from typing import Any

import torch
from torch import Tensor

from fp8fn._model.load import Total, balance_of, count_tokens, router_sums
from fp8fn._names import join_name


class Tally:
    """What this rank has seen of the routers in one call.

    Attributes:
        sowing: the names of the modules whose side results `add` takes.
        counts: for each module of experts, those of this rank's tokens and stages.
        loss: the balancing loss, on the last stage.
        chosen: for each model with a balancing loss, the experts' counts over all layers and ranks,
            on the last stage.
        known: such counts for the whole batch. Without them, each microbatch has a loss of its own.
    """

    def __init__(self, model: Any, device: torch.device, *, count: bool, balance: bool) -> None:
        self._experts, self._device = model._table.experts if count else {}, device
        names = model._balanced if balance else []
        self._configs = {name: model._skeleton.modules[name].fp8_balance for name in names}
        self._routers = {
            name: [join_name(name, router) for router in config.routers]
            for name, config in self._configs.items()
        }
        self.sowing = [*self._experts, *(name for own in self._routers.values() for name in own)]
        self.counts: dict[str, Tensor] = {}
        self.loss = torch.zeros((), device=device)
        self.chosen: dict[str, Tensor] = {}
        self.known: dict[str, Tensor] = {}

    def add(self, sown: Any, mask: Tensor | None, sums: dict[str, Tensor]) -> dict[str, Tensor]:
        """Count a stage's tokens. Returns `sums` with those of its routers added."""
        for name, own in count_tokens(sown, self._experts, mask, None, self._device).items():
            self.counts[name] = self.counts.get(name, 0) + own
        sums = dict(sums)
        for name, routers in self._routers.items():
            if logits := [x for router in routers for x in sown[router]]:
                sums[name] = sums.get(name, 0) + router_sums(
                    logits, self._configs[name].top_k, mask
                )
        return sums

    def term(self, sums: dict[str, Tensor], total: Total, weight: Tensor) -> Tensor:
        """A microbatch's part of the balancing loss, from its sums over all stages."""
        term = torch.zeros((), device=self._device)
        for name, own in sums.items():
            config, (counts, mass) = self._configs[name], own if total is None else total(own)
            self.chosen[name] = self.chosen.get(name, 0) + counts.detach()
            loss = balance_of(self.known.get(name, counts), mass, config.top_k)
            term = term + config.coefficient * (loss if name in self.known else weight * loss)
        self.loss = self.loss + term.detach()
        return term
