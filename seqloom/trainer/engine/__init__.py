"""One update on any hardware. A strategy (`ddp`, `zero` or `cuda_graphs`) spreads it over the ranks."""

from seqloom.trainer.engine.engine import Engine, EngineState, StepResult
from seqloom.trainer.engine.hardware import Hardware, resolve_hardware

__all__ = ["Engine", "EngineState", "Hardware", "StepResult", "resolve_hardware"]
