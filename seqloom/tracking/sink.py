"""What a tracker is."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from seqloom.config import RunConfig

if TYPE_CHECKING:
    from seqloom.inference.translator import Attention

Row = dict[str, float]  # metrics by name, with their `step`
type AttentionOf = Callable[[str], "Attention"]


class Sample(NamedTuple):
    """One validation example, with the model's prediction."""

    set_name: str
    source: str
    reference: str
    prediction: str


@dataclass(frozen=True, kw_only=True)
class RunInfo:
    config: RunConfig
    run_id: str
    first_step: int  # the last update before this start
    facts: dict[str, Any]  # beside the config, such as the number of parameters


class Sink:
    """Receives what a run reports, on the main rank. It ignores whatever it does not override."""

    @classmethod
    def open(cls, run: RunInfo) -> AbstractContextManager["Sink"]:
        """The sink for one start of a run. The context sees the error, or the `Interrupted`, that ends it."""
        raise NotImplementedError

    def log(self, row: Row) -> None:
        pass

    def log_samples(
        self, step: int, samples: Sequence[Sample], attention_of: AttentionOf | None, is_last: bool
    ) -> None:
        """Comes before that step's row. `attention_of` runs the model on a source, and is valid only in this call."""

    def alert(self, title: str, text: str) -> None:
        pass

    def checkpoint_saved(self, checkpoint: Path, best: Path | None, model: Path, is_last: bool) -> None:
        """Comes on the thread that writes and prunes checkpoints."""
