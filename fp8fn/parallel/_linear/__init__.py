"""Linear layers whose weights or tokens are sharded."""
