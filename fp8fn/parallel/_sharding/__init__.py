"""Specs, and functions of sharded pytrees."""
