"""Blocks that are recomputed in backward, and blocks that are compiled once and reused."""

import itertools
import types
import warnings
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

import optree
import torch
from torch import Tensor, nn

from fp8fn._autodiff.remat import has_cache, remat_call
from fp8fn._internals import capturing_sizes, is_transformed
from fp8fn._layers.memo import Memo
from fp8fn._model.context import Converted, Sowing, bind, harvest, mix_in

_numbers = itertools.count()


class Recomputed(Converted):
    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        forward, context = super().forward, self.fp8_context
        if context.watcher is not None:
            return forward(*args, **kwargs)
        # By backward, the call has ended. So each run binds the modules anew, from its arguments.
        modules = [m for m in self.modules() if isinstance(m, Converted)]
        sowing = [m for m in modules if isinstance(m, Sowing) and m.fp8_sown is not None]
        inputs: Any = [m.fp8_inputs for m in modules]
        tensors: list[Tensor]
        tensors, structure = optree.tree_flatten(inputs)
        device = None if context.memo is None else context.memo.token.device
        context = replace(context, memo=None, sown=None)

        def run(tensors: list[Any], /, *args: Any, **kwargs: Any) -> Any:
            before = self.fp8_context, [m.fp8_inputs for m in modules]
            own = replace(context, memo=None if device is None else Memo.new(device))
            inputs: Any = optree.tree_unflatten(structure, tensors)
            try:
                bind(modules, own, inputs)
                return harvest(sowing, lambda: forward(*args, **kwargs))
            finally:
                bind(modules, *before)

        result, sown = remat_call(run, (tensors, *args), kwargs, self)
        for module, values in zip(sowing, sown, strict=True):
            module.fp8_sow(*values)
        return result


class Compiled(Converted):
    fp8_compiled: "_CompiledForward"

    def uncompiled_forward(self, /, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not self._can_compile(args, kwargs):
            return self.uncompiled_forward(*args, **kwargs)
        return self.fp8_compiled.run(self, args, kwargs)

    def _can_compile(self, args: Any, kwargs: Any) -> bool:
        context = self.fp8_context
        on_meta = any(isinstance(x, Tensor) and x.is_meta for x in (*args, *kwargs.values()))
        # With a key-value cache, each block and each length would be compiled anew.
        if on_meta or has_cache(args, kwargs) or context.watcher or not context.compiles:
            return False
        if is_transformed():
            warnings.warn(
                "apply: torch.func cannot transform compiled blocks, so they run uncompiled. "
                "Differentiate with fp8fn.value_and_grad, or compile the whole step.",
                stacklevel=2,
            )
            return False
        return True


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Make these blocks run compiled. Those that are alike share a graph."""
    by_kind: dict[tuple[type, bool], _CompiledForward] = {}
    for block in blocks:
        reads_sizes = any(isinstance(m, Converted) and m.fp8_reads_sizes() for m in block.modules())
        if (kind := (type(block), reads_sizes)) not in by_kind:
            by_kind[kind] = _CompiledForward(reads_sizes)
        mix_in(block, Compiled, fp8_compiled=by_kind[kind])


class _CompiledForward:
    """`_run` compiled, from a code object of its own. Unpickled, it compiles anew.

    Dynamo limits recompilations by code, and takes sizes for dynamic by the code's name.
    """

    __slots__ = ("run",)

    def __init__(self, reads_sizes: bool = False) -> None:
        code = _run.__code__.replace(co_name=f"block_{next(_numbers)}")
        run = torch.compile(types.FunctionType(code, globals()))
        self.run = capturing_sizes(run) if reads_sizes else run

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(self), ()


def _run(block: Compiled, args: Any, kwargs: Any) -> Any:
    return block.uncompiled_forward(*args, **kwargs)
