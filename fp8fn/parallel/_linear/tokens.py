"""How the tokens of a sequence-parallel layer travel in FP8, and what backward gets of them."""

import dataclasses
from collections.abc import Callable

from torch import Tensor

from fp8fn._layers.plan import Plan
from fp8fn.kernels import blocks
from fp8fn.kernels.cast.recast import transpose
from fp8fn.kernels.cast.specs import Operand, OperandSpec
from fp8fn.parallel._comm.mesh import Sharding
from fp8fn.parallel._comm.parcels import Parcel


def same_blocks(spec: OperandSpec | None, later: OperandSpec | None) -> bool:
    """Whether the cast of a transpose has the scales of the first cast."""
    return spec is not None and later is not None and later.cast == spec.cast.transposed


def travels_in_fp8(spec: OperandSpec) -> bool:
    """Whether tokens can be cast before they are gathered: no block may span some of them."""
    return spec.cast.block == blocks.TENSOR or spec.cast.block[0] == 1


def can_recast(spec: OperandSpec, later: OperandSpec | None) -> bool:
    """Whether FP8 values can serve for the `later` cast of their transpose, to save a gather.

    From one power of two to another, only what underflowed the first time is lost.
    """
    return later is not None and (same_blocks(spec, later) or spec.cast.power_of_two)


def token_parcel(
    shard: Tensor, tokens: Sharding, spec: OperandSpec | None, bins: Tensor | None
) -> Parcel:
    """This rank's tokens, ready to be packed. `spec` is for them as the rows of a matrix."""
    if spec is None:
        return Parcel(shard, tokens, None)
    block = spec.cast.block
    cast = dataclasses.replace(spec.cast, block=block[:1] * (shard.ndim - 1) + block[1:])
    return Parcel(shard, tokens, dataclasses.replace(spec, cast=cast, stored=True), bins).agreed()


def as_rows(tokens: Operand) -> Operand:
    data, scale, _ = tokens
    return Operand(data.flatten(0, -2), None if scale is None else scale.flatten(0, -2))


def amax_of(parcel: Parcel) -> Tensor | None:
    """The amax, if there is one scale."""
    return None if parcel.amax is None else parcel.amax.reshape(1, 1)


def gather_tokens(
    shard: Tensor, tokens: Sharding, spec: OperandSpec, bins: Tensor | None
) -> tuple[Operand, Tensor | None]:
    """Every token as a row of FP8, and the amax if there is one scale."""
    parcel = token_parcel(shard, tokens, spec, bins)
    return as_rows(parcel.start_gather()()), amax_of(parcel)


def saved_input(plan: Plan, shard: Tensor, whole: Callable[[], Operand], keep: bool) -> Operand:
    """What `MeshRoute.input_t` takes, from this rank's tokens and all of them in FP8."""
    spec, later = plan.forward.a, plan.grad_weight.b
    if not (spec and later and can_recast(spec, later)):
        return Operand(shard.detach())  # which backward gathers again
    # Never None, even if unused: `remat` runs one traced graph with gradients and without.
    data, scale, _ = transpose(whole(), spec, later) if keep else whole()
    assert scale is not None
    # A graph returns only tensors, so it is `MeshRoute.input_t` that names the layout.
    return Operand(data.detach(), scale.detach())
