"""Weights & Biases. Every call to its client is in this package, and none of its failures stops training."""
