"""The methods of a transformed model that concern its routers."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from fp8fn._layers.cross_entropy import IGNORED
from fp8fn._model.arguments import Params, check_names, check_params
from fp8fn._model.calls import Buffers, Tensors, _Calls
from fp8fn._model.context import Context
from fp8fn._model.huggingface.context_parallel import first_input
from fp8fn._model.huggingface.loss import LossLabels
from fp8fn._model.load import Load, balanced, count_tokens, token_mask


class _Routed(_Calls):
    _balanced: list[str]  # the models within that have a balancing loss
    _biases: dict[str, str | None]  # the name of the router's bias for each module of experts

    def apply_with_load(
        self,
        params: Params,
        state: Any,
        buffers: Buffers,
        /,
        *args: Any,
        load_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Any, Load]:
        """What `apply` gives with these buffers, and the `Load` of the model's experts.

        The load leaves out the tokens where `load_mask` [batch, length] is 0. By default that is
        the `attention_mask`, which packed sequences do not have.
        """
        run = functools.partial(self._apply, params, state, buffers, args, kwargs)
        return self._with_load(run, check_params(params, self._shapes), load_mask, args, kwargs)

    def loss_with_load(
        self,
        params: Params,
        state: Any,
        buffers: Buffers,
        /,
        *args: Any,
        labels: Tensor | None = None,
        shift_labels: Tensor | None = None,
        ignore_index: int = IGNORED,
        num_items_in_batch: Tensor | int | None = None,
        reduction: str = "mean",
        load_mask: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Tensor, Load]:
        """The cross-entropy that `loss` gives with these buffers, and the `Load`.

        It never includes the balancing loss. To train with that, add `load.loss`.
        """
        ids = LossLabels.of(labels, shift_labels, ignore_index, num_items_in_batch, reduction)
        kwargs = ids.added_to(kwargs)
        kwargs = kwargs | {"output_router_logits": False} if self._balanced else kwargs
        run = functools.partial(self._apply, params, state, buffers, args, kwargs)
        loss = functools.partial(self._loss, run, ids)
        return self._with_load(loss, check_params(params, self._shapes), load_mask, args, kwargs)

    def balance(
        self, buffers: Buffers, counts: Mapping[str, Tensor], rate: float | Tensor = 1e-3
    ) -> Tensors:
        """`buffers`, with each router's bias moved by `rate` against `Load.counts`, as in DeepSeek.

        Call it once per optimizer step. Where a family keeps the bias as a frozen parameter, it
        takes those too. A bias comes back in fp32, since 16 bits would lose the move.
        """
        check_names("counts", counts, self._biases, "balance")
        keys = {key: name for name, key in self._biases.items() if key}
        return {
            k: balanced(x, counts[keys[k]], rate) if k in keys else x for k, x in buffers.items()
        }

    def _with_load(
        self, f: Callable[[Context], Any], device: torch.device, mask: Any, args: Any, kwargs: Any
    ) -> tuple[Any, Load]:
        if mask is not None and mask.shape != (tokens := first_input(args, kwargs).shape[:2]):
            raise ValueError(
                f"apply: load_mask must be {list(tokens)}, like the tokens, not {list(mask.shape)}."
            )
        sown: dict[str, Any] = dict.fromkeys([*self._table.experts, *self._balanced], ())
        result = f(Context(mask=mask, sown=sown))
        context = self._with_tokens(Context(mask=mask), args, kwargs)
        mask = token_mask(context, args, kwargs)
        counts = count_tokens(sown, self._table.experts, mask, context.total, device)
        terms = [term for name in self._balanced for term in sown[name]]
        return result, Load(counts, sum(terms, torch.zeros((), device=device)))
