"""One optimizer for each group of parameters."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fp8fn._checks import some
from fp8fn._floats import floats
from fp8fn._tree import align
from fp8fn.optim._donation import check_donation
from fp8fn.optim._globs import as_globs, names_of, narrowest
from fp8fn.optim._optimizer import Optimizer, check_update


def partition(optimizers: Mapping[Any, Optimizer]) -> Optimizer:
    """An optimizer that gives each parameter to the one whose glob matches its name.

    A key is a glob or a tuple of globs. Where several match, the one that matches the fewest
    parameters wins, and of equals the last. So "*" takes the rest. Each parameter needs a glob, and
    each glob a parameter.

    The state has that of each optimizer under its first glob. An optimizer sees the whole tree,
    with `()` in place of the others' parameters, and gets the options of `update`.

    >>> import torch
    >>> from fp8fn.optim import adamw
    >>> optimizer = partition({"*": adamw(0.1, weight_decay=0), "head": adamw(0.0)})
    >>> params = {"body.weight": torch.ones(1), "head.weight": torch.ones(1)}
    >>> optimizer.update(params, params, optimizer.init(params))[0]
    {'body.weight': tensor([0.9000]), 'head.weight': tensor([1.])}
    """
    if not isinstance(optimizers, Mapping) or not all(
        isinstance(optimizer, Optimizer) for optimizer in optimizers.values()
    ):
        raise TypeError(
            "partition: takes a dict from globs to optimizers, as in "
            "partition({'*_proj.weight': muon(0.02), '*': adamw(3e-4)})."
        )
    groups = [as_globs("partition", "each key", key) for key in optimizers]
    globs = tuple(glob for group in groups for glob in group)
    if not groups or not all(groups) or len(set(globs)) < len(globs):
        raise ValueError(f"partition: each optimizer needs globs of its own, but got {groups}.")
    by_key = {group[0]: x for group, x in zip(groups, optimizers.values(), strict=True)}
    rule = _Partition(by_key, globs, tuple(group[0] for group in groups for _ in group))
    return Optimizer(rule.init, rule.update, rule.specs)


@dataclass(frozen=True, eq=False)
class _Partition:
    """`keys` has, for each glob, the key of its optimizer."""

    optimizers: dict[str, Optimizer]
    globs: tuple[str, ...]
    keys: tuple[str, ...]

    def init(self, params: Any) -> dict[str, Any]:
        rows, rebuild = floats("partition", {"params": params})
        owners = self._owners(params)
        return {
            key: optimizer.init(rebuild(_only(key, owners, [row[0] for row in rows])))
            for key, optimizer in self.optimizers.items()
        }

    def update(
        self, params: Any, grads: Any, opt_state: Any, **options: Any
    ) -> tuple[Any, dict[str, Any]]:
        check_update("partition", opt_state, list(self.optimizers))
        rows, rebuild = floats("partition", {"params": params, "grads": grads})
        if options.get("donate"):  # each optimizer sees only its own tensors
            check_donation("partition", params, grads, opt_state)
        owners, results, states = self._owners(params), {}, {}
        for key, optimizer in self.optimizers.items():
            own, own_grads = (rebuild(_only(key, owners, [row[i] for row in rows])) for i in (0, 1))
            new, states[key] = optimizer.update(own, own_grads, opt_state[key], **options)
            results[key] = iter(align("partition", {"params": own, f"result of {key}": new})[0])
        return rebuild([next(results[key])[1] for key in owners]), states

    def specs(self, param_specs: Any) -> dict[str, Any]:
        return {key: optimizer.specs(param_specs) for key, optimizer in self.optimizers.items()}

    def _owners(self, params: Any) -> list[str]:
        """The key of each parameter's optimizer."""
        names = names_of(params)
        chosen = narrowest("partition", names, self.globs)
        if left := [repr(name) for name, index in zip(names, chosen, strict=True) if index < 0]:
            raise ValueError(f"partition: no glob matches {some(left)}. Add '*' for the rest.")
        return [self.keys[index] for index in chosen]


def _only(key: str, owners: list[str], leaves: list[Tensor]) -> list[Any]:
    return [leaf if owner == key else () for owner, leaf in zip(owners, leaves, strict=True)]
