import io
from itertools import chain
from random import Random

import numpy as np
import pyarrow as pa
import pytest
import sentencepiece
import torch
from support import EOS, SHAPE

from seqloom.batch import round_tokens
from seqloom.config import ModelConfig
from seqloom.data.encode import Encoder
from seqloom.data.tokenizers import SpecialIds, Tokenizer
from seqloom.data.tokenizers.subword import SubwordTokenizer
from seqloom.data.tokenizers.training import train_bpe
from seqloom.data.vocabulary import Vocabulary
from seqloom.inference.translator import Translator
from seqloom.tasks import TrainedModel, TranslationTask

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
    tokenizer = train_bpe(list(chain(*pairs[:200])), 400, ["<a,b>"])
    stock = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.proto)
    assert (stock.pad_id(), stock.bos_id(), stock.eos_id()) == (0, 1, 2)
    for text in awkward_lines(500):
        [ids] = tokenizer.encode([text])
        assert ids[-1] == EOS and min(ids[:-1]) > 3
        assert tokenizer.decode(ids) == stock.decode(stock.encode(text)) == text
        assert tokenizer.tokens_of(ids).count("<a,b>") == text.count("<a,b>")


def test_word_by_word_gives_the_pieces_of_whole_lines():
    lines = list(awkward_lines(3000))
    tokenizer = train_bpe(lines[:1500], 2000, ["<a,b>"])
    assert tokenizer.word_starts is not None
    assert tokenizer.encode_column(pa.array(lines)).to_pylist() == tokenizer.encode(lines)


@pytest.mark.parametrize(
    "lines",
    [["a", "b"], ["".join(map(chr, range(start, start + 20))) for start in range(0x4E00, 0x6000, 10)]],
    ids=["tiny corpus", "large alphabet"],
)
def test_vocab_size_is_an_upper_bound(lines):
    tokenizer = train_bpe(lines, 500)
    assert len(tokenizer) <= 500
    assert [tokenizer.decode(ids) for ids in tokenizer.encode(lines)] == lines
    assert train_bpe(lines, 500).proto == tokenizer.proto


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
    theirs, ours = sentencepiece.SentencePieceProcessor(model_file=str(path)), SubwordTokenizer.load_renumbered(path)
    special = sentencepiece.SentencePieceProcessor(model_proto=ours.proto)
    assert (special.pad_id(), special.bos_id(), special.eos_id(), special.unk_id()) == (0, 1, 2, 3)
    lines += ["<s> ten，😀"]
    for line, ids in zip(lines, ours.encode_column(pa.array(lines)).to_pylist(), strict=True):
        assert ours.tokens_of(ids[:-1]) == theirs.id_to_piece(theirs.encode(line))
        assert ours.decode(ids) == theirs.decode(theirs.encode(line))


class Digits(Tokenizer):
    """Digits are their own ids, so 0 is an ordinary token, and the special ones come last."""

    special = SpecialIds(pad=13, bos=12, eos=10, unk=11)

    def __len__(self):
        return 14

    def encode(self, lines, eos=True):
        return [[*map(int, line), *[self.special.eos] * eos] for line in lines]

    def decode(self, ids):
        return "".join(map(str, ids))

    tokens_of = id_of = with_symbols = files = None


def test_a_tokenizer_with_other_special_ids_trains_and_translates():
    sources = ["0", "10", "007", "305", "2", "40"]
    targets = [source[::-1] for source in sources]
    task, vocabulary = TranslationTask(ModelConfig(**SHAPE)), Vocabulary((Digits(),))
    pairs, model = Encoder(task, vocabulary, 8)(sources, targets).pairs, task.build_model(vocabulary, 8)
    batch = pairs.batch(np.arange(len(pairs)), vocabulary.start_id, round_tokens)
    optimizer = torch.optim.SGD(model.parameters(), 0.01, momentum=0.9)
    for _ in range(80):
        optimizer.zero_grad()
        model(batch).total.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
    assert Translator(TrainedModel(task, model.eval(), vocabulary, pairs.length_stats)).translate(sources) == targets
