"""The training data loader: this rank's micro-batches, laid out for its device, ahead of the training thread."""

from collections.abc import Generator, Iterable, Iterator

from seqloom.batch import Batch, Ints
from seqloom.config import RunConfig
from seqloom.data.loader import Update, load_updates
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position, TrainingData, Window
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import Hardware
from seqloom.trainer.engine.batch_layout import BatchLayout
from seqloom.utils.iteration import prefetch


class Loader:
    def __init__(self, config: RunConfig, hardware: Hardware, ranks: Ranks, start_id: int) -> None:
        self._config = config
        self._micro_tokens = int(hardware.settings.micro_tokens)
        self._layout = BatchLayout(config.model, hardware.settings)
        self._ranks = ranks
        self._start_id = start_id

    def updates(self, data: TrainingData, position: Position) -> Generator[Update, None, None]:
        """Each update from `position` on, made on another thread."""
        return prefetch(self.load(data.windows(self._config.seed, position), self._config.train.batch_tokens))

    def load(self, windows: Iterable[Window], batch_tokens: int) -> Iterator[Update]:
        return load_updates(
            windows,
            self.collate,
            batch_tokens=batch_tokens,
            micro_tokens=self._micro_tokens,
            rank=self._ranks.rank,
            ranks=self._ranks.count,
        )

    def collate(self, pairs: Pairs, rows: Ints) -> Batch:
        return self._layout.prepare(pairs.batch(rows, self._start_id, self._layout.fill))
