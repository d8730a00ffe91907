"""One update on any hardware. Every call to Accelerate, DeepSpeed and torch.distributed is in this package."""

from seqloom.trainer.engine.hardware import Hardware, resolve_hardware
from seqloom.trainer.engine.ranks import Ranks
from seqloom.trainer.engine.update import Engine, Outcome

__all__ = ["Engine", "Hardware", "Outcome", "Ranks", "resolve_hardware"]
