"""Triton kernels for training on a GPU. Import them only where they are used: torch's CPU build has no Triton.

No kernel is autotuned or reads a value on the host. So each gives the same result every time, and a CUDA graph can
record it at its first launch. `benchmarks/block_sizes.py` times the block sizes.
"""
