"""Meshes of ranks, their axes, and how a dim is sharded over one."""

import math
import os
import socket
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from fp8fn._internals import one_gloo_worker


class Axis(NamedTuple):
    """One axis of a mesh as this rank sees it. The default is an axis of this rank alone.

    In a tensor's layout, an axis with `holders` splits nothing: those ranks have all of the dim.
    """

    name: str = ""
    size: int = 1
    rank: int = 0
    group: str = ""
    holders: tuple[int, ...] = ()

    @property
    def holds(self) -> bool:
        return not self.holders or self.rank in self.holders


ALONE = Axis()


@dataclass(frozen=True)
class Sharding:
    """A dim of `size` elements, sharded over `axis` as `torch.chunk` would split it."""

    axis: Axis
    dim: int
    size: int

    @property
    def chunk(self) -> int:
        """The length of a full shard. Trailing ranks may hold less, or nothing."""
        return (self.size + self.axis.size - 1) // self.axis.size

    @property
    def start(self) -> int:
        return span(self.size, self.axis.size, self.axis.rank)[0]

    @property
    def length(self) -> int:
        return span(self.size, self.axis.size, self.axis.rank)[1]


def span(size: int, ranks: int, rank: int) -> tuple[int, int]:
    """The start and the length of a rank's shard of `size` elements."""
    chunk = (size + ranks - 1) // ranks
    start = min(rank * chunk, size)
    return start, min(chunk, size - start)


def resized(shape: Any, dim: int, length: int) -> list[int]:
    """`shape` with `length` at `dim`."""
    return [length if d == dim else n for d, n in enumerate(shape)]


def axes_of(where: str, mesh: Any) -> list[Axis]:
    """Every axis of `mesh`."""
    if not isinstance(mesh, DeviceMesh):
        raise TypeError(
            f"{where}: expected a mesh from make_mesh, or an axis of one such as mesh['dp'], "
            f"not {type(mesh).__name__}."
        )
    names = mesh.mesh_dim_names or [str(d) for d in range(mesh.ndim)]
    return [
        Axis(name, mesh.size(d), mesh.get_local_rank(d), mesh.get_group(d).group_name)
        for d, name in enumerate(names)
    ]


def axis_of(where: str, axis: Any) -> Axis:
    """The only axis of a mesh that must have just one."""
    axes = axes_of(where, axis)
    if len(axes) != 1:
        names = tuple(one.name for one in axes)
        raise ValueError(f"{where}: needs one axis, as in mesh[{names[0]!r}], but got {names}.")
    return axes[0]


def make_mesh(**sizes: int) -> DeviceMesh:
    """A mesh of all ranks with these axes, as in `make_mesh(dp=2, tp=2)`.

    Ranks that differ along the last axis are neighbours, so put the busiest axis last. This joins
    the job that `launch` or torchrun started: with NCCL if each local rank has a GPU, and otherwise
    with gloo. Outside a job, the mesh has one rank.
    """
    if not sizes or not all(isinstance(n, int) and n > 0 for n in sizes.values()):
        raise ValueError(f"make_mesh: needs positive sizes, as in make_mesh(dp=2), not {sizes}.")
    ranks = int(os.environ["WORLD_SIZE"]) if _is_in_job() else 1
    ranks = dist.get_world_size() if dist.is_initialized() else ranks
    if math.prod(sizes.values()) != ranks:
        raise ValueError(
            f"make_mesh: {sizes} needs {math.prod(sizes.values())} ranks, but the job has {ranks}. "
            "Start the ranks with fp8fn.parallel.launch or torchrun."
        )
    join_job()
    device = "cuda" if "nccl" in dist.get_backend() else "cpu"
    with one_gloo_worker():
        return init_device_mesh(device, tuple(sizes.values()), mesh_dim_names=tuple(sizes))


def _is_in_job() -> bool:
    return "RANK" in os.environ and "WORLD_SIZE" in os.environ


def join_job() -> None:
    """Join the job that the environment describes, or else one of this rank alone."""
    if dist.is_initialized():
        return
    if not _is_in_job():
        os.environ.update({k: v for k, v in loopback_settings().items() if k not in os.environ})
        join(store=dist.HashStore(), rank=0, world_size=1)
        return
    store, rank, world_size = next(dist.rendezvous("env://"))
    # After a restart, torchrun's store still holds the addresses of the ranks that died.
    attempt = os.environ.get("TORCHELASTIC_RESTART_COUNT", "0")
    join(store=dist.PrefixStore(f"attempt-{attempt}", store), rank=rank, world_size=world_size)


def join(**options: Any) -> None:
    """Start the default process group, on this rank's GPU if each local rank has one."""
    on_gpus = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
    if on_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", "0")))
    with one_gloo_worker():
        dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", **options)


def loopback_settings() -> dict[str, str]:
    """The environment in which gloo and NCCL listen on loopback only."""
    name = "lo0" if any(name == "lo0" for _, name in socket.if_nameindex()) else "lo"
    return {"GLOO_SOCKET_IFNAME": name, "NCCL_SOCKET_IFNAME": name}
