"""The tensors of a module by name, and this rank's shards of them."""

import copy
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from fp8fn._quantized import Quantized
from fp8fn._state import Device
from fp8fn.checkpoint._ranks import Ranks
from fp8fn.parallel._sharding.parts import Parts
from fp8fn.parallel._sharding.shard import own_view, region, shardable
from fp8fn.parallel._sharding.specs import Layout, holding_axis, leaves_of, match

Tensors = dict[str, Tensor]


def aliases(module: nn.Module) -> dict[str, list[str]]:
    """All the names of each parameter and buffer, under its first name."""
    names: dict[int, list[str]] = {}
    for named in (module.named_parameters, module.named_buffers):
        for name, x in named(remove_duplicate=False):
            names.setdefault(id(x), []).append(name)
    return {group[0]: group for group in names.values()}


def persistent_buffers(module: nn.Module) -> Tensors:
    """The buffers that belong in a model's files."""
    stored = {id(x) for x in module.state_dict(keep_vars=True).values()}
    return {name: x for name, x in module.named_buffers() if id(x) in stored}


class Sharder:
    """Takes this rank's shard of each full parameter of `module`. Buffers are replicated."""

    def __init__(
        self, where: str, module: nn.Module, specs: Any, mesh: Any, device: Device = None
    ) -> None:
        if not isinstance(module, nn.Module):
            raise TypeError(f"{where}: module must be an nn.Module, not {type(module).__name__}.")
        ranks, params = Ranks(where, specs, mesh), dict(module.named_parameters())
        leaves, _ = match(where, "params", params, specs, ranks.axes)
        layouts = {id(leaf.tensor): (leaf.layout, leaf.parts) for leaf in leaves}
        self._layouts = {name: layouts[id(x)] for name, x in params.items()}
        self.where, self.module = where, module
        self.device = ranks.device if device is None else torch.device(device)

    def shard(self, name: str, full: Tensor, dtype: torch.dtype) -> Tensor:
        """A copy, which does not keep `full` alive."""
        return self._copy(full, *self._layouts.get(name, ((), None)), dtype)

    def holds(self, name: str) -> bool:
        """False for a parameter of another rank's stage, whose values need not be made."""
        return name not in self._layouts or holding_axis(self._layouts[name][0]).holds

    def nothing_of(self, name: str, dtype: torch.dtype) -> Tensor:
        """The shard of such a parameter."""
        spans = region(self.module.get_parameter(name).shape, self._layouts[name][0])
        return torch.empty([length for _, length in spans], dtype=dtype, device=self.device)

    def shard_quantized(self, name: str, full: Quantized, dtype: torch.dtype) -> Quantized:
        """Likewise, for a weight that stands for one of `dtype`."""
        q = shardable(full, *self._layouts[name])
        data_shard, scale_shard = (
            self._copy(x, layout, parts, x.dtype)
            for _, x, layout, parts in leaves_of(name, q, *self._layouts[name])[:2]
        )
        carrier = data_shard.new_zeros((), dtype=dtype).expand(data_shard.shape)
        return replace(q, data=data_shard, scale=scale_shard, carrier=carrier)

    def of_stack(self, name: str, count: int) -> tuple[range, "Sharder"]:
        """This rank's indices in a stack of `count`, and a sharder for each of those by itself."""
        (outer, *inner), parts = self._layouts[name]
        if parts is not None and parts.dim == 0:
            raise ValueError(f"{self.where}: the experts of {name!r} cannot be sharded in parts.")
        ((start, length),) = region([count], (outer,))
        within = copy.copy(self)
        within._layouts = {name: (((), *inner), parts)}
        return range(start, start + length), within

    def _copy(
        self, full: Tensor, layout: Layout, parts: Parts | None, dtype: torch.dtype
    ) -> Tensor:
        view = own_view(full, layout, parts) if layout else full
        return view.to(self.device, dtype, copy=True, memory_format=torch.contiguous_format)
