"""Matmuls of FP8 operands."""
