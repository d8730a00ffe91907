"""Optimizers, on whatever shard of each parameter a rank holds, so that one serves DDP and ZeRO alike.

To add one, subclass `UpdateRule` beside `adam.py`, give it a line in `optimizer.OPTIMIZERS`, and add its name to
`train.optimizer` in config/schema.py.
"""

from seqloom.trainer.optim.base import Shard
from seqloom.trainer.optim.optimizer import FlatTensor, Optimizer

__all__ = ["FlatTensor", "Optimizer", "Shard"]
