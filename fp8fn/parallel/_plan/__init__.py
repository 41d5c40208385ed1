"""Tensor-parallel plans: a user's, or one that is derived from how a model computes."""
