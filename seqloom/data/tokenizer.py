"""SentencePiece models. Those trained here give back exactly the text they were given."""

import io
import os
import re
import sys
from collections import Counter
from collections.abc import Iterable, Sequence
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

# SentencePiece writes a space as U+2581, so a real U+2581 is escaped, through the noncharacter U+FDD0.
_ESCAPES = {"2581": "FDD0 FDD1", "FDD0": "FDD0 FDD0"}
_LANGUAGE_CODE = re.compile(">>.*?<<")
_TRAINING_LINE_CHARACTERS = 1000
_TRAINING_CHARACTERS = 2_000_000  # of distinct words; the trainer needs up to 300 bytes for each


class Tokenizer:
    listed: tuple[str, ...] = ()  # the pieces by id, where SentencePiece does not number them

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
        return self._pieces.encode(list(lines), add_eos=eos, num_threads=_threads_for(lines))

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

    def with_symbols(self, symbols: Sequence[str]) -> "Tokenizer":
        """One that keeps `symbols` whole. Those that are new take the next ids."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        model = ModelProto.FromString(self.proto)
        known = {piece.piece: piece for piece in model.pieces}
        for symbol in symbols:
            (known.get(symbol) or model.pieces.add(piece=symbol)).type = "USER_DEFINED"
        return Tokenizer(model.SerializeToString())


class ListedTokenizer(Tokenizer):
    """A pretrained model's: SentencePiece cuts the text, and a list of pieces gives the ids.

    As in Marian, a language code such as >>fr<< at the start of a line is a piece by itself.
    """

    word_by_word = False

    def __init__(self, proto: bytes, listed: Sequence[str]) -> None:
        super().__init__(proto)
        self.listed = tuple(listed)
        self._ids = {piece: index for index, piece in enumerate(listed) if index > UNK}

    def __len__(self) -> int:
        return len(self.listed)

    def encode(self, lines: Sequence[str], eos: bool = True) -> list[list[int]]:
        codes = [found[0] if (found := _LANGUAGE_CODE.match(line)) and found[0] in self._ids else "" for line in lines]
        texts = [line[len(code) :] for line, code in zip(lines, codes, strict=True)]
        cut = self._pieces.encode(texts, out_type=str, num_threads=_threads_for(lines))
        return [
            [self._ids.get(piece, UNK) for piece in [code] * bool(code) + pieces] + [EOS] * eos
            for code, pieces in zip(codes, cut, strict=True)
        ]

    def decode(self, ids: Sequence[int]) -> str:
        """UNK is left out. SentencePiece passes on a piece that only the other side knows."""
        return self._pieces.decode_pieces(self.pieces([each for each in ids if each > UNK])).replace("▁", " ")

    def pieces(self, ids: Sequence[int]) -> list[str]:
        return [self.listed[each] for each in ids]

    def id_of(self, piece: str) -> int:
        return self._ids.get(piece, UNK)

    def learned_pieces(self) -> dict[str, int]:
        return {piece: self._ids[piece] for piece in super().learned_pieces() if piece in self._ids}

    def with_symbols(self, symbols: Sequence[str]) -> Tokenizer:
        new = [symbol for symbol in symbols if symbol not in self._ids]
        return ListedTokenizer(super().with_symbols(symbols).proto, [*self.listed, *new])


def usable_cores() -> int:
    """SLURM may give a job 4 of a node's 256."""
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def _threads_for(lines: Sequence[str]) -> int:
    return min(usable_cores(), len(lines) // 64 + 1)


def _count_words(lines: Iterable[str]) -> dict[str, int]:
    """If there are too many, one in n of the words seen under n times stands for them all."""
    cut = (line[:_TRAINING_LINE_CHARACTERS].replace("\t", " ").replace("\n", " ").split(" ") for line in lines)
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
