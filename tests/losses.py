"""The cross-entropy in plain torch, and gradients for a cotangent that differs by token."""

import torch
import torch.nn.functional as F


def plain_loss(logits, labels, reduction="mean", softcap=None, logit_scale=1.0):
    logits = logits * logit_scale
    logits = logits if softcap is None else softcap * torch.tanh(logits / softcap)
    loss = F.cross_entropy(logits.flatten(0, -2), labels.flatten(), reduction=reduction)
    return loss.view(labels.shape) if reduction == "none" else loss


def pulled_back(f, *args):
    """The result of `f`, and the gradient of each argument for a cotangent of both signs."""
    result, pullback = torch.func.vjp(f, *args)
    cotangent = 3 * torch.arange(result.numel(), device=result.device).add(1).cos()
    return result, *pullback(cotangent.view(result.shape).to(result.dtype))
