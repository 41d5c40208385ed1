"""Attention of queries to keys that one rank holds."""
