"""The processes of a run: what their launcher asks for, how they find each other, and how they talk."""

from seqloom.trainer.distributed.ranks import Ranks

__all__ = ["Ranks"]
