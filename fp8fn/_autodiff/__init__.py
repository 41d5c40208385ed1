"""Function transforms, and what the layers' `autograd.Function`s have in common."""
