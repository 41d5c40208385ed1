"""One forward and backward pass, in which every converted layer is measured."""

import contextlib
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fp8fn._internals import torch_pytree
from fp8fn._layers.grouped.linear import grouped_linear
from fp8fn._layers.grouped.mlp import LAYERS
from fp8fn._layers.linear import linear
from fp8fn._model.audit import Audit
from fp8fn._model.context import Context
from fp8fn._model.huggingface.experts import top_k
from fp8fn._model.selection import ROUTER
from fp8fn._model.transform import Transformed
from fp8fn._names import join_name
from fp8fn._quantized import Quantized, extents
from fp8fn._recipe import Recipe, resolve
from fp8fn.kernels.formats import Cast
from fp8fn.numerics._layer import LayerStats
from fp8fn.numerics._report import Report


def report(
    model: Transformed,
    params: Mapping[str, Any],
    state: Any,
    /,
    *args: Any,
    loss: Callable[[Any], Tensor] | None = None,
    compare: str | Recipe | Iterable[str | Recipe] | None = (),
    isolate: bool = False,
    **kwargs: Any,
) -> Report:
    """What FP8 does to each converted layer's input, weight and output gradient on one batch.

    It runs `model.apply(params, state, *args, **kwargs)` and backward once, and changes nothing,
    not even the global random generators. `loss` turns that result into a scalar. By default it is
    the result's own `loss`, as from a transformers model with `labels`, or the result itself.

    The tensors of that one pass are also cast under each recipe in `compare`. A delayed recipe
    takes its scales from `state` where the layer has one, and otherwise from the data.

    A layer that loses much changes the tensors of the others, and can hide their faults. With
    `isolate`, the pass itself is in high precision, so each layer is judged alone.

    It warns if many weights lie on a tie between two FP8 values, as those of a bf16 checkpoint do.

    >>> import fp8fn
    >>> model = fp8fn.transform(torch.nn.Linear(4, 2), "tensorwise")
    >>> x = torch.tensor([[1e6, 1e6, 1e6, 1e6], [1.0, 1.0, 1.0, 1.0]])
    >>> found = report(model, *model.init(), x, loss=torch.sum, compare=["rowwise"])
    >>> [(r["recipe"], r["flushed"]) for r in found.records() if r["tensor"] == "input"]
    [('tensorwise', 0.5), ('rowwise', 0.5)]
    >>> [r["flushed"] for r in found.records(per_matmul=True) if r["recipe"] == "rowwise"][:2]
    [0.0, 0.5]
    """
    _check(model, params, loss)
    compared = _compared(compare)
    modules = {name: _parts(model, name) for name in model.layers}
    layers = {
        label: _layer(model, params, name, part, compared)
        for name, parts in modules.items()
        for part, label in parts.items()
    }
    leaves = torch_pytree.tree_leaves(dict(params))
    gpus = list({x.device for x in leaves if isinstance(x, Tensor) and x.is_cuda})
    with torch.random.fork_rng(gpus), torch.inference_mode(False), torch.enable_grad():
        recorder = _Recorder(model, layers, state, isolate)
        constants = {k: p.detach() if isinstance(p, Tensor) else p for k, p in params.items()}
        # Not `apply`, whose first call would take the measuring for a misuse of the weights. This
        # audit watches no weights, and only refuses torch's checkpoint as `apply` does.
        with Audit({}, constants.values()):
            context = Context(watcher=recorder.tap)
            result, _ = model._run(constants, state, model.buffers, context, args, kwargs)
        value = _loss(result, loss)
        del result
        recorder.backward(value)
    skipped = [name for name, why in model._selection.left_out.items() if why != ROUTER]
    names = {name: list(parts.values()) for name, parts in modules.items()}
    culprit = recorder.first_non_finite
    found = Report(value.item(), layers, names, skipped, compared, recorder.tokens, culprit)
    if warning := found._tie_warning():
        warnings.warn(f"report: {warning}", stacklevel=2)
    return found


