"""A SentencePiece model that gives back exactly the text it was given."""

import io
import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import sentencepiece

from seqloom.batch import BOS, EOS, PAD, UNK
from seqloom.files import reading

_RESERVED_PIECES = 4 + 256 + 1  # special symbols, bytes and the space
# SentencePiece writes a space as U+2581, so a real U+2581 is escaped, through the noncharacter U+FDD0.
_ESCAPES = {"2581": "FDD0 FDD1", "FDD0": "FDD0 FDD0"}
_TRAINING_LINE_CHARACTERS = 1000


class Tokenizer:
    def __init__(self, proto: bytes) -> None:
        self.proto = proto
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=proto)

    @classmethod
    def load(cls, path: Path) -> Self:
        with reading(path, RuntimeError):
            return cls(path.read_bytes())

    @classmethod
    def train(cls, lines: Sequence[str], vocab_size: int) -> Self:
        """Learn at most `vocab_size` BPE pieces. A character without a piece is spelled in bytes."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        written = io.BytesIO()
        with TemporaryDirectory() as folder:
            escape, unescape = Path(folder, "escape.tsv"), Path(folder, "unescape.tsv")
            escape.write_text("".join(f"{plain}\t{escaped}\n" for plain, escaped in _ESCAPES.items()))
            unescape.write_text("".join(f"{escaped}\t{plain}\n" for plain, escaped in _ESCAPES.items()))
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=iter(_fit_alphabet(lines, vocab_size)),
                model_writer=written,
                model_type="bpe",
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                byte_fallback=True,
                normalization_rule_tsv=str(escape),  # instead of NFKC, which changes Chinese punctuation
                denormalization_rule_tsv=str(unescape),
                remove_extra_whitespaces=False,
                pad_id=PAD,
                bos_id=BOS,
                eos_id=EOS,
                unk_id=UNK,
                minloglevel=2,
            )
        # Without the scratch paths, the same text always gives the same file.
        model = ModelProto.FromString(written.getvalue())
        model.normalizer_spec.ClearField("normalization_rule_tsv")
        model.denormalizer_spec.ClearField("normalization_rule_tsv")
        return cls(model.SerializeToString())

    def __len__(self) -> int:
        return int(self._pieces.get_piece_size())

    def encode(self, lines: Sequence[str]) -> list[list[int]]:
        """Each line's pieces, then EOS."""
        threads = min(os.cpu_count() or 1, len(lines) // 64 + 1)
        return self._pieces.encode(list(lines), add_eos=True, num_threads=threads)

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode(list(ids))


def _fit_alphabet(lines: Sequence[str], vocab_size: int) -> list[str]:
    """Blank the rarest characters of an alphabet that would leave the vocabulary no room for words."""
    lines = [line[:_TRAINING_LINE_CHARACTERS] for line in lines]
    counts: Counter[str] = Counter()
    for line in lines:
        counts.update(line)
    room = (vocab_size - _RESERVED_PIECES) * 3 // 4
    blanks = {ord(character): " " for character, _ in counts.most_common()[room:]}
    return [line.translate(blanks) for line in lines] if blanks else lines
