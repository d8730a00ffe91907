import io
from itertools import chain
from random import Random

import pyarrow as pa
import pytest
import sentencepiece

from seqloom.batch import EOS
from seqloom.data.reader import ids_of
from seqloom.data.tokenizer import Tokenizer

AWKWARD = [
    *"  \t，？！ｆﬁ①é\u0301😀▁⁇▅\u00a0\u200b\x85\ufdd0\ufdd1\ufffd",
    "</s>",
    "<unk>",
    "<0x41>",
    "一",
    "two",
    "<a,b>",
]


def awkward_lines(count):
    random = Random(0)
    for _ in range(count):
        parts = [*random.choices(AWKWARD, k=6), chr(random.randrange(1, 0xD800))]
        yield "".join(random.sample(parts, len(parts)))


def test_the_tokenizer_loses_no_character(pairs):
    tokenizer = Tokenizer.train(list(chain(*pairs[:200])), 400, ["<a,b>"])
    stock = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.proto)
    assert (stock.pad_id(), stock.bos_id(), stock.eos_id()) == (0, 1, 2)
    for text in awkward_lines(500):
        [ids] = tokenizer.encode([text])
        assert ids[-1] == EOS and min(ids[:-1]) > 3
        assert tokenizer.decode(ids) == stock.decode(stock.encode(text)) == text
        assert tokenizer.pieces(ids).count("<a,b>") == text.count("<a,b>")


def test_word_by_word_gives_the_pieces_of_whole_lines():
    lines = list(awkward_lines(3000))
    tokenizer = Tokenizer.train(lines[:1500], 2000, ["<a,b>"])
    assert tokenizer.word_by_word
    assert ids_of(pa.array(lines), tokenizer).to_pylist() == tokenizer.encode(lines)


@pytest.mark.parametrize(
    "lines",
    [["a", "b"], ["".join(map(chr, range(start, start + 20))) for start in range(0x4E00, 0x6000, 10)]],
    ids=["tiny corpus", "large alphabet"],
)
def test_vocab_size_is_an_upper_bound(lines):
    tokenizer = Tokenizer.train(lines, 500)
    assert len(tokenizer) <= 500
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(lines)] == lines
    assert Tokenizer.train(lines, 500).proto == tokenizer.proto


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"model_type": "bpe", "split_by_whitespace": False},
        {"pad_id": 0, "eos_id": 1, "unk_id": 2, "bos_id": -1, "byte_fallback": True, "user_defined_symbols": ["<s>"]},
    ],
    ids=["defaults", "across words", "as in T5"],
)
def test_a_model_from_elsewhere_cuts_text_as_it_did_there(tmp_path, pairs, options):
    lines, written = list(chain(*pairs[:300])), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines),
        model_writer=written,
        vocab_size=400,
        hard_vocab_limit=False,
        minloglevel=2,
        **options,
    )
    (path := tmp_path / "own.model").write_bytes(written.getvalue())
    theirs, ours = sentencepiece.SentencePieceProcessor(model_file=str(path)), Tokenizer.adopt(path)
    special = sentencepiece.SentencePieceProcessor(model_proto=ours.proto)
    assert (special.pad_id(), special.bos_id(), special.eos_id(), special.unk_id()) == (0, 1, 2, 3)
    lines += ["<s> ten，😀"]
    for line, ids in zip(lines, ids_of(pa.array(lines), ours).to_pylist(), strict=True):
        assert ours.pieces(ids[:-1]) == theirs.id_to_piece(theirs.encode(line))
        assert ours.decode(ids) == theirs.decode(theirs.encode(line))
