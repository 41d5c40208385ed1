"""The gradients of a PEFT model's adapters, by fp8fn and by its own autograd."""

import torch

import fp8fn
from fp8fn.parallel import P, shard, shard_map, unshard
from tests.parallel.models import batch


def packed(size=5):
    """Tokens, labels, and the positions of two documents in each sequence."""
    tokens, labels = batch(size, length=9)
    return tokens, labels, torch.tensor([0, 1, 2, 3, 0, 1, 2, 3, 4]).expand(size, -1)


def own_gradients(module, tokens, labels, positions):
    loss = module(tokens, labels=labels, position_ids=positions).loss
    trained = {name: x for name, x in module.named_parameters() if x.requires_grad}
    grads = torch.autograd.grad(loss, list(trained.values()))
    return loss.detach(), dict(zip(trained, grads, strict=True))


def gradients(model, *data, stored=False, wrap=lambda f: f):
    """The loss and the whole gradients of the adapters, on a mesh if the model has one."""

    def loss(trained, frozen, state, casts, tokens, labels, positions):
        options = {"labels": labels, "position_ids": positions, "fp8_weights": casts}
        return model.loss(trained | frozen, state, tokens, **options)

    params, state = model.init()
    params = model.quantize_frozen(params) if stored else params
    casts = model.cast_weights(params, state)
    frozen = {name: params.pop(name) for name in model.frozen}
    if not hasattr(model, "mesh"):
        return fp8fn.value_and_grad(loss)(params, frozen, state, casts, *data)
    own, fixed = ({name: model.specs[name] for name in part} for part in (params, frozen))
    mapped = shard_map(loss, model.mesh, (own, fixed, P(), P(), *[model.batch_spec] * 3), P())
    data = shard(data, model.batch_spec, model.mesh)
    value, grads = wrap(fp8fn.value_and_grad(mapped))(params, frozen, state, casts, *data)
    return value, unshard(grads, own, model.mesh)
