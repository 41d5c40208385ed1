"""Every use of a private interface of torch or optree, in one place."""

import contextlib
import dataclasses
import functools
from collections import OrderedDict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ParamSpec, TypeVar

import optree
import torch
import torch.utils._cxx_pytree  # registers torch's kinds of node with optree
from torch import Tensor
from torch._C import _functorch
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer
from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper
from torch.utils import _pytree as torch_pytree
from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode

P = ParamSpec("P")
R = TypeVar("R")

# The operators behind torch's functional collectives, whose wrappers raise under torch.func.
collectives = torch.ops._c10d_functional

_OPTREE_GLOBAL_NAMESPACE = vars(optree.registry)["__GLOBAL_NAMESPACE"]

# The options with which optree's functions see the same trees as torch's.
OPTREE_AS_TORCH: dict[str, Any] = {"namespace": "torch", "none_is_leaf": True}


def register_dataclass(cls: type, leaves: Sequence[str]) -> None:
    """Make a dataclass a pytree node for torch.func and optree, and let `torch.load` open it.

    The fields named in `leaves` are its children, and the others are static.
    """
    static = [field.name for field in dataclasses.fields(cls) if field.name not in leaves]

    def flatten(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        return [getattr(node, name) for name in leaves], tuple(getattr(node, n) for n in static)

    def flatten_with_keys(node: Any) -> tuple[list[Any], tuple[Any, ...]]:
        children, context = flatten(node)
        keys = [torch_pytree.GetAttrKey(name) for name in leaves]
        return list(zip(keys, children, strict=True)), context

    def unflatten(children: Any, context: Any) -> Any:
        return cls(**dict(zip([*leaves, *static], [*children, *context], strict=True)))

    torch_pytree.register_pytree_node(
        cls,
        flatten,
        unflatten,
        serialized_type_name=f"fp8fn.{cls.__name__}",
        flatten_with_keys_fn=flatten_with_keys,
    )
    optree.register_pytree_node(
        cls,
        lambda node: (*flatten(node), tuple(leaves)),
        lambda context, children: unflatten(children, context),
        path_entry_type=optree.GetAttrEntry,
        namespace=_OPTREE_GLOBAL_NAMESPACE,
    )
    torch.serialization.add_safe_globals([cls])


def levels(x: Tensor) -> list[Tensor]:
    """`x` as each active function transform sees it, down to the plain tensor."""
    levels = [x]
    while _functorch.is_functorch_wrapped_tensor(levels[-1]):
        levels.append(_functorch.get_unwrapped(levels[-1]))
    return levels


def is_tracked(x: Tensor) -> bool:
    """Whether anything may ask for the gradient of `x`. Under `vmap`, `requires_grad` hides it."""
    return torch.is_grad_enabled() and any(level.requires_grad for level in levels(x))


def is_batched(x: Tensor) -> bool:
    """Whether some `vmap` maps over `x`."""
    return any(map(_functorch.is_batchedtensor, levels(x)))


def is_transformed() -> bool:
    """Whether this code runs under a transform of torch.func, or with forward-mode derivatives."""
    return (
        torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0
    )


def is_compiled_node(node: Any) -> bool:
    """Whether a node of the autograd graph is the backward of compiled code."""
    return bool(node.name() == "CompiledFunctionBackward")


def version(x: Tensor) -> int | None:
    """A number that grows when `x` is changed in place, or None if nothing counts."""
    plain = levels(x)[-1]
    return None if plain.is_inference() else plain._version


def parameters(op: Any) -> list[tuple[str, Any]]:
    """The name and default value of each of an operator's parameters."""
    return [(argument.name, argument.default_value) for argument in op._schema.arguments]


def in_graph(f: Callable[P, R]) -> Callable[P, R]:
    """`f` as one node of Dynamo's graph. Its arguments must be tensors and plain constants.

    After a graph break it runs as plain Python, where Dynamo would compile it bit by bit.
    """
    unseen = torch.compiler.disable(f)

    @functools.wraps(f)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        return unseen(*args, **kwargs)

    skip_code(call.__code__)  # type: ignore[attr-defined]
    return torch.compiler.allow_in_graph(call)


def call_as_graph(
    wrap: Callable[[Any], Callable[..., Any]], f: Callable[[], Any], eager: Callable[[], Any]
) -> Any:
    """Under Dynamo: trace `f()` into a graph, and call `wrap(graph)` where Dynamo does not look.

    The graph's arguments are the tensors that `f` closes over. Python side effects of `f` happen
    once, and every intermediate tensor is among the graph's results, since one might escape that
    way. If `f` cannot be traced, `wrap` gets a function instead, which calls `eager` when passed
    False.
    """

    def region(traced: bool = True) -> Any:
        return _disable_side_effect_safety_checks_for_current_subtracer(f) if traced else eager()

    return dynamo_bypassing_wrapper(wrap, region)


# Where a module keeps its tensors and children. Recurrent layers refresh their list on each call.
MANAGED_ATTRIBUTES = ("_parameters", "_buffers", "_modules", "_flat_weights", "_flat_weight_refs")


def tensor_dicts(module: torch.nn.Module) -> tuple[dict[str, Any], dict[str, Any]]:
    """The dicts that hold a module's own parameters and buffers. Any tensor may be put in them."""
    return module._parameters, module._buffers


_CALL_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")


def fill_copy(copy: torch.nn.Module, module: torch.nn.Module, copies: dict[int, Any]) -> None:
    """Give `copy` the attributes of `module`, with the `copies` of its children, found by id.

    Its tensors and the hooks of its calls can then be changed apart from those of `module`.
    """
    own = vars(module).copy()
    own["_modules"] = {name: copies.get(id(child)) for name, child in module._modules.items()}
    own["_parameters"], own["_buffers"] = module._parameters.copy(), module._buffers.copy()
    for key in _CALL_HOOKS:
        own[key] = own[key].copy() if own[key] else OrderedDict()  # which is the faster
    object.__setattr__(copy, "__dict__", own)


def fused_attention(kernel: str, *, backward: bool = False) -> Any:
    """The "cpu", "cudnn", "flash" or "efficient" operator behind `scaled_dot_product_attention`.

    Unlike that function, these return the log-sum-exp, and their backward takes one.
    """
    name = "flash_attention_for_cpu" if kernel == "cpu" else f"{kernel}_attention"
    return getattr(torch.ops.aten, f"_scaled_dot_product_{name}{'_backward' * backward}").default


# torch.optim.AdamW's fused kernel, on lists of tensors that it changes in place.
fused_adamw_ = torch._fused_adamw_


def windowed_attention(*, backward: bool = False) -> Any:
    """The operator beneath "flash", which takes a window, and has tokens before heads."""
    return getattr(torch.ops.aten, f"_flash_attention_{'back' if backward else 'for'}ward").default


@torch.compiler.assume_constant_result
def flash_is_enabled() -> bool:
    """False under `sdpa_kernel` without flash attention, on a CPU too."""
    return bool(torch.backends.cuda.flash_sdp_enabled())


def prefers_cudnn(q: Tensor, k: Tensor, v: Tensor, causal: bool) -> bool:
    """Whether `scaled_dot_product_attention` would take cuDNN to train on these."""
    if not (q.is_cuda and flash_is_enabled()):  # it might find none, and raise
        return False
    with torch.enable_grad():
        q, k, v = (x.detach().requires_grad_() for x in (q, k, v))
        choice = torch._fused_sdp_choice(q, k, v, is_causal=causal, enable_gqa=True)
    return bool(choice == torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value)


def reset_method(module: torch.nn.Module) -> Callable[[], Any] | None:
    """The method that initialises a module's own tensors. Attention modules keep it private."""
    return getattr(module, "reset_parameters", None) or getattr(module, "_reset_parameters", None)


def key_name(key: Any) -> str:
    """One step of a pytree path without its brackets: a dict's key, an index or an attribute."""
    field = next((name for name in ("key", "idx", "name") if hasattr(key, name)), None)
    return str(getattr(key, field) if field else key)


def has_hooks(module: torch.nn.Module) -> bool:
    """Whether calling `module` runs anything besides its `forward`."""
    return any(getattr(module, kind) for kind in _CALL_HOOKS)


def has_global_hooks() -> bool:
    """Whether calling any module runs anything besides its `forward`."""
    own = torch.nn.modules.module
    forward = own._global_forward_hooks or own._global_forward_pre_hooks
    return bool(forward or own._global_backward_hooks or own._global_backward_pre_hooks)


class Movable(torch.nn.Module):
    """A module whose `fp8_move` gets what `.to()` and its relatives do to each parameter."""

    def fp8_move(self, convert: Callable[[Tensor], Tensor]) -> None:
        pass

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.fp8_move(fn)
        return super()._apply(fn, recurse)


def is_fsdp_managed(module: torch.nn.Module) -> bool:
    """Whether FSDP shards any part of `module`."""
    return any(getattr(part, "_is_fsdp_managed_module", False) for part in module.modules())


def saved_tensor_hooks() -> Any:
    """The hooks that get what autograd saves, as under a checkpoint, or None."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


def sees_arguments(module: torch.nn.Module) -> bool:
    """Whether a hook can change the arguments of `module`, or read its keyword arguments."""
    return bool(module._forward_pre_hooks) or has_keyword_hooks(module)


def has_keyword_hooks(module: torch.nn.Module) -> bool:
    """Whether a hook reads the keyword arguments of `module` after its call."""
    return bool(module._forward_hooks_with_kwargs)


def promise(condition: Any) -> None:
    """Tell the compiler a fact about sizes that were read from a tensor."""
    torch._check(condition)


def capturing_sizes(f: Callable[P, R]) -> Callable[P, R]:
    """The compiled `f`, in which `tolist` of a tensor of integers does not end the graph."""
    return torch._dynamo.config.patch(capture_scalar_outputs=True)(f)


def check_on_device(condition: Tensor, message: str) -> None:
    """Raise unless `condition` holds, without waiting for a GPU or breaking a compiled graph."""
    torch._assert_async(condition, message)


# The scaled matmul that torchao calls. Unlike `F.scaled_mm`, it runs on a CPU in every version.
scaled_mm = torch._scaled_mm


def scaled_grouped_mm(*args: Any, **options: Any) -> Tensor:
    """Unlike `F.scaled_grouped_mm`, it checks meta tensors in every version."""
    return torch._scaled_grouped_mm(*args, **options)


# RMSNorm in one kernel, which returns the reciprocal root too, and its backward. For CUDA only.
fused_rms_norm = torch.ops.aten._fused_rms_norm.default
fused_rms_norm_backward = torch.ops.aten._fused_rms_norm_backward.default


def onednn_linear(x: Tensor, weight: Tensor) -> Tensor:
    """`F.linear` by oneDNN, which torch itself does not use for fp32."""
    return torch.ops.mkldnn._linear_pointwise(x, weight, None, "none", [], "")


def written_parameters(op: Any) -> list[str]:
    """The names of the parameters that an operator writes to."""
    return [a.name for a in op._schema.arguments if a.alias_info and a.alias_info.is_write]


def is_composite(op: Any) -> bool:
    """Whether an operator has no kernels of its own, and only calls others."""
    has = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    return op.namespace == "aten" and has("CompositeImplicitAutograd") and not has("CPU")


def decomposition(op: Any) -> Callable[..., Any]:
    """An operator in terms of simpler ones, as the compiler sees it."""
    return torch._decomp.decomposition_table[op]


def scoped_library(namespace: str, kind: str) -> Any:
    """A `torch.library.Library` for a `with` block, at whose end its kernels are removed."""
    return torch.library._scoped_library(namespace, kind)


def group_ranks(name: str) -> tuple[list[int], int]:
    """The ranks of the process group that a collective names, and this one's place among them."""
    group = torch.distributed.distributed_c10d._resolve_process_group(name)  # type: ignore[arg-type]
    return torch.distributed.get_process_group_ranks(group), group.rank()


@contextlib.contextmanager
def one_gloo_worker() -> Iterator[None]:
    """Each gloo group that is made within this block gets one worker thread, and not two.

    torch's workers note the name of their last collective in one string, without a lock. Now and
    then one writes to memory that the other has freed, and the rank later aborts in `malloc`.
    """
    c10d: Any = torch.distributed.distributed_c10d
    gloo = c10d.ProcessGroupGloo

    class OneWorker(gloo):  # type: ignore[misc, valid-type]
        def __init__(self, store: Any, rank: int, size: int, **settings: Any) -> None:
            # A group of one rank shows what torch would choose, such as the network interfaces.
            options = gloo(torch.distributed.HashStore(), 0, 1, **settings).options
            options._threads = 1
            super().__init__(store, rank, size, options)

    c10d.ProcessGroupGloo = OneWorker  # `new_group` passes no options on to gloo
    try:
        yield
    finally:
        c10d.ProcessGroupGloo = gloo


def fake_store() -> Any:
    """A store for the "fake" back end, whose collectives send nothing. This registers it."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    return FakeStore()
