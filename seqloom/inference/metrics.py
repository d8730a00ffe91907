"""Scores of answers against references."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from functools import cached_property
from itertools import chain, zip_longest
from statistics import fmean
from typing import Any, ClassVar

from sacrebleu.metrics import BLEU, CHRF

from seqloom.errors import SeqloomError

_TITLES = {"bleu": "BLEU", "chrf": "chrF"}
# Each with the share of all letters that shows it. Japanese comes before Chinese, as it uses Han too.
_SCRIPTS = (("ko", "[\uac00-\ud7af]", 0.2), ("ja", "[\u3041-\u30fa]", 0.1), ("zh", "[\u3400-\u9fff]", 0.2))


class Scorer:
    names: ClassVar[tuple[str, ...]] = ()  # of the scores that are better when higher; the first picks the best model

    def __init__(self, references: Sequence[str]) -> None:
        self.references = list(references)

    def __reduce__(self) -> tuple[type["Scorer"], tuple[list[str]]]:
        return type(self), (self.references,)  # MeCab's tagger cannot be sent to another rank

    @property
    def signature(self) -> str:
        return ""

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
        language = _language("".join(references))
        try:
            self._bleu = BLEU(trg_lang=language, force=True, references=[self.references])
        except RuntimeError:
            raise SeqloomError(
                f"BLEU for this target language needs MeCab: pip install 'sacrebleu[{language}]'"
            ) from None

    @property
    def signature(self) -> str:
        return str(self._bleu.get_signature())

    @cached_property
    def _chrf(self) -> CHRF:
        return CHRF(references=[self.references])

    def of_answers(self, answers: Sequence[str]) -> dict[str, float]:
        return {"bleu": self.bleu(answers), "chrf": self.chrf(answers)}

    def bleu(self, translations: Sequence[str]) -> float:
        return self._bleu.corpus_score(translations, None).score

    def chrf(self, translations: Sequence[str]) -> float:
        return self._chrf.corpus_score(translations, None).score


def as_line(scores: Mapping[str, Any]) -> str:
    def shown(name: str, value: Any) -> str:
        if name in _TITLES:
            return f"{_TITLES[name]} {value:.2f}"
        return value if isinstance(value, str) else f"{name} {value:{'.3f' if isinstance(value, float) else ','}}"

    return "  ".join(shown(*each) for each in scores.items())


def _language(text: str) -> str:
    letters = sum(map(str.isalpha, text))
    return next((code for code, script, share in _SCRIPTS if len(re.findall(script, text)) > share * letters), "")
