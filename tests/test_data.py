import re
from itertools import chain, islice, pairwise
from random import Random

import numpy as np
import pytest
import sentencepiece
from support import files, write_corpus

from seqloom import SeqloomError
from seqloom.batch import EOS, PAD
from seqloom.config import load_config
from seqloom.data import plan
from seqloom.data.loader import load_updates, prefetch
from seqloom.data.prepare import prepare_store, prepare_tokenizer
from seqloom.data.survey import survey
from seqloom.data.synthetic import chinese, english
from seqloom.data.text import read_lines
from seqloom.data.tokenizer import Tokenizer


def prepare(folder, pairs, *overrides):
    config = load_config("tiny", [*files("train", *write_corpus(folder / "text", pairs)), *overrides]).data
    corpus = survey(config)
    tokenizer = prepare_tokenizer(corpus, config, folder / "cache")
    return corpus, tokenizer, prepare_store(corpus, tokenizer, config, folder / "cache")


def sentences(ids, lengths):
    parts = np.split(ids.numpy(), np.cumsum(lengths)[:-1])
    return [tuple(part.tolist()) for part in parts if part[0] != PAD]


def pairs_in(batch):
    sides = sentences(batch.source.ids, batch.source.lengths), sentences(batch.labels, batch.target.lengths)
    return list(zip(*sides, strict=True))


@pytest.fixture(scope="module")
def store(pairs, tmp_path_factory):
    return prepare(tmp_path_factory.mktemp("store"), pairs[:700])[2]


@pytest.mark.parametrize(
    "saved", ["a b\n\nc\n", "\ufeffa b\r\n\r\nc\r\n", "a b\r\r\n\r\r\nc", "a b \n \t\n c\n", "a b\n\n\ufeffc\n"]
)
def test_lines_read_the_same_however_they_were_saved(tmp_path, saved):
    (path := tmp_path / "x [1] 数据.en").write_bytes(saved.encode())
    assert list(read_lines(path)) == ["a b", "", "c"]


def test_only_lf_ends_a_line(tmp_path):
    line = "a\rb\x85c\u2028d\te\x0cf"
    (path := tmp_path / "text").write_bytes(f"{line}\n".encode())
    assert list(read_lines(path)) == [line]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a\ncafé\n".encode("latin-1"), "line 2: not UTF-8"),
        ("a\n".encode("utf-16"), "line 1: not UTF-8"),
        ("a\n".encode("utf-16-le"), "line 1: holds a NUL byte"),
        (b"a\n" + b"b" * 2**21, "line 2: longer than 1 MB"),
        (b"a\rb\rc\r", "line 1: lines end with CR alone"),
    ],
    ids=["latin-1", "utf-16", "utf-16-le", "long", "cr"],
)
def test_unreadable_text_is_refused_with_its_line(tmp_path, content, message):
    (path := tmp_path / "text").write_bytes(content)
    with pytest.raises(SeqloomError, match=re.escape(f"{path}, {message}")):
        list(read_lines(path))


def test_blank_lines_at_the_end_change_nothing(tmp_path, pairs):
    paths = write_corpus(tmp_path / "text", pairs[:50])
    config = load_config("tiny", files("train", *paths)).data
    clean = survey(config)
    for path, ending in zip(paths, (b"\n", b"\n \n\n"), strict=True):
        path.write_bytes(path.read_bytes() + ending)
    assert survey(config) == clean


def test_the_tokenizer_loses_no_character(pairs):
    tokenizer = Tokenizer.train(list(chain(*pairs[:200])), 400)
    stock = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.proto)
    assert (stock.pad_id(), stock.bos_id(), stock.eos_id()) == (0, 1, 2)
    random = Random(0)
    awkward = [*" \t，？！ｆﬁ①é\u0301😀▁⁇▅\u00a0\u200b\x85\ufdd0\ufdd1\ufffd", "</s>", "<unk>", "<0x41>", "一", "two"]
    for _ in range(500):
        parts = [*random.choices(awkward, k=6), chr(random.randrange(1, 0xD800))]
        text = "".join(random.sample(parts, len(parts)))
        [ids] = tokenizer.encode([text])
        assert ids[-1] == EOS and min(ids[:-1]) > 3
        assert tokenizer.decode(ids) == stock.decode(stock.encode(text)) == text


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


def test_every_pair_is_stored_held_out_or_counted(tmp_path, pairs):
    good = pairs[:200] * 2
    corpus, tokenizer, store = prepare(tmp_path, [("", "空"), *good, ("long", "一 " * 300), ("lone", "")])
    assert len(corpus.valid) == 10
    assert store.dropped == {"empty": 2, "too_long": 1, "held_out": 20}
    stored = [tuple(map(tokenizer.decode, pair)) for pair in pairs_in(store.batch(np.arange(len(store)), 64))]
    assert stored == [pair for pair in good if pair not in corpus.valid]


