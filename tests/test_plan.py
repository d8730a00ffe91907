"""The order of the pairs: the same from any resume point and on any layout, from a store or a stream."""

from collections import Counter
from functools import partial
from itertools import chain, islice, pairwise
from random import Random

import numpy as np
import pytest
from support import BOS, PAD, prepared, texts_of, write_corpus

from seqloom import SeqloomError
from seqloom.batch import fix_shape, round_tokens, tensors_of
from seqloom.data import plan, stream
from seqloom.data.loader import load_updates
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position, Window
from seqloom.data.sources.synthetic import chinese, english
from seqloom.utils.iteration import prefetch


def collate(pairs, rows, fill=round_tokens):
    return pairs.batch(rows, BOS, fill)


def sentences(ids, lengths):
    parts = np.split(ids.numpy(), np.cumsum(lengths)[:-1])
    return [tuple(part.tolist()) for part in parts if part[0] != PAD]


def pairs_in(batch):
    sides = sentences(batch.source.ids, batch.source.lengths), sentences(batch.labels, batch.target.lengths)
    return list(zip(*sides, strict=True))


def first_pairs(data, count):
    each = (texts_of(window.pairs.take(window.rows), data.vocabulary) for window in data.data.windows(1, Position()))
    return list(islice(chain.from_iterable(each), count))


def loaded(data, position, shares=1, micro_tokens=10_000):
    """Each update's pairs, put together from all shares, and the position after it."""
    options = {"batch_tokens": 150, "micro_tokens": micro_tokens, "ranks": shares}
    loaders = [load_updates(data.windows(1, position), collate, rank=share, **options) for share in range(shares)]
    for parts in zip(*loaders, strict=True):
        assert len({len(part.batches) for part in parts}) == 1
        found = sorted(pair for part in parts for batch in part.batches.values() for pair in pairs_in(batch))
        assert parts[0].tokens == sum(len(target) for _, target in found) <= 150
        yield found, parts[0].position


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    for name, size in (("BLOCK_PAIRS", 8), ("WINDOW_BLOCKS", 8), ("MIX_PAIRS", 40)):
        monkeypatch.setattr(plan, name, size)
    monkeypatch.setattr(stream, "WINDOW_PAIRS", 40)


@pytest.fixture
def two_corpora(tmp_path, pairs):
    """Of 120 pairs in three shards, and of 30. Each has a pair to drop."""
    for number, part in enumerate([pairs[:7], [*pairs[7:90], ("", "空")], pairs[90:120]]):
        write_corpus(tmp_path / f"large-{number}", part)
    write_corpus(tmp_path / "little", [("lone", ""), *pairs[120:150]])
    large, little = (
        {"source": tmp_path / f"{stem}.en", "target": tmp_path / f"{stem}.zh"} for stem in ("large-*", "little")
    )
    return {"train": {"large": large, "little": little | {"prefix": "<little>"}}, "valid": little}


@pytest.mark.parametrize("size", [1, 2, 1000, 2**20])
def test_a_permutation_sorts_the_generators_words(size):
    for seed in (0, 19):  # with the last, two of 2**20 words differ only in their low bits
        words = np.random.PCG64([seed, 0]).random_raw(size)
        assert np.array_equal(plan.permutation(size, seed, 0), np.argsort(words, kind="stable"))


@pytest.mark.parametrize("size", [1, 7, 64, 301])
def test_each_epoch_has_every_pair_once_from_any_resume_point(size):
    def order(cursor, seed=1):
        return list(islice(chain.from_iterable(plan.shuffled(size, [seed], cursor)), 3 * size - cursor))

    whole = order(0)
    epochs = [tuple(whole[start : start + size]) for start in range(0, 3 * size, size)]
    assert all(sorted(epoch) == list(range(size)) for epoch in epochs)
    assert size == 1 or (len(set(epochs)) == 3 and order(0, seed=2) != whole)
    for cursor in Random(0).choices(range(3 * size), k=20):
        assert order(cursor) == whole[cursor:]


@pytest.mark.parametrize("mode", ["data.stream=false", "data.stream=true", "data.subword_sampling=0.3"])
def test_unweighted_corpora_give_each_pair_once_an_epoch(tmp_path, two_corpora, pairs, mode):
    found = first_pairs(prepared(tmp_path, two_corpora, mode), 450)
    epochs = [tuple(found[start : start + 150]) for start in (0, 150, 300)]
    expected = [*pairs[:120], *((f"<little> {source}", target) for source, target in pairs[120:150])]
    assert all(sorted(epoch) == sorted(expected) for epoch in epochs) and len(set(epochs)) == 3


