"""Arithmetic on plain tensors. Nothing here differentiates, and nothing here is public."""
