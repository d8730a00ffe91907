"""The systems that benchmarks/versus.py compares, each driven through its own interface."""
