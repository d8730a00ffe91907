"""SentencePiece models. Those trained here give back exactly the text they were given."""

import io
import os
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Self

import numpy as np
import sentencepiece
from numpy.typing import NDArray

from seqloom.batch import BOS, EOS, PAD, UNK
from seqloom.config.data import RESERVED_PIECES
from seqloom.files import reading

TOKENIZER, SOURCE_TOKENIZER = "tokenizer.model", "source-tokenizer.model"

# SentencePiece writes a space as U+2581, so a real U+2581 is escaped, through the noncharacter U+FDD0.
_ESCAPES = {"2581": "FDD0 FDD1", "FDD0": "FDD0 FDD0"}
_TRAINING_LINE_CHARACTERS = 1000
_TRAINING_CHARACTERS = 2_000_000  # of distinct words; the trainer needs up to 300 bytes for each


class Tokenizer:
    def __init__(self, proto: bytes) -> None:
        self.proto = proto
        self._pieces = sentencepiece.SentencePieceProcessor(model_proto=proto)

    @classmethod
    def load(cls, path: Path) -> Self:
        with reading(path, RuntimeError):
            return cls(path.read_bytes())

    @classmethod
    def adopt(cls, path: Path) -> Self:
        """A model from elsewhere, which cuts text as it did there, renumbered to put the special symbols first."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        original = cls.load(path)
        pieces = original._pieces
        special = pieces.pad_id(), pieces.bos_id(), pieces.eos_id(), pieces.unk_id()
        if special == (PAD, BOS, EOS, UNK):
            return original
        old, new = ModelProto.FromString(original.proto), ModelProto.FromString(original.proto)
        del new.pieces[:]
        taken = {piece.piece for piece in old.pieces}
        for ours, theirs, role in zip((PAD, BOS, EOS, UNK), special, ("pad", "bos", "eos", "unk"), strict=True):
            name = getattr(old.trainer_spec, f"{role}_piece")
            added = ModelProto.SentencePiece(piece=f"<{name}>" if name in taken else name, type="CONTROL")
            new.pieces.append(old.pieces[theirs] if theirs >= 0 else added)
            setattr(new.trainer_spec, f"{role}_id", ours)
            setattr(new.trainer_spec, f"{role}_piece", new.pieces[ours].piece)
        new.pieces.extend(piece for index, piece in enumerate(old.pieces) if index not in special)
        return cls(new.SerializeToString())

    @classmethod
    def train(cls, lines: Iterable[str], vocab_size: int, symbols: Sequence[str] = ()) -> Self:
        """Learn at most `vocab_size` BPE pieces. A character without a piece is spelled in bytes."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        written, words = io.BytesIO(), _fit_alphabet(_count_words(lines), vocab_size - len(symbols))
        with TemporaryDirectory() as folder:
            escape, unescape = Path(folder, "escape.tsv"), Path(folder, "unescape.tsv")
            escape.write_text("".join(f"{plain}\t{escaped}\n" for plain, escaped in _ESCAPES.items()))
            unescape.write_text("".join(f"{escaped}\t{plain}\n" for plain, escaped in _ESCAPES.items()))
            sentencepiece.SentencePieceTrainer.train(
                sentence_iterator=(f"{word}\t{seen}" for word, seen in words),
                input_format="tsv",
                model_writer=written,
                model_type="bpe",
                vocab_size=vocab_size,
                hard_vocab_limit=False,
                character_coverage=1.0,
                byte_fallback=True,
                user_defined_symbols=list(symbols),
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

    @cached_property
    def word_by_word(self) -> bool:
        """Whether a line's pieces are sure to be those of its words. They are in the models trained here."""
        return bool(self._pieces.normalize("▁").endswith("\ufdd0\ufdd1"))

    @cached_property
    def begins_word(self) -> NDArray[np.bool_]:
        """By id."""
        return np.array([piece.startswith("▁") for piece in self.pieces(range(len(self)))])

    def encode(self, lines: Sequence[str], eos: bool = True) -> list[list[int]]:
        """Each line's pieces, then EOS."""
        threads = min(os.cpu_count() or 1, len(lines) // 64 + 1)
        return self._pieces.encode(list(lines), add_eos=eos, num_threads=threads)

    def decode(self, ids: Sequence[int]) -> str:
        return self._pieces.decode(list(ids))

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return self._pieces.id_to_piece(list(ids))

    def id_of(self, piece: str) -> int:
        """UNK if there is no such piece."""
        return self._pieces.piece_to_id(piece)

    def learned_pieces(self) -> dict[str, int]:
        """The ids of all but the special symbols, reserved symbols and bytes."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        pieces = enumerate(ModelProto.FromString(self.proto).pieces)
        return {piece.piece: index for index, piece in pieces if piece.type == piece.NORMAL}


@dataclass(frozen=True)
class Vocabulary:
    """How a model's text becomes ids. A joint vocabulary has the same tokenizer for both sides."""

    source: Tokenizer
    target: Tokenizer
    prefixes: tuple[str, ...] = ("",)  # that sources began with in training

    @classmethod
    def load(cls, folder: Path, prefixes: Sequence[str]) -> Self:
        target, own = Tokenizer.load(folder / TOKENIZER), folder / SOURCE_TOKENIZER
        return cls(Tokenizer.load(own) if own.exists() else target, target, tuple(prefixes))

    @property
    def joint(self) -> bool:
        return self.source is self.target

    @property
    def sizes(self) -> tuple[int, int | None]:
        """The target's, and the source's unless it is the same vocabulary."""
        return len(self.target), None if self.joint else len(self.source)

    @property
    def files(self) -> dict[str, bytes]:
        return {TOKENIZER: self.target.proto} | ({} if self.joint else {SOURCE_TOKENIZER: self.source.proto})

    def split_prefix(self, line: str) -> tuple[str, str]:
        """The prefix that a line begins with, and the rest. A prefix that all sources had goes without saying."""
        for prefix in sorted(filter(None, self.prefixes), key=len, reverse=True):
            if f"{line} ".startswith(f"{prefix} "):
                return prefix, line.removeprefix(prefix).lstrip()
        return self.prefixes[0] if len(self.prefixes) == 1 else "", line


def prefixed(prefix: str, text: str) -> str:
    return f"{prefix} {text}" if prefix and text else text


def _count_words(lines: Iterable[str]) -> dict[str, int]:
    """If there are too many, one in n of the words seen under n times stands for them all."""
    cut = (line[:_TRAINING_LINE_CHARACTERS].replace("\t", " ").split(" ") for line in lines)
    words = Counter(filter(None, chain.from_iterable(cut)))
    counts, sizes = np.fromiter(words.values(), np.int64), np.fromiter(map(len, words), np.int64)
    least = next(n for n in count(1) if sizes @ np.minimum(counts / n, 1) <= _TRAINING_CHARACTERS)
    return {word: max(seen, least) for index, (word, seen) in enumerate(words.items()) if index % least < seen}


def _fit_alphabet(words: dict[str, int], vocab_size: int) -> list[tuple[str, int]]:
    """Leave out the rarest characters of an alphabet that would leave the vocabulary no room for words."""
    characters = np.frombuffer("".join(words).encode("utf-32-le"), np.uint32)
    counts = np.bincount(characters, np.repeat(list(words.values()), list(map(len, words))))
    alphabet, free = np.flatnonzero(counts), vocab_size - RESERVED_PIECES
    room = max(free // 2, min(free * 3 // 4, 200))  # a small alphabet should be whole even in a small vocabulary
    blanks = dict.fromkeys(alphabet[np.argsort(-counts[alphabet], kind="stable")[room:]].tolist(), " ")
    return [(word.translate(blanks), seen) for word, seen in words.items()]
