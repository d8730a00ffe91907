"""What the trial's child process needs of a run: how to build its model, and a sample of its data."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import repeat

import numpy as np

from seqloom.batch import Ints
from seqloom.config import RunConfig
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position, TrainingData, Window
from seqloom.model.network import Network
from seqloom.trainer.engine.engine import BuildModel
from seqloom.trainer.engine.strategy import Weights

_TYPICAL_PAIRS = 4096
_LONG_PAIRS = 16
_SHARE_MARGIN = 1.2  # updates have the same target tokens, but differ in source tokens


@dataclass(frozen=True, kw_only=True)
class Workload:
    """A run's model and a sample of its data, small enough to send to another process."""

    config: RunConfig
    build_model: BuildModel
    start_id: int  # the decoder's first input
    typical: Pairs
    longest: Pairs
    weights: Weights | None = None
    weights_digest: str | None = None  # of the weights that the run began with, unless they were random
    validate: Callable[[Network], object] | None = None  # does what takes the most memory in a validation
    first_step: int = 0

    @staticmethod
    def sample(data: TrainingData, seed: int) -> tuple[Pairs, Pairs]:
        """Typical pairs, and the longest. Both are from the run's start, so a resume finds the same."""
        window = next(data.windows(seed, Position()))
        by_length = np.argsort(window.lengths.sum(1), kind="stable")
        return window.pairs.take(window.rows[:_TYPICAL_PAIRS]), window.pairs.take(window.rows[by_length[-_LONG_PAIRS:]])

    @property
    def tokens_per_target_token(self) -> float:
        return float(self.typical.lengths.sum() / self.typical.lengths[:, 1].sum())

    @property
    def longest_pair(self) -> int:
        return int(self.longest.lengths.sum(1).max())

    def max_micro_tokens(self, ranks: int) -> int:
        """A micro-batch of this size holds a rank's whole share of an update."""
        share = self.config.train.batch_tokens * self.tokens_per_target_token / ranks
        return int(_SHARE_MARGIN * share) + 2 * self.longest_pair

    def windows(self) -> "repeat[Window]":
        return repeat(Window.of(self.typical, np.arange(len(self.typical)), 0))


def rows_within(pairs: Pairs, tokens: int) -> Ints:
    """As many rows as have `tokens` on both sides together, and at least one. They repeat if there are too few."""
    sizes = pairs.lengths.sum(1)
    rows = np.arange(len(pairs) * (1 + tokens // int(sizes.sum()))) % len(pairs)
    return rows[: max(1, int(np.cumsum(sizes[rows]).searchsorted(tokens, side="right")))]
