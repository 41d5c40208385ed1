"""Running a function a second time as it ran the first: random numbers, autocast, mesh axes."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.enclosing import enclosing
from fp8fn._internals import TorchDispatchMode, parameters, torch_pytree


class Replay:
    """Notes the conditions of a first run on `tensors`, to restore them for later runs.

    Eager code goes back to the states of the default generators and of `generators`. A traced graph
    has no such states: it passes None, and makes its first run under `draws`.
    """

    def __init__(self, tensors: Sequence[Tensor], generators: list[torch.Generator] | None) -> None:
        devices = [d for d in {x.device for x in tensors} if d.type not in ("cpu", "meta")]
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in devices)}
        ]
        self._axes, self._states, self.draws = enclosing.axes, [], _Draws()
        if generators is not None:
            defaults = [torch.get_device_module(d).default_generators[d.index] for d in devices]
            every = [torch.default_generator, *defaults, *generators]
            self._states = [(generator, generator.get_state()) for generator in every]

    @contextlib.contextmanager
    def again(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(vars(enclosing).update, dict(vars(enclosing)))
            enclosing.axes, enclosing.recomputing = self._axes, True
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            for generator, state in self._states:
                stack.callback(generator.set_state, generator.get_state())
                generator.set_state(state)
            if self.draws.recorded:
                stack.enter_context(_Draws(iter(self.draws.recorded)))
            yield


class _Draws(TorchDispatchMode):
    """Records the results of random operators, or hands out the `earlier` ones in their place."""

    supports_higher_order_operators = True

    def __init__(self, earlier: Iterator[tuple[Any, Any]] | None = None) -> None:
        super().__init__()
        self.earlier = earlier
        self.recorded: list[tuple[Any, Any]] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_random(op, args, kwargs or {}):
            return op(*args, **(kwargs or {}))
        if self.earlier is None:
            # Fused attention leaves out what its backward needs unless its inputs require grad.
            named = zip(parameters(op), args, strict=False)
            args = [name == "compute_log_sumexp" or arg for (name, _), arg in named]
            result = op(*args, **(kwargs or {}))
            self.recorded.append((op, _copy(result)))
            return result
        recorded, result = next(self.earlier)
        if (recorded, op) == (torch.ops.aten.native_dropout.default, torch.ops.aten.bernoulli.p):
            return result[1].to(args[0].dtype)  # under torch.func, dropout draws only its mask
        assert recorded == op, f"the first run drew with {recorded}, and this one with {op}"
        in_place = op.overloadpacket.__name__.endswith("_")
        return args[0].copy_(result) if in_place else _copy(result)


def _is_random(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    if torch.Tag.nondeterministic_seeded not in getattr(op, "tags", ()):
        return False
    # Fused attention has the tag whether or not it drops anything.
    for position, (name, default) in enumerate(parameters(op)):
        if name == "dropout_p":
            return (args[position] if position < len(args) else kwargs.get(name, default)) != 0
    return True


def _copy(tree: Any) -> Any:
    return torch_pytree.tree_map_only(Tensor, Tensor.clone, tree)
