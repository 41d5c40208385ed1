"""A stage is the model's own forward, with stand-ins for the modules of other stages.

So it makes masks and rotary tables as always. The block before its first returns what the stage
before has sent, and the call ends after its last.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._model.context import Converted, mix_in
from fp8fn.parallel._model.mixins import FsdpUnit, sharded_layers
from fp8fn.parallel._pipeline import messages
from fp8fn.parallel._pipeline.messages import Entry, Path, placeholder
from fp8fn.parallel._pipeline.probe import LENGTH, ROWS, Flow, shared_arguments
from fp8fn.parallel._pipeline.stages import Stage


class _End(Exception):
    pass


@dataclass
class Visit:
    """One microbatch in one stage.

    Attributes:
        received: gives copies of what the block before the stage handed on, as in `Flow`. The model
            may change them in place, and its first call may run twice.
        sent: what the stage's last block has handed on.
    """

    flow: Flow
    stage: Stage
    received: Any = None
    sent: Any = None

    def block(self, index: int, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        dicts = {k: x for k, x in shared_arguments(args, kwargs).items() if k in self.flow.shared}
        if index < self.stage.start - 1:
            return self._any_result(index, args, kwargs)
        if index == self.stage.start - 1:
            result, contents = self.received()
            for key, content in contents.items():
                dicts[key].update(content)
            return result
        result = forward(*args, **kwargs)
        if index < self.stage.stop - 1 or self.stage.is_last:
            return result
        self.sent = result, dicts
        raise _End

    def _any_result(self, index: int, args: Any, kwargs: Any) -> Any:
        """Something of the right form, whose values nothing reads."""
        x = next(x for x in (*args, *kwargs.values()) if isinstance(x, Tensor))

        def make(_: Path, entry: Entry) -> Tensor:
            if len(entry.shape) == x.ndim and entry.shape[-1:] == [*x.shape[-1:]]:
                return x
            return placeholder(resized(entry.shape, *x.shape[:2]), entry.dtype, x.device)

        return messages.build(self.flow.forms[index], make)[0]


def resized(shape: Sequence[int], rows: int, length: int) -> list[int]:
    """A shape from the trial, for other tokens."""
    known = {ROWS: rows, LENGTH: length, ROWS * LENGTH: rows * length}
    return [known.get(size, size) for size in shape]


class _Block(Converted):
    fp8_index: int

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.fp8_context.stage.block(self.fp8_index, super().forward, args, kwargs)


class _Lookup(Converted):
    """An embedding. Another stage's is neither gathered nor read."""

    fp8_lookup: tuple[str, tuple[int, ...]]

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        name, dims = self.fp8_lookup
        if name in self.fp8_context.stage.stage.modules:
            return super().forward(*args, **kwargs)
        return next(self.parameters()).new_full((*args[0].shape, *dims), torch.nan)


class _Root(Converted):
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return super().forward(*args, **kwargs)
        except _End:
            return None


def install(copy: nn.Module, flow: Flow, stages: Sequence[Stage]) -> None:
    """Make a converted copy run the stage of each call's `Visit`. These mixins go outermost."""
    for index, name in enumerate(flow.blocks):
        mix_in(copy.get_submodule(name), _Block, fp8_index=index)
    for name, dims in flow.lookups.items():
        mix_in(copy.get_submodule(name), _Lookup, fp8_lookup=(name, dims))
    mix_in(copy, _Root)
    _prefetch_within_stages(copy, stages)


def _prefetch_within_stages(copy: nn.Module, stages: Sequence[Stage]) -> None:
    names = {id(layer): name for name, layer in sharded_layers(copy).items()}

    def runners(unit: FsdpUnit) -> list[bool]:
        return [all(names[id(x)] in stage.modules for x in unit.fp8_layers) for stage in stages]

    for unit in [m for m in copy.modules() if isinstance(m, FsdpUnit)]:
        if any(runners(following) != runners(unit) for following in unit.fp8_next):
            unit.fp8_next = ()
