"""Which changes of settings a resumed or a forked run can take."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from seqloom.config import RunConfig
from seqloom.config.data import listed
from seqloom.config.model import SHAPE_KEYS
from seqloom.utils.errors import SeqloomError

# Paths are compared through the digests of their content.
_PATHS = ("data.train*", "data.valid*", "data.tokenizer*", "train.from", "model.init")
_FREE_ON_RESUME = (
    "out",
    "hardware.*",
    "wandb.*",
    "*_every",
    "train.steps",
    "train.minutes",
    "train.best_by",
    "train.keep_checkpoints",
    "train.patience",
    "train.average",
    "data.cache",
    "data.allow_shifted",
    *_PATHS,
)


def check_resume(
    old: RunConfig, old_digests: Mapping[str, str], new: RunConfig, new_digests: Mapping[str, str]
) -> None:
    changes = [change for key, change in _changes(old, new).items() if not _matches(key, _FREE_ON_RESUME)]
    changes += [
        f"{key}: not the same content"
        for key in sorted(old_digests.keys() | new_digests.keys())
        if old_digests.get(key) != new_digests.get(key)
    ]
    _refuse(
        f"{new.out} holds a different experiment",
        changes,
        "Set another `out`; with train.from=CHECKPOINT, the new run goes on from there.",
    )


def is_same_experiment(old: RunConfig, new: RunConfig) -> bool:
    return all(_matches(key, _FREE_ON_RESUME) for key in _changes(old, new))


def check_fork(old: RunConfig, new: RunConfig) -> None:
    """A fork keeps the weights and the tokenizer, and so the settings that shaped them."""
    fixed: tuple[str, ...] = (
        "task",
        *(f"model.{key}" for key in SHAPE_KEYS),
        "data.vocab_size",
        "data.vocabulary",
        "data.symbols",
    )
    if old.model.positions == "learned":
        fixed += ("data.max_length",)
    changes = [change for key, change in _changes(old, new).items() if _matches(key, fixed)]
    _refuse(f"{new.train.fork_from} holds a different model", changes, "A fork cannot change these.")


def _changes(old: RunConfig, new: RunConfig) -> dict[str, str]:
    before = _settings(old)
    return {
        key: f"{key}: was {before.get(key)}, now {value}"
        for key, value in _settings(new).items()
        if before.get(key) != value
    }


def _settings(config: RunConfig) -> dict[str, Any]:
    """The settings by dotted key, with those of the corpora that are not paths."""
    train = listed(config.data.train)
    valid = listed(config.data.valid)
    return config.flat() | {
        "the corpora's weights": [corpus.weight for corpus in train] if len(train) > 1 else None,
        "the corpora's prefixes": [corpus.prefix for corpus in train] or [""],
        "the validation sets' prefixes": [corpus.prefix for corpus in valid] or [""],
    }


def _matches(key: str, patterns: tuple[str, ...]) -> bool:
    return any(fnmatchcase(key, pattern) for pattern in patterns)


def _refuse(problem: str, changes: list[str], remedy: str) -> None:
    if changes:
        raise SeqloomError("\n".join([f"{problem}:", *(f"  {change}" for change in changes), remedy]))
