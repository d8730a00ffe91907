"""Where a run's metrics go. To add a tracker, subclass `Sink` beside `jsonl.py`, and list it in `open_sinks`."""

from contextlib import ExitStack

from seqloom.tracking.sink import Row, RunInfo, Sample, Sink

__all__ = ["Row", "RunInfo", "Sample", "Sink", "open_sinks"]


def open_sinks(run: RunInfo, exit_stack: ExitStack) -> list[Sink]:
    """Opens every sink until `exit_stack` closes."""
    from seqloom.tracking.jsonl import JsonlSink
    from seqloom.tracking.terminal import TerminalSink
    from seqloom.tracking.wandb.sink import WandbSink

    return [exit_stack.enter_context(kind.open(run)) for kind in (JsonlSink, WandbSink, TerminalSink)]
