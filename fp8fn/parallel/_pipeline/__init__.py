"""Pipeline parallelism, and the microbatches of `value_and_grad` on any mesh."""
