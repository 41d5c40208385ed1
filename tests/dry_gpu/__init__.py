"""A GPU that computes nothing, so that the real CUDA host code runs on any Linux machine.

`stand_in.c` replaces the CUDA runtime and driver, cuBLASLt and NCCL. Torch's argument checks, its
allocator, Inductor's CUDA code and Triton's compiler and launcher are real. Whatever is read from
the device is zero, or True. cuDNN and CUDA graphs are not served.
"""
