"""Delayed scaling in the module form, where the training loop knows nothing of it.

Each delayed layer holds its bins as leaves that require grad, so autograd sums the observations in
their `.grad`, and a hook on all optimizers advances them. They are neither parameters nor buffers,
which would be clipped, sharded, broadcast or converted to another dtype.
"""

import copy
import functools
import warnings
import weakref
from collections.abc import Callable
from typing import Any, cast

import torch
import torch.distributed as dist
from optree import tree_leaves, tree_map, tree_structure
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from fp8fn._internals import Movable, is_fsdp_managed
from fp8fn._layers.weights import Weight
from fp8fn._model.arguments import State, check_names
from fp8fn._model.context import Converted, LayerInputs
from fp8fn._model.experts import Fp8Experts
from fp8fn._model.layer_table import inputs_of
from fp8fn._model.linear import Fp8Linear
from fp8fn._state import update_state
from fp8fn.kernels.scales import BINS, NON_FINITE_BIN

_KEY = "fp8_state"  # in an optimizer's first parameter group, which distributed checkpoints keep

# The modules that have delayed layers, in an order that all ranks share, and all such layers.
_modules = weakref.WeakKeyDictionary[nn.Module, "ModuleState"]()
_all_layers = weakref.WeakSet["Delayed"]()


class Delayed(Movable, Converted):
    """A layer that holds its own state, `fp8_scales`, whose leaves are the bins of `fp8_inputs`."""

    fp8_config: Any
    fp8_scales: Any

    def __setstate__(self, state: Any) -> None:
        super().__setstate__(state)
        _all_layers.add(self)

    def fp8_device(self) -> torch.device:
        raise NotImplementedError

    def fp8_move(self, convert: Callable[[Tensor], Tensor]) -> None:
        super().fp8_move(convert)
        for x in _leaves([self]):
            x.data = x.data.to(_holding(convert(x.new_empty(0)).device))
            x.grad = None if x.grad is None else x.grad.to(x.device)

    def fp8_load(self, where: str, scales: Any) -> None:
        """Take a copy of `scales`, with no observations."""
        name, experts = self.fp8_config.name, getattr(self.fp8_config, "number", None)
        inputs_of(where, name, scales, experts)
        if any(x.is_meta for x in tree_leaves(scales)):
            raise ValueError(f"{where}: state[{name!r}] is on the meta device, and has no values.")
        device = _holding(self.fp8_device())
        own = tree_map(lambda x: x.detach().to(device, copy=True).requires_grad_(), scales)
        inputs = inputs_of(where, name, own, experts)._replace(stored=self.fp8_inputs.stored)
        vars(self).update(fp8_scales=own, fp8_inputs=inputs)
        _all_layers.add(self)


class DelayedLinear(Delayed, Fp8Linear):
    def fp8_weight(self) -> Weight:
        return _beside(super().fp8_weight())

    def fp8_device(self) -> torch.device:
        return super().fp8_weight().values.device


class DelayedExperts(Delayed, Fp8Experts):
    def fp8_stack(self, name: str, inputs: LayerInputs) -> Weight:
        return _beside(super().fp8_stack(name, inputs))

    def fp8_device(self) -> torch.device:
        return getattr(self, self.fp8_config.layout.down).device


def _beside(weight: Weight) -> Weight:
    """FSDP moves parameters without telling their module. The state follows at the next step."""
    device, bins = weight.values.device, [x for x in weight.bins if x is not None]
    if bins[0].device == device:
        return weight
    moved: Any = tuple([x.to(device) for x in bins])
    return Weight(weight.values, moved, *weight[2:])


def _holding(device: torch.device) -> torch.device:
    """The state keeps its values while the weights are on meta: no `state_dict` brings it back."""
    return torch.device("cpu") if device.type == "meta" else device


def _leaves(layers: list[Delayed]) -> list[Tensor]:
    return [bins for layer in layers for bins in tree_leaves(layer.fp8_scales)]