def test_the_cache_follows_content_and_settings(tmp_path, pairs):
    def folder(*arguments):
        return prepare(tmp_path, *arguments)[2].folder

    first = folder(pairs[:100])
    assert folder([(f"{source} \r", target) for source, target in pairs[:100]]) == first
    others = (
        folder(pairs[1:101]),
        folder(pairs[:100], "data.max_length=9"),
        folder(pairs[:100], "data.vocab_size=300"),
    )
    assert len({first, *others}) == 4


def test_a_corpus_that_would_mostly_be_dropped_is_refused(tmp_path, pairs):
    with pytest.raises(SeqloomError, match=r"longer than data\.max_length"):
        prepare(tmp_path, pairs[:100], "data.max_length=3")


@pytest.mark.parametrize("size", [1, 7, 64, 301])
def test_each_epoch_has_every_pair_once_from_any_resume_point(size, monkeypatch):
    monkeypatch.setattr(plan, "BLOCK_PAIRS", 8)
    monkeypatch.setattr(plan, "WINDOW_BLOCKS", 4)

    def stream(cursor, seed=1):
        return list(islice(chain.from_iterable(plan.shuffled(size, seed, cursor)), 3 * size - cursor))

    whole = stream(0)
    epochs = [tuple(whole[start : start + size]) for start in range(0, 3 * size, size)]
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    assert size == 1 or (len(set(epochs)) == 3 and stream(0, seed=2) != whole)
    for cursor in Random(0).choices(range(3 * size), k=20):
        assert stream(cursor) == whole[cursor:]


@pytest.mark.parametrize("batch_tokens", [1, 300, 20_000])
def test_an_update_is_the_next_tokens_of_the_stream(store, batch_tokens):
    updates = list(islice(plan.updates(store, batch_tokens, 1, 0), 40))
    taken = np.concatenate(updates).tolist()
    assert taken == list(islice(chain.from_iterable(plan.shuffled(len(store), 1, 0)), len(taken)))
    for update, following in pairwise(updates):
        tokens = store.lengths(update)[:, 1].sum()
        assert tokens <= batch_tokens or len(update) == 1
        assert tokens + store.lengths(following)[0, 1] > batch_tokens


def test_micro_batches_share_the_work_within_their_limit():
    random = np.random.default_rng(0)
    for _ in range(200):
        lengths = random.integers(2, 60, (random.integers(1, 200), 2))
        ranks, limit = int(random.integers(1, 9)), int(random.integers(30, 3000))
        parts = plan.micro_batches(lengths, ranks, limit)
        work = [lengths[part].sum() for part in parts]
        assert len(parts) % ranks == 0
        assert sorted(np.concatenate(parts)) == list(range(len(lengths)))
        assert all(tokens <= limit or len(part) == 1 for tokens, part in zip(work, parts, strict=True))
        assert max(work) - min(work) <= 2 * lengths.sum(1).max()


@pytest.mark.parametrize(("shares", "micro_tokens"), [(1, 50), (3, 70), (64, 1000)])
def test_an_update_is_the_same_on_any_layout(store, shares, micro_tokens):
    def first_updates(shares, micro_tokens):
        options = {"batch_tokens": 200, "micro_tokens": micro_tokens, "seed": 1, "cursor": 650, "shares": shares}
        loaders = [load_updates(store, share=share, **options) for share in range(shares)]
        for parts in islice(zip(*loaders, strict=True), 4):
            assert len({len(part.batches) for part in parts}) == 1
            found = sorted(pair for part in parts for batch in part.batches.values() for pair in pairs_in(batch))
            assert parts[0].tokens == sum(len(target) for _, target in found)
            yield found

    assert list(first_updates(shares, micro_tokens)) == list(first_updates(1, 10_000))


def test_prefetching_keeps_the_order_and_passes_errors_on():
    items = prefetch(1 / number for number in (4, 2, 0))
    assert [next(items), next(items)] == [0.25, 0.5]
    with pytest.raises(ZeroDivisionError):
        next(items)


@pytest.mark.parametrize(
    ("number", "words", "characters"),
    [
        (0, "zero", "零"),
        (12, "twelve", "十二"),
        (110, "one hundred and ten", "一百一十"),
        (305, "three hundred and five", "三百零五"),
        (4012, "four thousand and twelve", "四千零一十二"),
        (9640, "nine thousand six hundred and forty", "九千六百四十"),
    ],
)
def test_the_synthetic_corpus_spells_numbers_rightly(number, words, characters):
    assert (english(number), chinese(number)) == (words, characters)
