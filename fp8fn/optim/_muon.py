"""Muon, on whole matrices, on stacks of them and on their shards."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from fp8fn._checks import some
from fp8fn._floats import floats
from fp8fn._internals import in_graph
from fp8fn._tree import by_path
from fp8fn.kernels.adamw import settle
from fp8fn.kernels.formats import wide
from fp8fn.kernels.newton_schulz import NewtonSchulz
from fp8fn.optim import _optimizer
from fp8fn.optim._donation import check_donation
from fp8fn.optim._globs import Decay, Decayed, as_decayed, names_of, which_decay
from fp8fn.optim._optimizer import Optimizer, Rate
from fp8fn.parallel._comm.mesh import axes_of
from fp8fn.parallel._sharding.matrices import Exchange, exchanges_for, map_matrices, rounds
from fp8fn.parallel._sharding.shard import region, whole_shapes
from fp8fn.parallel._sharding.specs import P, ShardedLeaf, match, only_for

_ADJUSTMENTS = (None, "original", "match_rms_adamw", "spectral_unclamped")


def muon(
    lr: Rate = 1e-3,
    *,
    weight_decay: float = 0.1,
    momentum: float = 0.95,
    nesterov: bool = True,
    ns_coefficients: tuple[float, float, float] = (3.4445, -4.775, 2.0315),
    eps: float = 1e-7,
    ns_steps: int = 5,
    adjust_lr_fn: str | None = None,
    decay: Decay = None,
    specs: Any = None,
    mesh: DeviceMesh | None = None,
) -> Optimizer:
    """Muon with the arithmetic and the defaults of `torch.optim.Muon`, over a pytree of matrices.

    A parameter with three dims is a stack of matrices, such as experts. Give all other parameters
    to `adamw`, with `partition`. `lr`, `decay` and the options of `update` are those of `adamw`.

    For shards, give the parameters' `specs` and the `mesh`, and call `init` and `update` on every
    rank. Each matrix is then sent to one rank, orthogonalised whole, and sent back.

    The state is a dict of "step", "momentum" in fp32 or wider, and "shape": for each parameter an
    empty tensor, whose dims after the first are those of the whole parameter.
    """
    _optimizer.check_numbers(
        "muon", lr=lr, weight_decay=weight_decay, momentum=momentum, eps=eps, ns_steps=ns_steps
    )
    if momentum >= 1 or len(ns_coefficients) != 3 or not isinstance(ns_steps, int):
        raise ValueError(
            f"muon: needs a momentum below 1, three ns_coefficients and a whole number of "
            f"ns_steps, not {momentum}, {ns_coefficients} and {ns_steps}."
        )
    if adjust_lr_fn not in _ADJUSTMENTS:
        raise ValueError(f"muon: adjust_lr_fn is one of {_ADJUSTMENTS}, not {adjust_lr_fn!r}.")
    if (specs is None) != (mesh is None):
        raise ValueError("muon: shards need both specs and mesh, such as a parallelized model's.")
    if mesh is not None:
        axes_of("muon", mesh)
    a, b, c = ns_coefficients
    iteration, decayed = NewtonSchulz((a, b, c), ns_steps, eps), as_decayed("muon", decay)
    rule = _Muon(
        lr, weight_decay, momentum, nesterov, iteration, adjust_lr_fn, decayed, specs, mesh
    )
    return Optimizer(rule.init, rule.update, rule.specs)


@dataclass(frozen=True, eq=False)
class _Muon:
    lr: Rate
    weight_decay: float
    momentum: float
    nesterov: bool
    iteration: NewtonSchulz
    adjust_lr_fn: str | None
    decay: Decayed
    param_specs: Any
    mesh: DeviceMesh | None

    def init(self, params: Any) -> dict[str, Any]:
        rows, rebuild = floats("muon", {"params": params})
        leaves, names = [param for (param,) in rows], names_of(params)
        if others := [repr(n) for n, p in zip(names, leaves, strict=True) if p.ndim not in (2, 3)]:
            raise ValueError(
                f"muon: takes matrices and stacks of them, but got {some(others)}. Give those to "
                "another optimizer, as in partition({'*_proj.weight': muon(), '*': adamw()})."
            )
        _optimizer.warn_if_updates_are_lost("muon", leaves)
        which_decay("muon", self.decay, params, leaves)
        shapes: list[Any] = [param.shape for param in leaves]
        if self.mesh is not None:
            places, shards = zip(*self._sharded(params), strict=True) if leaves else ((), ())
            for i, shape in zip(places, whole_shapes("muon", list(shards), self.mesh), strict=True):
                shapes[i] = shape
        return {
            "step": _optimizer.first_step(leaves),
            "momentum": rebuild([torch.zeros_like(p, dtype=wide(p.dtype)) for p in leaves]),
            "shape": rebuild([p.new_empty(0, *n) for p, n in zip(leaves, shapes, strict=True)]),
        }

    def update(
        self,
        params: Any,
        grads: Any,
        opt_state: Any,
        *,
        grad_factor: float | Tensor | None = None,
        skip: Tensor | None = None,
        donate: bool = False,
    ) -> tuple[Any, dict[str, Any]]:
        keys = ("step", "momentum", "shape")
        _optimizer.check_update("muon", opt_state, keys, grad_factor=grad_factor, skip=skip)
        trees = {"params": params, "grads": grads, "opt_state['momentum']": opt_state["momentum"]}
        rows, rebuild = floats("muon", trees)
        if donate:
            check_donation("muon", params, grads, opt_state)
        step, wholes = opt_state["step"], by_path(opt_state["shape"])
        shapes = [wholes[path].shape[1:] for path, x in by_path(params).items() if x is not None]
        rate = _optimizer.rate_at(self.lr, step)
        decays = which_decay("muon", self.decay, params, [row[0] for row in rows])
        new_params, new_momenta = {}, {}
        for indices, exchanges in self._rounds(params, rows, shapes):
            directions = []
            for i in indices:
                _, grad, old = rows[i]
                grad = grad.detach().to(old.dtype)
                grad = grad if grad_factor is None else grad * grad_factor
                new = old.lerp(grad, 1 - self.momentum)
                directions.append(
                    (grad.lerp(new, self.momentum) if self.nesterov else new).bfloat16()
                )
                new_momenta[i] = settle(old, new, skip, donate)
            for i, x in zip(
                indices, _orthogonalize(directions, exchanges, self.iteration), strict=True
            ):
                old = rows[i][0]
                new = old.detach().to(new_momenta[i].dtype)
                new = new * (1 - rate * self.weight_decay) if decays[i] else new
                new = new - rate * self._adjustment(*shapes[i][-2:]) * x.to(new.dtype)
                new_params[i] = settle(old, new.to(old.dtype), skip, donate)
        params, momenta = (
            rebuild([x[i] for i in range(len(rows))]) for x in (new_params, new_momenta)
        )
        step = settle(step, step + 1, skip, donate)
        return params, {"step": step, "momentum": momenta, "shape": opt_state["shape"]}

    def specs(self, param_specs: Any) -> dict[str, Any]:
        return {"step": P(), "momentum": param_specs, "shape": P()}

    def _adjustment(self, rows: int, columns: int) -> float:
        if self.adjust_lr_fn == "match_rms_adamw":
            return 0.2 * math.sqrt(max(rows, columns))
        ratio = rows / max(columns, 1)
        return math.sqrt(ratio if self.adjust_lr_fn == "spectral_unclamped" else max(1, ratio))

    def _sharded(self, params: Any) -> list[tuple[int, ShardedLeaf]]:
        """Each parameter's place in the tree and its layout, in an order that all ranks share."""
        specs, axes = only_for(params, self.param_specs), axes_of("muon", self.mesh)
        paths = [f"params{path}" for path, x in by_path(params).items() if x is not None]
        places = {path: i for i, path in enumerate(paths)}
        return [(places[x.path], x) for x in match("muon", "params", params, specs, axes)[0]]

    def _rounds(
        self, params: Any, rows: Sequence[Sequence[Tensor]], shapes: Sequence[Any]
    ) -> list[tuple[list[int], tuple[Exchange, ...]]]:
        """The parameters that are orthogonalised together, and their way to whole matrices."""
        if self.mesh is None:
            for name, row, shape in zip(names_of(params), rows, shapes, strict=True):
                _check_shard(repr(name), row[0], shape, shape)
            return [([i], ()) for i in range(len(rows))]
        found, axes, keys = self._sharded(params), axes_of("muon", self.mesh), []
        for i, leaf in found:
            shape = tuple([int(n) for n in shapes[i]])
            _check_shard(leaf.path, leaf.tensor, shape, [n for _, n in region(shape, leaf.layout)])
            keys.append(((shape, leaf.layout), exchanges_for(shape, leaf.layout, axes)))
        return [([found[n][0] for n in group], keys[group[0]][1]) for group in rounds(keys)]


def _check_shard(name: str, param: Tensor, whole: Sequence[int], shard: Sequence[int]) -> None:
    if list(param.shape) != list(shard):
        raise ValueError(
            f"muon: {name} is {list(param.shape)}, but the state is that of a matrix of "
            f"{list(whole)}. For shards, make the optimizer with their specs and mesh."
        )


@in_graph
def _orthogonalize(
    shards: list[Tensor], exchanges: Sequence[Exchange], how: NewtonSchulz
) -> list[Tensor]:
    return map_matrices(how.orthogonalize, shards, exchanges)
