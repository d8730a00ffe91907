"""What a metric is, and how several are computed and shown together."""

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

_TITLES = {"bleu": "BLEU", "chrf": "chrF"}  # these are out of 100, and shown with two decimals


class Metric:
    """One score of predictions against a fixed list of references. Higher is better."""

    name: ClassVar[str]

    def __init__(self, references: Sequence[str]) -> None:
        self.references = references

    def score(self, predictions: Sequence[str]) -> float:
        raise NotImplementedError

    @property
    def signature(self) -> str:
        """The settings that must match for two scores to be comparable."""
        return ""

    @property
    def is_meaningful(self) -> bool:
        """Whether it can tell good predictions from bad ones on these references."""
        return True

    @property
    def remarks(self) -> list[str]:
        """What the references have decided about it, for the log."""
        return []


class Scorer:
    """Several metrics on the same references."""

    def __init__(self, kinds: Sequence[type[Metric]], references: Sequence[str]) -> None:
        self.references = list(references)
        self.metrics = [kind(self.references) for kind in kinds]

    def __reduce__(self) -> tuple[type["Scorer"], tuple[object, ...]]:
        """Another rank builds its metrics anew, since MeCab's tagger cannot be pickled."""
        return Scorer, ([type(metric) for metric in self.metrics], self.references)

    def scores(self, predictions: Sequence[str]) -> dict[str, float]:
        return {metric.name: metric.score(predictions) for metric in self.metrics}

    @property
    def signature(self) -> str:
        return next((metric.signature for metric in self.metrics if metric.signature), "")

    @property
    def best_by(self) -> str:
        """The score that picks the best model, unless the user names another."""
        return next((metric.name for metric in self.metrics if metric.is_meaningful), "loss")


def scores_by_set(row: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """Groups a row's validation metrics by their prefixes, such as `valid` and `valid/news`."""
    sets: dict[str, dict[str, float]] = {key.removesuffix("/nll"): {} for key in row if key.endswith("/nll")}
    for key, value in row.items():
        prefix, _, name = key.rpartition("/")
        if prefix in sets:
            sets[prefix][name] = value
    return sets


def format_scores(scores: Mapping[str, Any]) -> str:
    return "  ".join(_format_score(name, value) for name, value in scores.items())


def _format_score(name: str, value: Any) -> str:
    if name in _TITLES:
        return f"{_TITLES[name]} {value:.2f}"
    if isinstance(value, str):
        return value
    return f"{name} {value:.3f}" if isinstance(value, float) else f"{name} {value:,}"
