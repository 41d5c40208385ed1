"""A model of any size, run on a few tokens on the CPU without its weights.

Each linear layer and each module of experts becomes a cheap function of one token at a time. All
other code is the model's own, so a run shows which values meet, and a second run with some tensors
sharded shows whether that code gives the same result on shards.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from fp8fn._internals import tensor_dicts
from fp8fn._model.huggingface import adapters
from fp8fn._model.huggingface.experts import experts_layout
from fp8fn._model.huggingface.modules import use_cpu_attention
from fp8fn._model.skeleton import real_buffers, weightless_copy
from fp8fn.parallel._plan.assignment import can_shard, features, with_first
from fp8fn.parallel._plan.repeats import find_repeats, pass_over

BATCH, TOKENS = 2, 5
_NOISE = 2**21  # numbers, which all stand-ins share
_TOLERANCE = 1e-4  # of the largest value. The runs differ only in the order of a few sums.

Change = Callable[[Tensor], Tensor]


class MismatchError(Exception):
    """A sharded run gave other values than the whole one."""


class Probe:
    """Use it within `probing`.

    Attributes:
        module: the weightless copy, with the names of the original.
        model: the transformers model within it.
        layers: the linear layers that were replaced, LoRA included, with their N and K.
        repeats: the blocks that do not run, each with the one that it repeats.
    """

    def __init__(self, module: nn.Module) -> None:
        self.module, buffers = weightless_copy(module), real_buffers(module)
        self.model = adapters.base_model(self.module)
        use_cpu_attention(self.module)
        self._generator = torch.Generator().manual_seed(0)
        self._noise = torch.empty(_NOISE, dtype=torch.float32, device="cpu")
        self._noise.uniform_(0.25, 0.75, generator=self._generator)
        self.layers: dict[str, tuple[int, int]] = {}
        fills = {id(x): _on_cpu(buffers[name]) for name, x in self.module.named_buffers()}
        for param in self.module.parameters():
            fills[id(param)] = nn.Parameter(self.noise(*param.shape))
        self.repeats = find_repeats(module)
        pass_over(self.module, self.repeats)
        hidden = adapters.adapter_modules(self.module)
        for name, owner in self.module.named_modules():
            _without_dropout(owner)
            for held in tensor_dicts(owner):
                held.update({key: fills[id(x)] for key, x in held.items() if x is not None})
            if experts_layout(owner):
                vars(owner)["forward"] = _experts
            elif owner not in hidden and can_shard(module, adapters.base_name(module, name)):
                hidden.add(base := adapters.base_layer(owner))
                self.layers[name] = n, k = features(adapters.base_layer(module.get_submodule(name)))
                vars(owner)["forward"] = vars(base)["forward"] = functools.partial(
                    _linear, self.noise(k), self.noise(n), self.noise(n)
                )

    def noise(self, *shape: int) -> Tensor:
        """Positive values, which no ReLU cuts off. Rows overlap, so they take no memory."""
        room = _NOISE - sum(shape)
        if room <= 0:
            return self._noise[: shape[-1]].expand(shape)
        start = int(torch.randint(room, (), generator=self._generator, device="cpu"))
        return self._noise.as_strided(shape, [1] * len(shape), start)

    def run(
        self,
        before: Mapping[str, Change],
        after: Mapping[str, Change],
        *,
        grad: bool = False,
        **options: Any,
    ) -> Tensor:
        """The logits, with the first argument and the result of these submodules changed.

        The model runs in training mode and then in evaluation mode, so one plan serves both.
        Only the first has padding, since attention takes another path with a mask.
        With `grad` the batch is smaller, since autograd keeps every block's activations.
        """
        batch, length = (1, 3) if grad else (BATCH, TOKENS)
        with contextlib.ExitStack() as stack:
            for name, change in before.items():
                stack.enter_context(
                    self.module.get_submodule(name).register_forward_pre_hook(
                        lambda _, args, kwargs, f=change: with_first(args, kwargs, f),
                        with_kwargs=True,
                    )
                )
            for name, change in after.items():
                layer = self.module.get_submodule(name)
                stack.enter_context(layer.register_forward_hook(lambda _, x, y, f=change: f(y)))
            stack.enter_context(torch.set_grad_enabled(grad))
            torch.default_generator.manual_seed(0)  # for noise that is no dropout, as NEFTune's
            tokens = torch.arange(3, 3 + batch * length).view(batch, length)
            padded = {"attention_mask": (tokens < tokens.max()).long()}
            results = [
                self.model.train(mode)(input_ids=tokens, use_cache=False, **mask, **options)
                for mode, mask in ((True, padded), (False, {}))
            ]
        return torch.stack([getattr(result, "logits", result[0]) for result in results])

    def record(self, names: Iterable[str]) -> "Recording":
        """The first arguments of these submodules, in the order of their calls."""
        inputs: dict[str, list[Tensor]] = {name: [] for name in names}

        def note(name: str, x: Tensor) -> Tensor:
            inputs[name].append(x.clone())
            return x

        result = self.run({name: functools.partial(note, name) for name in inputs}, {})
        return Recording(inputs, result)


class Recording:
    """What the whole model computed, for a sharded run to be compared with."""

    def __init__(self, inputs: dict[str, list[Tensor]], result: Tensor) -> None:
        self.inputs, self.result = inputs, result

    def gather(self, name: str, own: Change) -> Change:
        """For one run: checks that an argument is `own` of the whole one, and gives the whole."""
        wholes = iter(self.inputs[name])

        def gathered(x: Tensor) -> Tensor:
            check_close(x, own(whole := next(wholes)))
            return whole.clone()

        return gathered


def check_close(found: Tensor, expected: Tensor) -> None:
    if found.shape != expected.shape:
        raise MismatchError
    if not (found - expected).abs().max() <= _TOLERANCE * expected.abs().max():
        raise MismatchError


@contextlib.contextmanager
def probing() -> Iterator[None]:
    """Shields a probe from the modes that its caller is in, and the caller from its warnings."""
    with (
        torch.inference_mode(False),
        torch.enable_grad(),
        torch.device("cpu"),
        torch.autocast("cpu", enabled=False),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(action="ignore"),
        _CheckedAttention(),
    ):
        yield


class _CheckedAttention(TorchFunctionMode):
    """A wrong guess at a module's sizes can leave it no heads, on which torch 2.11 aborts."""

    def __torch_function__(self, f: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if f is nn.functional.scaled_dot_product_attention:
            given = (*args, *(kwargs or {}).values())
            if any(isinstance(x, Tensor) and x.numel() == 0 for x in given):
                raise MismatchError
        return f(*args, **kwargs or {})


def _without_dropout(module: nn.Module) -> None:
    for attributes in vars(module), getattr(getattr(module, "config", None), "__dict__", {}):
        rates = [key for key in attributes if "drop" in key or "jitter" in key]
        attributes.update({key: 0.0 for key in rates if type(attributes[key]) is float})
    if isinstance(module, nn.Dropout):
        module.p = 0.0


def _on_cpu(buffer: Tensor) -> Tensor:
    x = torch.ones_like(buffer, device="cpu") if buffer.is_meta else buffer.cpu()
    return x.float() if x.is_floating_point() else x


def _linear(direction: Tensor, frequency: Tensor, phase: Tensor, input: Tensor) -> Tensor:
    """Each output feature is a wave of its own along one direction of the input."""
    along = input.detach().float() @ (direction - 0.5) * len(direction) ** -0.5
    return (64 * (along.unsqueeze(-1) * frequency + phase)).sin() / 4 + 0.5


def _experts(hidden_states: Tensor, *routing: Any, **named: Any) -> Tensor:
    return hidden_states.sin()
