"""Layers with a stack of weights: one for each expert, or for each entry of a batch."""
