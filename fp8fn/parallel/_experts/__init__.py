"""Experts that are spread over ranks, and the tokens that travel to them."""
