"""Tiny models, and their gradients on a mesh and in one process."""

import torch
import transformers

import fp8fn
from fp8fn.parallel import P, shard, shard_map, unshard

VOCABULARY = 50
DEFAULTS = {
    "hidden_size": 36,
    "intermediate_size": 22,
    "head_dim": 4,
    "tie_word_embeddings": True,
    "initializer_range": 0.2,
    "use_cache": False,
}


def language_model(family="llama", heads=(6, 6), layers=2, **options):
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        num_hidden_layers=layers,
        num_attention_heads=heads[0],
        num_key_value_heads=heads[1],
        **DEFAULTS | options,
    )
    return transformers.AutoModelForCausalLM.from_config(config)


def batch(size=4, length=7):
    """Tokens, and labels of which each sequence ignores another number."""
    tokens = torch.randint(VOCABULARY, (size, length))
    return tokens, tokens.masked_fill(torch.arange(length) < 2 * torch.arange(size)[:, None], -100)


def own_loss_and_grads(module, tokens, labels, **options):
    """From the module's own autograd, with no fp8fn."""
    loss = module(tokens, labels=labels, **options).loss
    names, params = zip(*module.named_parameters(), strict=True)
    return loss.detach(), dict(
        zip(names, torch.autograd.grad(loss, params, materialize_grads=True), strict=True)
    )


def mapped_loss(model, check=True):
    def loss(params, state, tokens, labels):
        return model.apply(params, state, tokens, labels=labels).loss

    specs = (model.specs, P(), model.batch_spec, model.batch_spec)
    return shard_map(loss, model.mesh, specs, P(), check=check)


def loss_and_grads(model, tokens, labels, wrap=lambda f: f):
    """The loss and the whole gradients of a parallelized model."""
    pieces = shard((tokens, labels), model.batch_spec, model.mesh)
    loss, grads = wrap(fp8fn.value_and_grad(mapped_loss(model)))(*model.init(), *pieces)
    return loss, unshard(grads, model.specs, model.mesh)