class _Recorder:
    """Backward is taken for a zero that is added to each output, so no weight gets a gradient."""

    def __init__(
        self, model: Transformed, layers: dict[str, LayerStats], state: Any, isolated: bool
    ) -> None:
        self._model, self._layers, self._state, self._isolated = model, layers, state, isolated
        self._zero = torch.zeros((), device="cpu", requires_grad=True)
        self.tokens = 0
        self.first_non_finite: tuple[str, str] | None = None

    def tap(
        self,
        name: str,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        y: Tensor,
        part: int | None = None,
        sizes: Tensor | None = None,
        tokens: int = 0,
    ) -> Tensor:
        """The `watcher` of a `Context`. Experts call it even if they are skipped."""
        if x.numel() == 0 or y.numel() == 0 or name not in self._model.recipes:
            return y
        state, rows = (self._state or {}).get(name), x.numel() // x.shape[-1]
        if part is not None:  # Llama 4 gives its experts a token once for each of them
            tokens = min(tokens, rows // top_k(self._model._skeleton.modules[""], name))
            name, state = join_name(name, LAYERS[part]), state and state[LAYERS[part]]
        layer, counts = self._layers[name], [rows] if sizes is None else sizes.tolist()
        self.tokens = max(self.tokens, tokens or rows)
        with self._measuring(name, x):
            residuals = layer.forward(x, weight, counts, state)

        def hook(grad: Tensor | None) -> None:
            if grad is not None:
                with self._measuring(name, grad):
                    layer.backward(grad, residuals, counts, state)
            residuals.clear()

        if self._isolated and sizes is not None:
            y = grouped_linear(x, weight, sizes, bias, recipe="none")
        elif self._isolated:
            y = linear(x, weight, bias, recipe="none")
        y = y + self._zero.to(y.dtype)
        if y.requires_grad:
            y.register_hook(hook)
        return y

    def backward(self, value: Tensor) -> None:
        if not self.tokens:
            raise ValueError("report: no converted layer ran. Is the batch empty?")
        reached = value.requires_grad and torch.autograd.grad(value, self._zero, allow_unused=True)
        if not reached or reached[0] is None:
            raise ValueError(
                "report: the loss has no gradient for any converted layer. Compute it from the "
                "result that `loss` is given, without detaching that."
            )

    @contextlib.contextmanager
    def _measuring(self, name: str, like: Tensor) -> Iterator[None]:
        with torch.no_grad(), torch.autocast(like.device.type, enabled=False):
            yield
        for tensor, amax in self._layers[name].amax.items():
            if not np.isfinite(amax).all() and self.first_non_finite is None:
                self.first_non_finite = name, tensor


def _check(model: Any, params: Any, loss: Any) -> None:
    if not isinstance(model, Transformed):
        raise TypeError(
            f"report: model must come from transform(module), but is {type(model).__name__}."
        )
    if hasattr(model, "mesh") and model.mesh.size() > 1:
        raise ValueError(
            f"report: the model is on a mesh of {model.mesh.size()} ranks, and each sees only "
            "shards. Pass transform(module) and the full parameters, from parallel.unshard."
        )
    if not isinstance(params, Mapping):
        raise TypeError(
            f"report: params must be a dict, not {type(params).__name__}. The call is "
            "report(model, params, state, *inputs), with params and state from model.init()."
        )
    if any(isinstance(param, Tensor) and param.is_meta for param in params.values()):
        raise ValueError("report: parameters are on the meta device, so there is nothing to see.")
    if loss is not None and not callable(loss):
        raise TypeError(
            f"report: loss must be a function of the model's result, not {type(loss).__name__}."
        )


def _compared(compare: Any) -> list[Recipe]:
    if compare is None:
        return []
    several = isinstance(compare, Iterable) and not isinstance(compare, (str, Mapping))
    recipes = list(compare) if several else [compare]
    for recipe in recipes:
        if not isinstance(recipe, (str, Recipe)):
            raise TypeError(
                f"report: compare takes names and Recipes, not {type(recipe).__name__}. Each is "
                "measured on every layer. For recipes by layer, report on transform(module, dict)."
            )
    return [resolve(recipe) for recipe in recipes]


def _parts(model: Transformed, name: str) -> dict[int | None, str]:
    """The names of a converted module's layers, by their index in it."""
    if name in model._table.experts:
        return {part: join_name(name, layer) for part, layer in enumerate(LAYERS)}
    return {None: name}


def _layer(
    model: Transformed, params: Mapping[str, Any], name: str, part: Any, compared: list[Recipe]
) -> LayerStats:
    held = next((one for one in model._table.held.values() if one[:2] == (name, part)), None)
    key = held.key if held else ""
    weight, stored = params.get(key), None
    if held and isinstance(weight, Quantized):
        stored = Cast(weight.data.dtype, extents(weight)[-2:], weight.power_of_two)
        stored = stored.transposed if held.transposed else stored
    return LayerStats(
        [model.recipes[name], *compared],
        frozen=key in model.frozen or stored is not None,
        narrow=isinstance(weight, Tensor) and weight.itemsize == 2,
        stored=stored,
        experts=model._table.experts.get(name),
    )


def _loss(result: Any, loss: Callable[[Any], Tensor] | None) -> Tensor:
    if loss is not None:
        value: Any = loss(result)
    else:
        value = (
            result.get("loss") if isinstance(result, Mapping) else getattr(result, "loss", result)
        )
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.reshape(())
    if loss is not None:
        found = list(value.shape) if isinstance(value, Tensor) else type(value).__name__
        raise ValueError(f"report: loss must return a scalar tensor, but returned {found}.")
    raise ValueError(
        "report: the model's result is not a loss and holds none. Pass labels=... to a "
        "transformers model, or loss=lambda result: ... to compute one."
    )
