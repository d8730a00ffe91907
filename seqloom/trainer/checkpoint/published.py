"""A run's `model/` folder, which changes only for weights that validate at least as well."""

import filecmp
import shutil
from collections.abc import Iterable
from pathlib import Path

from seqloom.inference.model_folder import FILES, WEIGHTS
from seqloom.trainer.checkpoint.format import BEST_WEIGHTS
from seqloom.trainer.selection import Scores, Selection
from seqloom.utils.files import atomically, read_json, write_json

SCORES = "scores.json"


class PublishedModel:
    """The best model so far. It keeps its own scores, since its checkpoint may be damaged or deleted."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    @property
    def exists(self) -> bool:
        return (self.folder / WEIGHTS).exists()

    @property
    def scores(self) -> Scores | None:
        """The validation that its weights come from, or None before the first."""
        path = self.folder / SCORES
        return read_json(path)["best"] if self.exists and path.exists() else None

    def offer(self, checkpoint: Path, selection: Selection) -> None:
        """Publishes a checkpoint's weights, unless they score worse. It has the best, or before any, the newest."""
        held = self.scores
        if held and (selection.best is None or selection.sort_key(selection.best) < selection.sort_key(held)):
            return
        # The scores go first: after a kill they may then be too high, but never too low.
        if held != selection.best or not (self.folder / SCORES).exists():
            write_json(self.folder / SCORES, {"best": selection.best})
        sources = {name: checkpoint / name for name in FILES if (checkpoint / name).exists()}
        sources[WEIGHTS] = _best_weights(checkpoint)
        # Only the weights change within a run, so the folder can be loaded at any moment.
        for name, source in sources.items():
            if not _is_same_file(source, self.folder / name):
                with atomically(self.folder / name) as scratch:
                    shutil.copyfile(source, scratch)

    def recover_scores(self, checkpoints: Iterable[Path], logged_best: Scores | None) -> None:
        """Writes the scores of a folder that lacks them. Weights that no checkpoint has count as the best logged."""
        if self.exists and not (self.folder / SCORES).exists():
            has_twin = any(_is_same_file(_best_weights(each), self.folder / WEIGHTS) for each in checkpoints)
            write_json(self.folder / SCORES, {"best": None if has_twin else logged_best})


def _best_weights(checkpoint: Path) -> Path:
    return checkpoint / (BEST_WEIGHTS if (checkpoint / BEST_WEIGHTS).exists() else WEIGHTS)


def _is_same_file(one: Path, other: Path) -> bool:
    return one.exists() and other.exists() and filecmp.cmp(one, other, shallow=False)
