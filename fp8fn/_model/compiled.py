"""Blocks that are compiled once and reused, so that a deeper model compiles no longer."""

import contextlib
import contextvars
import itertools
import types
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._autodiff.remat import has_cache
from fp8fn._internals import is_transformed
from fp8fn._model.skeleton import mix_in

_enabled = contextvars.ContextVar("compile", default=True)
_numbers = itertools.count()


def compile_blocks(blocks: Iterable[nn.Module]) -> None:
    """Make a skeleton's blocks run compiled. Those that are alike share a graph."""
    functions: dict[type, Callable[..., Any]] = {}
    for block in blocks:
        mix_in(block, _Compiled)
        if type(block) not in functions:
            functions[type(block)] = torch.compile(_with_its_own_code(_run))
        vars(block)["fp8_compiled"] = functions[type(block)]


@contextlib.contextmanager
def uncompiled() -> Iterator[None]:
    token = _enabled.set(False)
    try:
        yield
    finally:
        _enabled.reset(token)


def _run(block: Any, args: Any, kwargs: Any) -> Any:
    return block.fp8_forward(*args, **kwargs)


def _with_its_own_code(f: Any) -> Callable[..., Any]:
    """Dynamo limits recompilations by code, and takes sizes for dynamic by the code's name."""
    code = f.__code__.replace(co_name=f"block_{next(_numbers)}")
    return types.FunctionType(code, f.__globals__)


class _Compiled:
    fp8_watcher = None

    def fp8_forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)  # type: ignore[misc]

    def forward(self: Any, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling() or not _can_compile(self, args, kwargs):
            return self.fp8_forward(*args, **kwargs)
        return self.fp8_compiled(self, args, kwargs)


def _can_compile(block: Any, args: Any, kwargs: Any) -> bool:
    on_meta = any(isinstance(x, Tensor) and x.is_meta for x in (*args, *kwargs.values()))
    # With a key-value cache, each block and each length would be compiled anew.
    if on_meta or has_cache(args, kwargs) or block.fp8_watcher is not None or not _enabled.get():
        return False
    if is_transformed():
        warnings.warn(
            "apply: torch.func cannot transform compiled blocks, so they run uncompiled. "
            "Differentiate with fp8fn.value_and_grad, or compile the whole step.",
            stacklevel=2,
        )
        return False
    return True
