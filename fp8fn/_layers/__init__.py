"""Differentiable layers on one device, as functions of tensors."""
