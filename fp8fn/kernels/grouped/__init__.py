"""Casts and matmuls of groups of rows, each of which has a weight and scales of its own."""
