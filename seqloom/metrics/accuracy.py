"""Accuracy and macro-F1 of labels."""

from collections import Counter
from collections.abc import Sequence
from itertools import chain, zip_longest
from statistics import fmean

from seqloom.metrics.base import Metric


class LabelMetric(Metric):
    def labels_in(self, line: str) -> list[str]:
        """A line is one label, unless a subclass says otherwise."""
        return [line] if line else []

    def label_pairs(self, predictions: Sequence[str]) -> list[tuple[str, str]]:
        """Each reference label with the label predicted for it, which is '' if there is none."""
        pairs: list[tuple[str, str]] = []
        for reference, prediction in zip(self.references, predictions, strict=True):
            wanted = self.labels_in(reference)
            pairs += zip_longest(wanted, self.labels_in(prediction)[: len(wanted)], fillvalue="")
        return pairs


class Accuracy(LabelMetric):
    """The share of labels that are right."""

    name = "accuracy"

    def score(self, predictions: Sequence[str]) -> float:
        pairs = self.label_pairs(predictions)
        return sum(wanted == predicted for wanted, predicted in pairs) / max(len(pairs), 1)


class MacroF1(LabelMetric):
    """The mean F1 of the labels that are in the references or the predictions."""

    name = "macro_f1"

    def score(self, predictions: Sequence[str]) -> float:
        pairs = self.label_pairs(predictions)
        right = Counter(wanted for wanted, predicted in pairs if wanted == predicted)
        on_either_side = Counter(chain.from_iterable(pairs))
        return fmean([2 * right[label] / count for label, count in on_either_side.items() if label] or [0])
