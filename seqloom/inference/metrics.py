"""sacreBLEU's scores on raw text, with the tokenizer that the references' script calls for."""

import re
from collections.abc import Sequence
from functools import cached_property

from sacrebleu.metrics import BLEU, CHRF

from seqloom.errors import SeqloomError

# Each with the share of all letters that shows it. Japanese comes before Chinese, as it uses Han too.
_SCRIPTS = (("ko", "[\uac00-\ud7af]", 0.2), ("ja", "[\u3041-\u30fa]", 0.1), ("zh", "[\u3400-\u9fff]", 0.2))


class Scorer:
    def __init__(self, references: Sequence[str]) -> None:
        self.references = [list(references)]
        language = _language("".join(references))
        try:
            self._bleu = BLEU(trg_lang=language, force=True, references=self.references)
        except RuntimeError:
            raise SeqloomError(
                f"BLEU for this target language needs MeCab: pip install 'sacrebleu[{language}]'"
            ) from None

    def __reduce__(self) -> tuple[type["Scorer"], tuple[list[str]]]:
        return Scorer, (self.references[0],)  # MeCab's tagger cannot be sent to another rank

    @property
    def signature(self) -> str:
        return str(self._bleu.get_signature())

    @cached_property
    def _chrf(self) -> CHRF:
        return CHRF(references=self.references)

    def bleu(self, translations: Sequence[str]) -> float:
        return self._bleu.corpus_score(translations, None).score

    def chrf(self, translations: Sequence[str]) -> float:
        return self._chrf.corpus_score(translations, None).score


def _language(text: str) -> str:
    letters = sum(map(str.isalpha, text))
    return next((code for code, script, share in _SCRIPTS if len(re.findall(script, text)) > share * letters), "")
