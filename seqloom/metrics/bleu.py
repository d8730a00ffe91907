"""BLEU and chrF, from sacreBLEU, on raw text."""

import re
from collections.abc import Sequence
from statistics import median

import numpy as np
from sacrebleu.metrics import BLEU, CHRF

from seqloom.metrics.base import Metric
from seqloom.utils.errors import SeqloomError
from seqloom.utils.private import score_of_sums, sentence_statistics

# Each language, its script, and the share of all letters that shows it. Japanese is before Chinese, as it uses Han too.
_SCRIPTS = (("ko", "[\uac00-\ud7af]", 0.2), ("ja", "[\u3041-\u30fa]", 0.1), ("zh", "[\u3400-\u9fff]", 0.2))
# Thai, Lao, Tibetan, Burmese and Khmer put no spaces between words, and sacreBLEU has no word segmenter for them.
_UNSPACED_SCRIPTS = "[\u0e00-\u109f\u1780-\u17ff]"
_UNSPACED_SHARE = 0.2
_BLEU_ORDER = 4
_SAMPLED_REFERENCES = 1000
_LINES_AT_ONCE = 500  # a reference's n-grams take about 60 KB


class Bleu(Metric):
    """Corpus BLEU, with the tokenizer that the references' script calls for."""

    name = "bleu"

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

    def score(self, predictions: Sequence[str]) -> float:
        return _corpus_score(self._bleu, predictions, self.references)

    @property
    def signature(self) -> str:
        return str(self._bleu.get_signature())

    @property
    def is_meaningful(self) -> bool:
        """Without 4-grams, BLEU is 0 for a perfect translation."""
        sample = self.references[:: max(1, len(self.references) // _SAMPLED_REFERENCES)]
        return median(len(self._bleu.tokenizer(each).split()) for each in sample) >= _BLEU_ORDER

    @property
    def remarks(self) -> list[str]:
        remarks = [f"BLEU's tokenizer is {self._bleu.tokenizer_signature}"]
        if not self.is_meaningful:
            remarks.append("most references are too short for BLEU")
        return remarks


class Chrf(Metric):
    """The character n-gram F-score."""

    name = "chrf"

    def score(self, predictions: Sequence[str]) -> float:
        return _corpus_score(CHRF(), predictions, self.references)


def _corpus_score(metric: BLEU | CHRF, predictions: Sequence[str], references: Sequence[str]) -> float:
    """`metric.corpus_score`, a few lines at a time. That would hold the n-grams of all references at once."""
    assert len(predictions) == len(references)
    sums = []
    for start in range(0, len(predictions), _LINES_AT_ONCE):
        lines = slice(start, start + _LINES_AT_ONCE)
        sums.append(np.sum(sentence_statistics(metric, predictions[lines], references[lines]), axis=0))
    return score_of_sums(metric, np.sum(sums, axis=0).tolist())


def _count(script: str, text: str) -> int:
    return re.subn(script, "", text)[1]
