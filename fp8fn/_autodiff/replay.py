"""Running a function a second time as it ran the first: random numbers, autocast, variables."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from fp8fn._autodiff.closures import Surroundings
from fp8fn._autodiff.enclosing import enclosing
from fp8fn._internals import TorchDispatchMode, parameters, torch_pytree


class Replay:
    """Notes the conditions of a first run when it is made, to restore them for later runs.

    Eager code goes back to the generators' states. A compiled graph has no such states and no
    surroundings, so there the first run's random tensors are kept and handed out again.
    """

    def __init__(self, arguments: Iterable[Any], around: Surroundings | None) -> None:
        devices = {x.device for x in arguments if isinstance(x, Tensor)}
        accelerators = [device for device in devices if device.type not in ("cpu", "meta")]
        self._autocast = [
            (kind, torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind))
            for kind in {"cpu", *(device.type for device in accelerators)}
        ]
        self._around = around
        self._generators = [torch.default_generator, *(around.generators if around else ())]
        self._generators += [
            torch.get_device_module(device).default_generators[device.index]
            for device in accelerators
        ]
        self._states = [g.get_state() for g in self._generators] if around else None
        self._enclosing = enclosing.axes
        self.draws: list[tuple[Any, Any]] = []

    def first_run(self) -> contextlib.AbstractContextManager[Any]:
        return _Record(self.draws) if self._states is None else contextlib.nullcontext()

    @contextlib.contextmanager
    def later_run(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.callback(vars(enclosing).update, dict(vars(enclosing)))
            enclosing.axes, enclosing.recomputing = self._enclosing, True
            for kind, dtype, enabled in self._autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            if self._around is not None:
                stack.enter_context(self._around.restored())
            if self._states is not None:
                for generator, state in zip(self._generators, self._states, strict=True):
                    stack.callback(generator.set_state, generator.get_state())
                    generator.set_state(state)
            elif self.draws:
                stack.enter_context(_Repeat(self.draws))
            yield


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


class _Record(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, draws: list[tuple[Any, Any]]) -> None:
        super().__init__()
        self.draws = draws

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_random(op, args, kwargs or {}):
            return op(*args, **(kwargs or {}))
        # Fused attention leaves out what its backward needs unless its inputs require grad.
        names = (name for name, _ in parameters(op))
        args = [name == "compute_log_sumexp" or arg for arg, name in zip(args, names, strict=False)]
        result = op(*args, **(kwargs or {}))
        self.draws.append((op, _copy(result)))
        return result


class _Repeat(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, draws: list[tuple[Any, Any]]) -> None:
        super().__init__()
        self.draws = iter(draws)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_random(op, args, kwargs or {}):
            return op(*args, **(kwargs or {}))
        recorded, result = next(self.draws)
        if (recorded, op) == (torch.ops.aten.native_dropout.default, torch.ops.aten.bernoulli.p):
            return result[1].to(args[0].dtype)  # under torch.func, dropout draws only its mask
        assert recorded == op, f"the first run drew with {recorded}, and this one with {op}"
        in_place = op.overloadpacket.__name__.endswith("_")
        return args[0].copy_(result) if in_place else _copy(result)
