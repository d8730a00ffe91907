"""Reads a test set in any of the forms that `evaluate` takes."""

from collections.abc import Iterable, Mapping
from math import isnan
from pathlib import Path
from typing import Any

from seqloom.config import DataConfig, check
from seqloom.config.data import listed
from seqloom.data.scan import ExampleSet, check_labels, read_test_corpus
from seqloom.data.sources import Corpus
from seqloom.data.text import read_parallel
from seqloom.tasks import TrainedModel
from seqloom.utils.errors import SeqloomError

Examples = str | Path | Mapping[str, Any] | Iterable[Any]


def read_test_set(trained: TrainedModel[Any], source: Examples, reference: Examples | None) -> ExampleSet:
    """A corpus as `data.valid` names one, two files of lines, or two lists."""
    task = trained.task
    if reference is None and isinstance(source, str | Path | Mapping):
        stats, test_set = read_test_corpus(open_like_training(trained, source), task)
        check_labels(stats.labels, trained.vocabulary.labels)
        return test_set

    if isinstance(source, str | Path) and isinstance(reference, str | Path):
        lines = read_parallel(Path(source), Path(reference))
        rows = [(f"{reference}, line {line}", given, wanted) for line, given, wanted in lines]
    else:
        inputs = list(check_is_list(source))
        references = inputs if reference is None else list(check_is_list(reference))
        needs_references = reference is None and task.text_sides != ("target",)
        if not inputs or len(inputs) != len(references) or needs_references:
            raise SeqloomError("give a corpus, two files, or two lists of the same length")
        rows = [(f"reference {number}", *pair) for number, pair in enumerate(zip(inputs, references, strict=True), 1)]

    examples = []
    labels: dict[str, str] = {}
    for place, given, wanted in rows:
        target = _as_target(place, wanted, task.has_labels)
        example_source = task.to_source(given)
        task.check_test_example(place, example_source, target)
        for label in task.labels_in(target):
            labels.setdefault(label, place)
        examples.append((example_source, target))
    check_labels(labels, trained.vocabulary.labels)
    return ExampleSet(examples)


def open_like_training(trained: TrainedModel[Any], name: str | Path | Mapping[str, Any]) -> Corpus:
    """Opens a corpus. Unless it names its columns, they are those of the training corpus."""
    keys = dict(name) if isinstance(name, Mapping) else {"path": name}
    if not keys.keys() & {"source", "target"}:
        if "path" not in keys:  # a data set has no header
            keys = {key: value for key, value in trained.columns.items() if key != "header"} | keys
        elif trained.task.has_columns(Path(keys["path"])):
            keys = trained.columns | keys
    [spec] = listed(check(DataConfig, {"valid": keys}).valid)
    return trained.task.open_corpus("input", "1", spec)


def check_is_list(inputs: Iterable[Any] | Path) -> Iterable[Any]:
    """Refuses what would iterate as something else than lines: a string's characters, or a table's column names."""
    if isinstance(inputs, str | Path):
        raise SeqloomError("give a list of lines, not one string")
    if isinstance(inputs, Mapping) or hasattr(inputs, "columns"):
        raise SeqloomError(f"give a list of lines, such as one column, not a whole {type(inputs).__name__}")
    return inputs


def _as_target(place: str, wanted: object, is_label: bool) -> str:
    """A reference as text. A label may be a number, and tags may be a list."""
    is_missing = wanted is None or (isinstance(wanted, float) and isnan(wanted))
    if is_missing or not (is_label or isinstance(wanted, str)):
        raise SeqloomError(f"{place} must be one text, not {wanted!r:.60}")
    text = " ".join(map(str, wanted)) if isinstance(wanted, list | tuple) else str(wanted)
    return text.strip()
