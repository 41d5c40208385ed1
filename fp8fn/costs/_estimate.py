"""A language model's training step, traced in FP8 and in bf16."""

import contextlib
import dataclasses
import functools
import math
import sys
import warnings
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

from fp8fn import optim, parallel
from fp8fn._autodiff.grad import value_and_grad
from fp8fn._internals import fake_store
from fp8fn._layers.attention import attention
from fp8fn._layers.plan import describe_kernels
from fp8fn._model.calls import Tensors
from fp8fn._model.huggingface.modules import is_causal_lm
from fp8fn._model.selection import Globs, select
from fp8fn._model.skeleton import weightless_copy
from fp8fn._model.transform import Transformed, transform
from fp8fn._names import join_name
from fp8fn._recipe import Recipe, quantizes, resolve
from fp8fn._state import update_state
from fp8fn.costs import _depth, _pipeline
from fp8fn.costs._gpus import GPU, resolve_gpu, target_for
from fp8fn.costs._layers import check_counts, too_small
from fp8fn.costs._trace import Cost, Trace, record
from fp8fn.kernels import targets
from fp8fn.optim._presets import preset
from fp8fn.parallel import P, Parallelized
from fp8fn.parallel._pipeline.model import Pipelined
from fp8fn.parallel._pipeline.stages import Stages, check_options

_ATTENTION = "fp8fn_traced"
_LR = 1e-3  # any rate costs the same


@dataclass(frozen=True, kw_only=True)
class Estimate:
    """What `estimate` returns. All of it is predicted, for the first rank, whose share is largest.

    Attributes:
        gpu: the card, with the assumptions.
        kernels: what `describe_kernels` says on that card.
        fp8: the cost of a step under the recipe, with `Transformed.loss` if the model allows it.
        bf16: that of a step under "none" with the model's own loss, which holds all the logits.
        too_small: what the function of that name gives, without the layers that were skipped.
    """

    gpu: GPU
    kernels: str
    fp8: Cost
    bf16: Cost
    too_small: tuple[str, ...]

    @property
    def speedup(self) -> float:
        return self.bf16.seconds / self.fp8.seconds

    @property
    def fits(self) -> bool:
        """Whether the peak of the step under the recipe is within the card's usable memory."""
        return self.fp8.peak_memory <= self.gpu.memory * self.gpu.usable_memory


