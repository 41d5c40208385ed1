"""The routers' balancing loss, from the whole batch, and with blocks recomputed or compiled.

transformers takes the routers' logits out of their blocks by hooks, and sees one rank's tokens.
"""

import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from fp8fn._model.context import Sowing, harvest, mix_in
from fp8fn._model.load import balancing_loss, token_mask

_FUNCTION = "load_balancing_loss_func"
_SIGNATURE = ["gate_logits", "num_experts", "top_k", "attention_mask"]


class BalanceConfig(NamedTuple):
    """`routers` has, for each submodule that gives logits, their index among its results."""

    routers: dict[str, int]
    top_k: int
    coefficient: float


class Router(Sowing):
    fp8_logits_at: int

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        result = super().forward(*args, **kwargs)
        self.fp8_sow(result[self.fp8_logits_at] if isinstance(result, tuple) else result)
        return result


class Balanced(Sowing):
    """A model that adds the loss under `output_router_logits`. It sows that term."""

    config: Any
    fp8_balance: BalanceConfig
    fp8_routers: tuple[Router, ...]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        forward, asked = super().forward, kwargs.get("output_router_logits")
        if asked is None:
            asked = getattr(self.config.get_text_config(), "output_router_logits", False)
        if not asked and self.fp8_sown is None:
            return forward(*args, **kwargs)
        as_dict = kwargs.get("return_dict")
        options = kwargs | {"output_router_logits": False, "return_dict": True}
        result, sown = harvest(self.fp8_routers, lambda: forward(*args, **options))
        logits = tuple([x for calls in sown for x in calls])
        mask = token_mask(self.fp8_context, args, kwargs)
        loss = balancing_loss(logits, self.fp8_balance.top_k, mask, self.fp8_context.total)
        self.fp8_sow(term := self.fp8_balance.coefficient * loss)
        if asked:
            total: Tensor | None = result.loss
            fields = {"loss": total if total is None else total.add_(term), "aux_loss": loss}
            result = type(result)(**{**result, **fields, "router_logits": logits})
        as_dict = self.config.return_dict if as_dict is None else as_dict
        return result if as_dict else result.to_tuple()


def open_balancing(module: nn.Module) -> list[str]:
    """Make the models within `module` compute the loss so. Returns their names."""
    configs = {name: _match(owner) for name, owner in module.named_modules()}
    for name, config in configs.items():
        if config:
            _convert(module.get_submodule(name), config)
    return [name for name, config in configs.items() if config]


def _match(module: Any) -> BalanceConfig | None:
    """For a model whose `forward` calls the usual function, as nearly all mixtures do."""
    forward = inspect.unwrap(type(module).forward)
    if _FUNCTION not in getattr(getattr(forward, "__code__", None), "co_names", ()):
        return None
    function = forward.__globals__.get(_FUNCTION)
    is_usual = function and function.__module__.startswith("transformers.")
    if not is_usual or list(inspect.signature(function).parameters) != _SIGNATURE:
        return None
    config, routers = module.config.get_text_config(), _routers(module, "", [])

    def setting(*names: str) -> Any:
        return next((getattr(x, n) for x in (module, config) for n in names if hasattr(x, n)), None)

    top_k, factor = setting("num_experts_per_tok"), setting("router_aux_loss_coef", "aux_loss_coef")
    return (
        BalanceConfig(routers, top_k, factor) if routers and top_k and factor is not None else None
    )


def _routers(module: Any, name: str, recorders: list[Any]) -> dict[str, int]:
    """The modules whose results the nearest model around them records as "router_logits"."""
    if hasattr(module, "can_record_outputs"):
        given = module.can_record_outputs.get("router_logits", [])
        recorders = given if isinstance(given, list) else [given]
    found: dict[str, int] = {}
    for key, child in module.named_children():
        found |= _routers(child, f"{name}.{key}", recorders)
    for recorder in recorders:
        cls, within = (
            getattr(recorder, "target_class", recorder),
            getattr(recorder, "layer_name", None),
        )
        is_placed = not within or f".{within.strip('.')}." in f"{name}."
        if isinstance(cls, type) and isinstance(module, cls) and is_placed:
            found[name[1:]] = getattr(recorder, "index", 1)
    return found


def _convert(module: nn.Module, config: BalanceConfig) -> None:
    routers = tuple(map(module.get_submodule, config.routers))
    mix_in(module, Balanced, fp8_balance=config, fp8_routers=routers, fp8_sown=None)
    for router, index in zip(routers, config.routers.values(), strict=True):
        mix_in(router, Router, fp8_logits_at=index, fp8_sown=None)