class ModuleState:
    """The `fp8_state` of a module from `to_module`."""

    def __init__(
        self,
        module: nn.Module,
        group: dist.ProcessGroup | None,
        delayed: bool,
        kept: State | None = None,
    ) -> None:
        # Weak, so that dropping the module frees its weights at once.
        self._module: Callable[[], Any] = weakref.ref(module)
        self._group, self._delayed = group, delayed
        self._kept = _copied(kept or {})  # the entries of adapters in high precision
        self._idle: set[int] = set()  # the optimizers that have stepped since the last observation
        if delayed:
            _modules[module] = self
            _watch_optimizers()

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        group = self._group if self._delayed else None
        return ModuleState, (self._module(), group, self._delayed, self._kept)

    def __deepcopy__(self, memo: dict[int, Any]) -> "ModuleState":
        module = copy.deepcopy(self._module(), memo)
        return ModuleState(module, self._group, self._delayed, self._kept)

    def state_dict(self) -> State:
        """A copy of the scale state, as `apply` and `to_module` take it."""
        return _copied({x.fp8_config.name: x.fp8_scales for x in self._layers()} | self._kept)

    def load_state_dict(self, state: State) -> None:
        """Take a copy of `state`, and drop the observations since the last step."""
        layers = self._layers()
        stacked = {x.fp8_config.name: x for x in layers if isinstance(x, DelayedExperts)}
        if isinstance(state, dict) and stacked.keys().isdisjoint(state):  # from before they had any
            scales: Any = {name: x.fp8_scales for name, x in stacked.items()}
            state = state | cast(State, tree_map(torch.zeros_like, scales))
        expected = {x.fp8_config.name: x for x in layers} | self._kept
        check_names("state", state, expected, "load_state_dict")
        self._kept = _copied({name: state[name] for name in self._kept})
        for layer in layers:
            layer.fp8_load("load_state_dict", state[layer.fp8_config.name])

    def save_with(self, optimizer: Optimizer) -> None:
        """Make the optimizer's `state_dict` and `load_state_dict` carry the scale state too."""
        optimizer = getattr(optimizer, "optimizer", optimizer)  # inside accelerate's wrapper

        def save(_: Optimizer, saved: dict[str, Any]) -> None:
            saved["param_groups"][0][_KEY] = self.state_dict()

        def load(_: Optimizer) -> None:
            if _KEY in optimizer.param_groups[0]:
                self.load_state_dict(optimizer.param_groups[0].pop(_KEY))
            else:
                warnings.warn("load_state_dict: this checkpoint has no scale state.", stacklevel=4)

        if self._layers():
            optimizer.register_state_dict_post_hook(save)
            optimizer.register_load_state_dict_post_hook(load)

    def _after_step(self, optimizer: Optimizer) -> None:
        trained = {id(param) for param in self._module().parameters() if param.requires_grad}
        own = [x for each in optimizer.param_groups for x in each["params"] if id(x) in trained]
        if trained and not own:
            return
        if _has_observations(layers := self._layers()):
            self._idle.clear()
            # GradScaler tells a fused optimizer of an overflow, and skips any other's step itself.
            _advance(layers, self._group, getattr(optimizer, "found_inf", None))
        elif any(param.grad is not None for param in own):  # once is normal for a second optimizer
            if id(optimizer) in self._idle:
                _warn("gradients came without observations. Use .backward() without inputs=.")
            self._idle.add(id(optimizer))

    def _layers(self) -> list[Delayed]:
        if (module := self._module()) is None:
            raise ReferenceError("fp8_state: its module is gone. Keep the result of to_module.")
        return _layers(module)


def _copied(state: Any) -> State:
    return cast(State, tree_map(lambda bins: bins.detach().clone(), state))


def _layers(module: nn.Module) -> list[Delayed]:
    """Found anew each time, since PEFT moves layers and copies them."""
    return [layer for layer in module.modules() if isinstance(layer, Delayed)]


@functools.cache
def _watch_optimizers() -> None:
    register_optimizer_step_post_hook(torch.compiler.disable(_after_step))


def _after_step(optimizer: Optimizer, *arguments: Any) -> None:
    # A state that was loaded without `save_with` would go stale in later checkpoints.
    optimizer.param_groups[0].pop(_KEY, None)
    for _, state in (modules := list(_modules.items())):
        state._after_step(optimizer)
    if waiting := [x for x in _all_layers if _has_observations([x])]:
        held = {layer for module, _ in modules for layer in _layers(module)}
        stepped = {id(param) for each in optimizer.param_groups for param in each["params"]}
        if any(x not in held and not stepped.isdisjoint(map(id, x.parameters())) for x in waiting):
            _warn("its module is gone. Keep or copy all that to_module returned, not a part.")


def _warn(why: str) -> None:
    warnings.warn(f"The delayed scale state is not advancing: {why}", stacklevel=1)


def _has_observations(layers: list[Delayed]) -> bool:
    return any(x.grad is not None for x in _leaves(layers))


def _advance(
    layers: list[Delayed], group: dist.ProcessGroup | None, overflow: Tensor | None
) -> None:
    """`update_state` with the observations of all ranks, unless one of those is not finite."""
    leaves, device = _leaves(layers), layers[0].fp8_device()
    grads = [(torch.zeros_like(x) if x.grad is None else x.grad).to(device) for x in leaves]
    counts = torch.cat([grad.view(-1, BINS) for grad in grads])
    if overflow is not None:
        counts[:, NON_FINITE_BIN] += overflow.to(device)
    if dist.is_initialized():
        dist.all_reduce(counts, group=group)
    counts *= ~counts[:, NON_FINITE_BIN].any()
    rows = zip(counts.flatten().split([x.numel() for x in leaves]), leaves, strict=True)
    states: Any = [tree_map(lambda x: x.to(device), layer.fp8_scales) for layer in layers]
    observed = tree_structure(states).unflatten([seen.view_as(x) for seen, x in rows])
    updated = iter(tree_leaves(update_state(states, observed)))
    for layer in layers:
        home = layer.fp8_device()
        for x in _leaves([layer]):
            x.grad, x.data = None, next(updated).to(home)


def follow_zero_grad(*_: Any) -> None:
    """A forward hook that drops the observations of modules whose gradients have been dropped."""
    for module in [] if torch.compiler.is_compiling() else list(_modules):
        grads = [param.grad for param in module.parameters() if param.requires_grad]
        # FSDP keeps gradients out of sight until it reduces them.
        if grads and all(grad is None for grad in grads) and not is_fsdp_managed(module):
            for x in _leaves(_layers(module)):
                x.grad = None