def estimate(
    module: nn.Module,
    recipe: str | Recipe = "rowwise",
    *,
    batch_size: int,
    seq_len: int,
    gpu: str | GPU = "h100",
    dp: int = 1,
    ep: int = 1,
    cp: int = 1,
    tp: int = 1,
    pp: int = 1,
    microbatches: int | None = None,
    stages: Stages = None,
    skip: Globs = (),
    remat: Globs = (),
    optimizer: str = "adamw",
) -> Estimate:
    """Predict a compiled training step of a transformers causal language model. It needs no GPU.

    The step is forward, loss, backward, clipping and the update, on `batch_size` sequences over all
    ranks. Activations are bf16. Parameters have the module's dtype, and need no values. `skip` and
    `remat` are those of `transform`. `optimizer` is "adamw", "compact" or "muon", as in the
    command. For any other step, there is `trace`.

    Experts are taken to get equal shares of the tokens. `ep` shards them, and the batch with `dp`.

    With `pp`, `microbatches` and `stages` are those of `parallelize`. A cost is then that of the
    slowest rank, with the largest peak of any, and its `times` have the "bubble".

    A mesh is traced in a fake process group, so this process must not be in a real one.
    """
    if not isinstance(module, nn.Module) or not is_causal_lm(module):
        raise TypeError(
            f"estimate: module must be a transformers causal language model, not "
            f"{type(module).__name__}. For another, pass its step to fp8fn.costs.trace."
        )
    sizes = {"dp": dp, "ep": ep, "cp": cp, "tp": tp}
    check_counts("estimate", batch_size=batch_size, seq_len=seq_len, pp=pp, **sizes)
    check_options(pp, stages, microbatches)
    if pp == 1 and (microbatches or 1) > 1:
        raise ValueError("estimate: microbatches needs pp. Without it, estimate one of them.")
    count = microbatches or pp
    if batch_size < dp * ep * count:
        ranks = (
            f"dp={dp}" + f" times ep={ep}" * (ep > 1) + f" times {count} microbatches" * (pp > 1)
        )
        raise ValueError(f"estimate: a batch_size of {batch_size} leaves some of {ranks} nothing.")
    recipe, gpu = resolve(recipe), resolve_gpu(gpu)
    parallel.check_mesh(module, plan=None, **sizes)
    chosen = select(module, recipe, skip, remat)
    blocks = _depth.like_blocks(module, set(chosen.left_out), set(chosen.recomputed))
    if optimizer == "muon" and math.prod(sizes.values()) > 1:
        blocks = None  # ranks share out the matrices of all blocks, so the cost is not linear
    copy = _traceable(module)
    tokens = torch.empty(
        -(-batch_size // (dp * ep * count)), seq_len, dtype=torch.long, device="meta"
    )

    def build(mesh: Any, recipe: Recipe, **options: Any) -> Transformed:
        names = dict(copy.named_modules())
        options["skip"] = [name for name in chosen.left_out if name in names]
        options["remat"] = [name for name in chosen.recomputed if name in names]
        if mesh is None:
            return transform(copy, recipe, training=True, **options)
        return parallel.parallelize(copy, mesh, recipe, training=True, **options)

    def cost(recipe: Recipe, *, chunked: bool) -> Cost:
        def step() -> Trace:
            model = build(mesh, recipe)
            if chunked:
                with contextlib.suppress(NotImplementedError):  # it needs all its logits
                    return _record_step(model, copy, optimizer, tokens, gpu, chunked=True)
            return _record_step(model, copy, optimizer, tokens, gpu, chunked=False)

        with _fake_mesh(sizes) as mesh:
            return _with_host(_depth.cost_of_step(step, copy, blocks, gpu), gpu)

    def cost_in_stages(recipe: Recipe, *, chunked: bool) -> Cost:
        costs, ranks, pipeline = [], [0], None
        while ranks:
            rank = ranks.pop()
            with _fake_mesh({"pp": pp} | sizes, rank * math.prod(sizes.values())) as mesh:
                model: Any = build(mesh, recipe, stages=stages, microbatches=count)
                if pipeline is None:
                    pipeline = _pipeline.Pipeline(pp, model._stages, count)
                    ranks = pipeline.telling_ranks(copy)[1:]
                graph = _record_step(model, copy, optimizer, tokens, gpu, chunked=chunked)
            found, seconds = _pipeline.cost_of_rank(
                graph, model._schedule.sent, pipeline, rank, gpu
            )
            costs.append((_with_host(found, gpu), seconds))
        assert pipeline is not None
        return _pipeline.cost_of_step(costs, pipeline)

    predict = cost if pp == 1 else cost_in_stages
    with _masks_as_when_compiled():
        fp8, bf16 = predict(recipe, chunked=True), predict(resolve("none"), chunked=False)
    with targets.assume(target_for(gpu)):
        kernels = describe_kernels(recipe, "meta")
    small = too_small(module, recipe, tokens=-(-tokens.numel() // cp), gpu=gpu, tp=tp)
    small = [name for name in small if name not in chosen.left_out]
    return Estimate(gpu=gpu, kernels=kernels, fp8=fp8, bf16=bf16, too_small=tuple(small))


def _with_host(cost: Cost, gpu: GPU) -> Cost:
    """Launches run ahead of the GPU, so the host costs only what it takes beyond the GPU's time."""
    host = max(cost.kernels * gpu.host_latency - cost.seconds, 0.0)
    return dataclasses.replace(cost, times=cost.times | {"host": host})


def _traceable(module: Any) -> Any:
    """A copy on the meta device."""
    import transformers

    copy: Any = weightless_copy(module)
    for name, param in module.named_parameters():
        copy.get_parameter(name).requires_grad_(param.requires_grad)
    if module.is_backend_compatible() and copy.config._attn_implementation not in ("sdpa", "eager"):
        transformers.AttentionInterface.register(_ATTENTION, _attend)
        copy.config._attn_implementation = _ATTENTION
    return copy


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """In place of another library's kernel, such as flash-attn's, which takes no meta tensors."""
    if k.shape == v.shape:
        out = attention(q, k, v, window=options.get("sliding_window"))
    else:
        out = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2).contiguous(), None


@contextlib.contextmanager
def _masks_as_when_compiled() -> Iterator[None]:
    """Unless it is traced, transformers reads values to learn whether it can do without a mask."""
    from transformers import masking_utils

    is_tracing, masking_utils.is_tracing = masking_utils.is_tracing, lambda *_: True
    try:
        yield
    finally:
        masking_utils.is_tracing = is_tracing


@contextlib.contextmanager
def _fake_mesh(sizes: dict[str, int], rank: int = 0) -> Iterator[Any]:
    """The mesh as this rank sees it, or None if that is the only one."""
    ranks = math.prod(sizes.values())
    if ranks == 1:
        yield None
        return
    if dist.is_initialized():
        raise RuntimeError(
            "estimate: a mesh is traced in a fake process group, but this process is in a group "
            "already. Call estimate before make_mesh, or in another process."
        )
    hook = sys.excepthook  # which torch replaces with one that names the rank
    dist.init_process_group("fake", rank=rank, world_size=ranks, store=fake_store())
    try:
        yield parallel.make_mesh(**sizes)
    finally:
        dist.destroy_process_group()
        sys.excepthook = hook


def _optimizer(name: str, module: nn.Module, model: Transformed) -> tuple[optim.Optimizer, Any]:
    """With its first state. That is made whole and then sharded: fake ranks tell no shapes."""
    whole = {key: param.detach() for key, param in module.named_parameters() if param.requires_grad}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".* parameters lose every update")
        opt_state = (optimizer := preset(name, module, _LR)).init(whole)
    if not isinstance(model, Parallelized):
        return optimizer, opt_state
    specs = {key: model.specs[key] for key in whole}
    opt_state = parallel.shard(opt_state, optimizer.specs(specs), model.mesh)
    return preset(name, module, _LR, specs, model.mesh), opt_state


def _record_step(
    model: Transformed, module: nn.Module, name: str, tokens: Tensor, gpu: GPU, *, chunked: bool
) -> Trace:
    (params, state), (optimizer, opt_state) = model.init(), _optimizer(name, module, model)
    frozen = {name: params.pop(name) for name in model.frozen}
    # Meta tensors have no autocast. An FP8 layer casts from its master weight. All else is bf16.
    masters = {join_name(name, "weight") for name in model.layers if quantizes(model.recipe)}
    stacks = [one for one in model._table.held.values() if one.part is not None]
    masters |= {one.key for one in stacks if quantizes(one.recipe)}

    def narrowed(params: Tensors) -> Tensors:
        return {n: p if n in masters else p.bfloat16() for n, p in (params | frozen).items()}

    def loss(params: Tensors, state: Any, tokens: Tensor) -> Tensor:
        # Labels of their own, or a shallow model alone would shift them in the embedding's kernel.
        params, labels = narrowed(params), torch.empty_like(tokens)
        if chunked:
            return model.loss(params, state, tokens, labels=labels, use_cache=False)
        return model.apply(params, state, tokens, labels=labels, use_cache=False).loss

    mapped: Callable[..., Tensor] = loss
    norm_of: Callable[[Tensors], Tensor] = optim.global_norm
    if isinstance(model, Parallelized):
        specs = {name: model.specs[name] for name in params}
        mapped = parallel.shard_map(loss, model.mesh, (specs, P(), model.batch_spec), P())
        norm_of = functools.partial(parallel.global_norm, specs=specs, mesh=model.mesh)

    gradients = value_and_grad(mapped, (0, 1))
    if isinstance(model, Pipelined):
        gradients = _pipeline.two_microbatches(model, narrowed, chunked=chunked)

    def step(params: Tensors, state: Any, opt_state: Any, tokens: Tensor) -> Any:
        value, (grads, observed) = gradients(params, state, tokens)
        factor = optim.clip_factor(norm_of(grads), 1.0)
        updated = optimizer.update(params, grads, opt_state, grad_factor=factor, donate=True)
        marks = vars(model)["_schedule"].marks if isinstance(model, Pipelined) else ()
        return value, updated, update_state(state, observed), marks

    return record(step, (params, state, opt_state, tokens), gpu)
