"""Casts to FP8 and back."""