@pytest.mark.parametrize(
    ("overrides", "share"),
    [
        (["data.train.little.weight=3"], 3 / 4),
        (["data.train.little.weight=3", "data.stream=true"], 3 / 4),
        (["data.temperature=2"], 1 / 3),
        (["data.temperature=1", "data.train.little.weight=4"], 1 / 2),
    ],
)
def test_corpora_are_mixed_in_their_shares_and_each_is_read_evenly(tmp_path, two_corpora, overrides, share):
    counts = Counter(source for source, _ in first_pairs(prepared(tmp_path, two_corpora, *overrides), 2000))
    little = [count for source, count in counts.items() if source.startswith("<little> ")]
    assert sum(little) / 2000 == pytest.approx(share, abs=0.015)
    assert len(counts) == 150 and max(little) - min(little) <= 2


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("more", ["seed=1", "data.train.little.weight=2", "data.subword_sampling=0.3"])
def test_updates_are_the_same_from_any_resume_point_on_any_layout(tmp_path, two_corpora, streamed, more):
    data, random = prepared(tmp_path, two_corpora, f"data.stream={streamed}", more).data, Random(0)
    whole = list(islice(loaded(data, Position()), 30))
    assert whole[-1][1].cursor > 300
    for done in range(1, 27):
        layout = random.choice([(1, 50), (2, 1000), (3, 70), (1, 1000) if streamed else (64, 1000)])
        assert list(islice(loaded(data, whole[done - 1][1], *layout), 4)) == whole[done : done + 4]


def test_a_stream_counts_what_it_drops_and_finds_uneven_files_at_a_shards_end(tmp_path, two_corpora):
    data = prepared(tmp_path, two_corpora, "data.stream=true").data
    epoch = next(window.end for window in data.windows(1, Position()) if window.end.cursor == 150)
    assert data.progress(epoch)["data/dropped_empty"] == 2
    assert not list(tmp_path.glob("cache/store-*"))
    with (tmp_path / "large-1.zh").open("a") as file:
        file.write("one more")
    with pytest.raises(SeqloomError, match=r"large-1\.en has 84 and .* has 85"):
        list(islice(data.windows(1, Position()), 10))


@pytest.mark.parametrize("vocabulary", ["joint", "separate"])
def test_subword_sampling_varies_the_pieces_within_the_length_limit(tmp_path, two_corpora, vocabulary):
    def epochs(rate):
        settings = [f"data.subword_sampling={rate}", f"data.vocabulary={vocabulary}", "data.max_length=14"]
        data = prepared(tmp_path, two_corpora, *settings)
        parts = [window.pairs.take(window.rows) for window in islice(data.data.windows(1, Position()), 12)]
        return parts[0].join(parts), data.vocabulary

    (plain, pieces), (sampled, _) = epochs(0), epochs(0.3)
    assert texts_of(sampled, pieces) == texts_of(plain, pieces)
    assert sampled.lengths.max() == 14 and all(sampled.lengths.sum(0) > 1.1 * plain.lengths.sum(0))
    forms = [len(set(pairs_in(each.batch(np.arange(len(each)), BOS)))) for each in (plain, sampled)]
    assert forms[1] > 2 * forms[0]
    assert (sampled.tokens == pieces.source.id_of("<little>")).sum() == (
        plain.tokens == pieces.source.id_of("<little>")
    ).sum()


@pytest.mark.parametrize("batch_tokens", [1, 300, 20_000])
def test_an_update_is_the_next_tokens_of_the_stream(tmp_path, two_corpora, batch_tokens):
    store = prepared(tmp_path, two_corpora).store
    updates = list(islice(plan.updates(store.windows(1, Position()), batch_tokens), 200 if batch_tokens < 1000 else 3))
    taken = np.concatenate([update.rows for update in updates]).tolist()
    assert taken == list(islice(chain.from_iterable(plan.shuffled(len(store), [1], 0)), len(taken)))
    for update, following in pairwise(updates):
        tokens = store.pairs.lengths[update.rows, 1].sum()
        assert tokens <= batch_tokens or len(update) == 1
        assert tokens + following.lengths[0, 1] > batch_tokens and following.first == update.end.cursor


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


@pytest.mark.parametrize(("batch_tokens", "ranks"), [(25_000, 1), (25_000, 8), (4096, 1)])
def test_fixed_shapes_are_few_and_full(batch_tokens, ranks):
    """On sentences as long as those of the news."""
    random = np.random.default_rng(0)
    lengths = (random.gamma(3, 9, (30_000, 1)) * random.normal(1, 0.12, (30_000, 2))).clip(2, 256).astype(int)
    pairs = Pairs.of(np.full(lengths.sum(), 5), lengths)
    windows = (Window.of(pairs, random.permutation(len(pairs)), 0) for _ in range(20))
    options = {"batch_tokens": batch_tokens, "micro_tokens": 10**6, "rank": ranks - 1, "ranks": ranks}
    updates = islice(load_updates(windows, partial(collate, fill=fix_shape), **options), 300)
    batches = [batch for update in updates for batch in update.batches.values()]
    sides = [side for batch in batches for side in (batch.source, batch.target)]
    assert sum(int(side.ids.count_nonzero()) for side in sides) > 0.97 * sum(len(side.ids) for side in sides)
    assert all(0 < side.lengths.min() <= side.lengths.max() <= side.length_bound == 256 for side in sides)
    assert len({tuple(map(len, tensors_of(batch))) for batch in batches}) <= 30
