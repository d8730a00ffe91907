"""Scores of answers against references."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from itertools import chain, zip_longest
from statistics import fmean, median
from typing import Any, ClassVar

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from seqloom.errors import SeqloomError
from seqloom.private import score_of_sums, sentence_statistics

_TITLES = {"bleu": "BLEU", "chrf": "chrF"}
# Each with the share of all letters that shows it. Japanese comes before Chinese, as it uses Han too.
_SCRIPTS = (("ko", "[\uac00-\ud7af]", 0.2), ("ja", "[\u3041-\u30fa]", 0.1), ("zh", "[\u3400-\u9fff]", 0.2))
# Thai, Lao, Tibetan, Burmese and Khmer put no spaces between words, and sacreBLEU has no word segmenter for them.
_UNSPACED_SCRIPTS, _UNSPACED_SHARE = "[\u0e00-\u109f\u1780-\u17ff]", 0.2
_BLEU_ORDER = 4
_SAMPLED_REFERENCES = 1000
_LINES_AT_ONCE = 500  # a reference's n-grams take about 60 KB


class Scorer:
    names: ClassVar[tuple[str, ...]] = ()  # of the scores that are better when higher

    def __init__(self, references: Sequence[str]) -> None:
        self.references = list(references)

    def __reduce__(self) -> tuple[type["Scorer"], tuple[list[str]]]:
        return type(self), (self.references,)  # MeCab's tagger cannot be sent to another rank

    @property
    def signature(self) -> str:
        return ""

    @property
    def best_by(self) -> str:
        """The score that picks the best model, unless the user names another."""
        return self.names[0] if self.names else "loss"

    @property
    def remarks(self) -> list[str]:
        """What the references have decided about the scores."""
        return []

    def of_answers(self, answers: Sequence[str]) -> dict[str, float]:
        return {}

    def of_loss(self, nll: float) -> dict[str, float]:
        return {}

    def report(self, answers: Sequence[str]) -> dict[str, Any]:
        return self.of_answers(answers) | ({"signature": self.signature} if self.signature else {})


class Accuracy(Scorer):
    """Also the mean F1 of the labels that are wanted or given."""

    names = "accuracy", "macro_f1"

    def split(self, line: str) -> list[str]:
        return [line] if line else []

    def of_answers(self, answers: Sequence[str]) -> dict[str, float]:
        lines = zip(map(self.split, self.references), map(self.split, answers), strict=True)
        pairs = [pair for wanted, given in lines for pair in zip_longest(wanted, given[: len(wanted)], fillvalue="")]
        right, either = Counter(wanted for wanted, given in pairs if wanted == given), Counter(chain(*pairs))
        scores = [2 * right[label] / count for label, count in either.items() if label]
        return {"accuracy": right.total() / max(len(pairs), 1), "macro_f1": fmean(scores or [0])}


class Bleu(Scorer):
    """sacreBLEU's scores on raw text, with the tokenizer that the references' script calls for."""

    names = "bleu", "chrf"

    def __init__(self, references: Sequence[str]) -> None:
        super().__init__(references)
        text = "".join(references)
        letters = sum(map(str.isalpha, text))
        language = next((code for code, script, share in _SCRIPTS if _count(script, text) > share * letters), "")
        is_unspaced = not language and _count(_UNSPACED_SCRIPTS, text) > _UNSPACED_SHARE * letters
        try:
            # One reference is enough for the signature.
            self._bleu = BLEU(
                trg_lang=language, tokenize="char" if is_unspaced else None, force=True, references=[references[:1]]
            )
        except RuntimeError:
            raise SeqloomError(
                f"BLEU for this target language needs MeCab: pip install 'sacrebleu[{language}]'"
            ) from None

    @property
    def signature(self) -> str:
        return str(self._bleu.get_signature())

    @property
    def best_by(self) -> str:
        return "chrf" if self._is_too_short else "bleu"

    @property
    def remarks(self) -> list[str]:
        remarks = [f"BLEU's tokenizer is {self._bleu.tokenizer_signature}"]
        if self._is_too_short:
            remarks.append("most references are too short for BLEU")
        return remarks

    @property
    def _is_too_short(self) -> bool:
        """Without 4-grams, BLEU is 0 for a perfect translation."""
        sample = self.references[:: max(1, len(self.references) // _SAMPLED_REFERENCES)]
        return median(len(self._bleu.tokenizer(each).split()) for each in sample) < _BLEU_ORDER

    def of_answers(self, answers: Sequence[str]) -> dict[str, float]:
        return {"bleu": self.bleu(answers), "chrf": self.chrf(answers)}

    def bleu(self, translations: Sequence[str]) -> float:
        return self._corpus_score(self._bleu, translations)

    def chrf(self, translations: Sequence[str]) -> float:
        return self._corpus_score(CHRF(), translations)

    def _corpus_score(self, metric: BLEU | CHRF, translations: Sequence[str]) -> float:
        """`metric.corpus_score`, which would hold the n-grams of all references at once."""
        assert len(translations) == len(self.references)
        sums = []
        for start in range(0, len(translations), _LINES_AT_ONCE):
            lines = slice(start, start + _LINES_AT_ONCE)
            sums.append(np.sum(sentence_statistics(metric, translations[lines], self.references[lines]), axis=0))
        return score_of_sums(metric, np.sum(sums, axis=0).tolist())


def scores_by_set(row: Mapping[str, Any]) -> dict[str, dict[str, float]]:
    """A row's validation metrics under their prefixes, such as `valid` and `valid/news`."""
    sets: dict[str, dict[str, float]] = {key.removesuffix("/nll"): {} for key in row if key.endswith("/nll")}
    for key, value in row.items():
        prefix, _, name = key.rpartition("/")
        if prefix in sets:
            sets[prefix][name] = value
    return sets


def as_line(scores: Mapping[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        if name in _TITLES:
            return f"{_TITLES[name]} {value:.2f}"
        return value if isinstance(value, str) else f"{name} {value:{'.3f' if isinstance(value, float) else ','}}"

    return "  ".join(shown(*each) for each in scores.items())


def _count(script: str, text: str) -> int:
    return re.subn(script, "", text)[1]
