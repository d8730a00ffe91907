"""The SentencePiece tokenizer."""

from collections.abc import Sequence
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece
from numpy.typing import NDArray

from seqloom.data.tokenizers.base import SpecialIds, Tokenizer
from seqloom.utils.cores import usable_cores
from seqloom.utils.files import reading
from seqloom.utils.iteration import chunked

MODEL_FILE = "tokenizer.model"
SPECIAL_IDS = SpecialIds(pad=0, bos=1, eos=2, unk=3)  # every stored SentencePiece model is numbered so
ESCAPED_SPACE_MARK = "\ufdd0\ufdd1"  # what the models trained here make of a real U+2581

_WORDS_PER_LINE = 32
_LINES_PER_THREAD = 64


class SubwordTokenizer(Tokenizer):
    special = SPECIAL_IDS

    def __init__(self, proto: bytes) -> None:
        self.proto = proto
        self._processor = sentencepiece.SentencePieceProcessor(model_proto=proto)

    @classmethod
    def load(cls, path: Path) -> Self:
        with reading(path, RuntimeError):
            return cls(path.read_bytes())

    @classmethod
    def load_renumbered(cls, path: Path) -> Self:
        """Loads a model from elsewhere, with its special tokens moved to our ids. It splits text as it did there."""
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        original = cls.load(path)
        processor = original._processor
        their_ids = SpecialIds(processor.pad_id(), processor.bos_id(), processor.eos_id(), processor.unk_id())
        if their_ids == SPECIAL_IDS:
            return original
        old = ModelProto.FromString(original.proto)
        new = ModelProto.FromString(original.proto)
        del new.pieces[:]
        taken = {piece.piece for piece in old.pieces}
        for role, our_id, their_id in zip(SpecialIds._fields, SPECIAL_IDS, their_ids, strict=True):
            if their_id >= 0:
                new.pieces.append(old.pieces[their_id])
            else:
                name = getattr(old.trainer_spec, f"{role}_piece")
                new.pieces.add(piece=f"<{name}>" if name in taken else name, type="CONTROL")
            setattr(new.trainer_spec, f"{role}_id", our_id)
            setattr(new.trainer_spec, f"{role}_piece", new.pieces[our_id].piece)
        new.pieces.extend(piece for index, piece in enumerate(old.pieces) if index not in their_ids)
        return cls(new.SerializeToString())

    def __len__(self) -> int:
        return int(self._processor.get_piece_size())

    def encode(self, lines: Sequence[str], eos: bool = True) -> list[list[int]]:
        return self._processor.encode(list(lines), add_eos=eos, num_threads=threads_for(lines))

    def encode_column(self, lines: pa.Array) -> pa.ListArray:
        """Where it is safe, each distinct word is tokenized once, however often it comes."""
        if self.word_starts is None:
            return super().encode_column(lines)
        words = pc.split_pattern(lines, " ")
        distinct = words.values.dictionary_encode()

        # SentencePiece is twice as fast on lines as on single words, and a token shows where a word begins.
        joined = [" ".join([*some, ""]) for some in chunked(distinct.dictionary.to_pylist(), _WORDS_PER_LINE)]
        ids = np.fromiter(chain.from_iterable(line[:-1] for line in self.encode(joined, eos=False)), np.int32)
        word_bounds = np.append(np.flatnonzero(self.word_starts[ids]), len(ids))
        ids_by_word = pa.ListArray.from_arrays(word_bounds, ids).take(distinct.indices)

        line_bounds = ids_by_word.offsets.take(words.offsets).to_numpy()
        with_eos = np.insert(ids_by_word.values.to_numpy(), line_bounds[1:], self.special.eos)
        return pa.ListArray.from_arrays(line_bounds + np.arange(len(line_bounds), dtype=np.int32), with_eos)

    def decode(self, ids: Sequence[int]) -> str:
        return self._processor.decode(list(ids))

    def tokens_of(self, ids: Sequence[int]) -> list[str]:
        return self._processor.id_to_piece(list(ids))

    def id_of(self, token: str) -> int:
        return self._processor.piece_to_id(token)

    def subwords(self) -> dict[str, int]:
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        pieces = enumerate(ModelProto.FromString(self.proto).pieces)
        return {piece.piece: index for index, piece in pieces if piece.type == piece.NORMAL}

    def with_symbols(self, symbols: Sequence[str]) -> "SubwordTokenizer":
        from sentencepiece.sentencepiece_model_pb2 import ModelProto

        model = ModelProto.FromString(self.proto)
        known = {piece.piece: piece for piece in model.pieces}
        for symbol in symbols:
            piece = known.get(symbol) or model.pieces.add(piece=symbol)
            piece.type = "USER_DEFINED"
        return SubwordTokenizer(model.SerializeToString())

    @property
    def files(self) -> dict[str, bytes]:
        return {MODEL_FILE: self.proto}

    @cached_property
    def word_starts(self) -> NDArray[np.bool_] | None:
        is_trained_here = self._processor.normalize("▁").endswith(ESCAPED_SPACE_MARK)
        if self.token_list or not is_trained_here:
            return None
        return np.array([token.startswith("▁") for token in self.tokens_of(range(len(self)))])


def threads_for(lines: Sequence[str]) -> int:
    return min(usable_cores(), len(lines) // _LINES_PER_THREAD + 1)
