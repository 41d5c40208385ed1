"""The test workers, their ranks and the dry GPU's processes all import this first."""

import gc

# Imports and compilers make millions of objects that live long, which by default are scanned often.
gc.set_threshold(50_000, 20, 100)
