"""Small things that many tests need."""

import optree
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

import fp8fn
from benchmarks.recording import peak_bytes as peak_bytes
from tests.oracle import EXACT, RECIPES

ALL_RECIPES = list(RECIPES)
FP8_RECIPES = [name for name in RECIPES if name != "none"]
EXACT_RECIPES = list(EXACT)


def state_for(recipe, device=None, **options):
    return fp8fn.init_linear_state(device=device, **options) if recipe == "delayed" else {}


def error(actual, expected):
    """The norm of the difference over the norm of `expected`."""
    assert actual.shape == expected.shape
    actual, expected = actual.detach().double().cpu(), expected.detach().double().cpu()
    difference = (actual - expected).norm()
    return float(difference / expected.norm()) if difference != 0 else 0.0


def assert_same(actual, expected, tolerance=0.0):
    """Two pytrees have one structure and the same leaves: bitwise, unless there is a tolerance."""
    leaves, structure = optree.tree_flatten(actual)
    expected_leaves, expected_structure = optree.tree_flatten(expected)
    assert structure == expected_structure
    for a, b in zip(leaves, expected_leaves, strict=True):
        assert a.dtype == b.dtype
        if tolerance:
            assert error(a, b) <= tolerance
        else:
            torch.testing.assert_close(a.double(), b.double(), rtol=0, atol=0, equal_nan=True)


def linear_and_grads(x, weight, grad, recipe, state=None):
    """The output and the gradients of input and weight."""
    state = state_for(recipe, x.device) if state is None else state
    y, pullback = torch.func.vjp(
        lambda x, weight: fp8fn.linear(x, weight, recipe=recipe, state=state), x, weight
    )
    return y, *pullback(grad)


def scale_of(state):
    """The scale that a state gives to a tensor of ones."""
    return float(fp8fn.quantize(torch.ones(1), state).scale)


class Watch(TorchDispatchMode):
    """Records the operators that run, without keeping their autograd graph alive."""

    def __init__(self):
        super().__init__()
        self.calls, self.results = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kept = tree_map_only(torch.Tensor, lambda x: x.detach() if x.grad_fn else x, args)
        self.calls.append((op.name(), kept))
        result = op(*args, **(kwargs or {}))
        if not op.is_view:
            tensors = [x for x in optree.tree_leaves(result) if isinstance(x, torch.Tensor)]
            self.results += [(op.name(), x.shape, x.dtype) for x in tensors]
        return result

    def arguments(self, name):
        return [args for called, args in self.calls if called == name]


def inputs_for(tokens):
    """A language model's arguments. The mask is ready-made, so no code reads a meta tensor."""
    mask = torch.ones(1, 1, *tokens.shape[-1:] * 2, dtype=torch.bool, device=tokens.device).tril()
    return {"input_ids": tokens, "labels": tokens, "attention_mask": mask, "use_cache": False}


def tiny_llama(**options):
    import transformers

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "vocab_size": 64}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**(sizes | heads | options)))


def with_lora(module, **options):
    """LoRA on every linear layer but the head, with a B that is not zero."""
    import peft

    defaults = {"r": 4, "target_modules": "all-linear", "init_lora_weights": False}
    return peft.get_peft_model(module, peft.LoraConfig(**defaults | options))
