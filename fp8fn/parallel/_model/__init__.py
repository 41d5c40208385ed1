"""`transform` on a mesh."""
