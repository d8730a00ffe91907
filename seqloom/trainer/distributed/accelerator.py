"""Starts Accelerate for one run."""

from contextlib import ExitStack

from accelerate import Accelerator
from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import patch_environment

from seqloom.utils.private import forget_accelerator


def start_accelerator(exit_stack: ExitStack, **options: object) -> Accelerator:
    """An Accelerator that follows our settings, which already take in the launcher's. It lasts for this run."""
    state = PartialState()
    exit_stack.callback(setattr, state, "distributed_type", state.distributed_type)
    exit_stack.callback(forget_accelerator, AcceleratorState)
    uses_deepspeed = "deepspeed_plugin" in options
    with patch_environment(ACCELERATE_USE_DEEPSPEED=str(uses_deepspeed), ACCELERATE_USE_CPU="false"):
        return Accelerator(mixed_precision="no", dynamo_backend="no", **options)
