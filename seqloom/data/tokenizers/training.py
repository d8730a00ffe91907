"""Trains a BPE tokenizer that gives back exactly the text it was given."""

import io
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import chain, count
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import sentencepiece

from seqloom.config.data import RESERVED_TOKENS
from seqloom.data.tokenizers.subword import SPECIAL_IDS, SubwordTokenizer

# SentencePiece writes a space as U+2581, so a real U+2581 is escaped, through the noncharacter U+FDD0.
_ESCAPES = {"2581": "FDD0 FDD1", "FDD0": "FDD0 FDD0"}
_MAX_LINE_CHARACTERS = 1000
_MAX_CHARACTERS = 2_000_000  # of distinct words. The trainer needs up to 300 bytes for each
_SMALL_ALPHABET = 200


def train_bpe(lines: Iterable[str], vocab_size: int, symbols: Sequence[str] = ()) -> SubwordTokenizer:
    """Learns at most `vocab_size` tokens. A character that has no token is spelled in bytes."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto

    words = _without_rare_characters(_count_words(lines), vocab_size - len(symbols))
    written = io.BytesIO()
    with TemporaryDirectory() as folder:
        escape = Path(folder, "escape.tsv")
        unescape = Path(folder, "unescape.tsv")
        escape.write_text("".join(f"{plain}\t{escaped}\n" for plain, escaped in _ESCAPES.items()))
        unescape.write_text("".join(f"{escaped}\t{plain}\n" for plain, escaped in _ESCAPES.items()))
        sentencepiece.SentencePieceTrainer.train(
            sentence_iterator=(f"{word}\t{frequency}" for word, frequency in words),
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
            pad_id=SPECIAL_IDS.pad,
            bos_id=SPECIAL_IDS.bos,
            eos_id=SPECIAL_IDS.eos,
            unk_id=SPECIAL_IDS.unk,
            minloglevel=2,
        )
    # Without the temporary paths, the same text always gives the same file.
    model = ModelProto.FromString(written.getvalue())
    model.normalizer_spec.ClearField("normalization_rule_tsv")
    model.denormalizer_spec.ClearField("normalization_rule_tsv")
    return SubwordTokenizer(model.SerializeToString())


def _count_words(lines: Iterable[str]) -> dict[str, int]:
    """Word frequencies. If there are too many words, one in n of those seen under n times stands for them all."""
    split = (line[:_MAX_LINE_CHARACTERS].replace("\t", " ").replace("\n", " ").split(" ") for line in lines)
    words = Counter(filter(None, chain.from_iterable(split)))
    frequencies = np.fromiter(words.values(), np.int64)
    sizes = np.fromiter(map(len, words), np.int64)
    n = next(n for n in count(1) if sizes @ np.minimum(frequencies / n, 1) <= _MAX_CHARACTERS)
    return {word: max(frequency, n) for index, (word, frequency) in enumerate(words.items()) if index % n < frequency}


def _without_rare_characters(words: dict[str, int], vocab_size: int) -> list[tuple[str, int]]:
    """Blanks the rarest characters of an alphabet that would leave the vocabulary no room for words."""
    characters = np.frombuffer("".join(words).encode("utf-32-le"), np.uint32)
    frequencies = np.bincount(characters, np.repeat(list(words.values()), list(map(len, words))))
    alphabet = np.flatnonzero(frequencies)
    free = vocab_size - RESERVED_TOKENS
    room = max(free // 2, min(free * 3 // 4, _SMALL_ALPHABET))  # a small alphabet is whole even in a small vocabulary
    rare = alphabet[np.argsort(-frequencies[alphabet], kind="stable")[room:]]
    blanks = dict.fromkeys(rare.tolist(), " ")
    return [(word.translate(blanks), frequency) for word, frequency in words.items()]
