"""A whole training step for the benchmark: as `fp8fn train` takes it, and in plain torch.

Both have fp32 parameters, and bf16 activations on a GPU. Each returns its loss and gradient norm.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fp8fn import optim
from fp8fn._autodiff.grad import value_and_grad
from fp8fn._model.transform import transform
from fp8fn._state import update_state
from fp8fn.costs._workloads import Sizes, llama_config

Step = Callable[[], tuple[Tensor, Tensor]]

# The same work as at any other rate, and contenders can share weights that never change.
_LR, _MAX_NORM = 0.0, 1.0


class Task(NamedTuple):
    """A Llama and its one batch."""

    module: Any
    tokens: Tensor
    labels: Tensor

    def autocast(self) -> torch.autocast:
        return torch.autocast(self.tokens.device.type, torch.bfloat16, enabled=self.tokens.is_cuda)


def task(sizes: Sizes, device: torch.device) -> Task:
    from transformers import LlamaForCausalLM

    with device:
        tokens, labels = (torch.randint(sizes.vocabulary, (1, sizes.tokens)) for _ in range(2))
        return Task(LlamaForCausalLM(llama_config(sizes)), tokens, labels)


def in_torch(task: Task, compile: bool) -> Step:
    """With torch's fused AdamW, and attention without a mask. Each block and the loss compile."""
    module, tokens, labels = task
    optimizer = torch.optim.AdamW(module.parameters(), _LR, fused=True)
    positions = torch.arange(tokens.shape[1], device=tokens.device).unsqueeze(0)

    def block(layer: Any, x: Tensor, rotation: Any) -> Tensor:
        return layer(x, position_embeddings=rotation)

    def head(x: Tensor) -> Tensor:
        logits = module.lm_head(module.model.norm(x))
        return F.cross_entropy(logits.flatten(0, 1).float(), labels.flatten())

    if compile:
        block = torch.compile(block, fullgraph=True, dynamic=False)
        head = torch.compile(head, fullgraph=True, dynamic=False)

    def step() -> tuple[Tensor, Tensor]:
        with task.autocast():
            x = module.model.embed_tokens(tokens)
            rotation = module.model.rotary_emb(x, positions)
            for layer in module.model.layers:
                x = block(layer, x, rotation)
            loss = head(x)
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(module.parameters(), _MAX_NORM)
        optimizer.step()
        optimizer.zero_grad()
        return loss.detach(), norm

    return step


def in_fp8(task: Task, recipe: str, compile: bool) -> Step:
    """With the head in high precision, the chunked loss, and only the blocks compiled."""
    module, tokens, labels = task
    model = transform(module, recipe, skip="lm_head", compile="model.layers" if compile else ())
    optimizer = optim.adamw(_LR)
    params = {name: param.detach() for name, param in module.named_parameters()}
    state, opt_state = model.init_state(), optimizer.init(params)

    def loss(params: Any, state: Any) -> Tensor:
        with task.autocast():
            return model.loss(params, state, tokens, shift_labels=labels, use_cache=False)

    gradients = value_and_grad(loss, (0, 1))

    def step() -> tuple[Tensor, Tensor]:
        nonlocal params, state, opt_state
        value, (grads, observed) = gradients(params, state)
        norm = optim.global_norm(grads)
        factor, skip = optim.clip_factor(norm, _MAX_NORM), ~(value.isfinite() & norm.isfinite())
        params, opt_state = optimizer.update(
            params, grads, opt_state, grad_factor=factor, skip=skip, donate=True
        )
        state = optim.where(skip, state, update_state(state, observed))
        return value, norm

    return step
