"""Makes the tokenizer and the store once, and finds them again by content and settings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from time import monotonic
from typing import NamedTuple

import numpy as np

from seqloom.config import DataConfig
from seqloom.data.cache import cache_entry, making
from seqloom.data.duplicates import find_duplicates
from seqloom.data.encode import Encoded, Encoder, check_dropped
from seqloom.data.plan import TrainingData, quotas_of
from seqloom.data.prefixes import with_prefix
from seqloom.data.sampling import SubwordSampling
from seqloom.data.scan import check_labels
from seqloom.data.sources import Chunk, in_chunks
from seqloom.data.sources.corpus import CHUNK_PAIRS
from seqloom.data.store import SUMMARY, Store, StoreWriter, Tally, is_whole, read_tallies
from seqloom.data.stream import Stream
from seqloom.data.survey import Survey
from seqloom.data.tokenizers import Tokenizer
from seqloom.data.tokenizers.subword import MODEL_FILE, SubwordTokenizer
from seqloom.data.tokenizers.training import train_bpe
from seqloom.data.vocabulary import Vocabulary
from seqloom.utils.console import counting, say
from seqloom.utils.errors import SeqloomError
from seqloom.utils.files import atomically
from seqloom.utils.iteration import parallel_map

COMMIT_SECONDS = 1.0
_WORK_PER_CHECK = 10  # tokenizing goes on for this many times as long as checking the files took
_COVERAGE_SAMPLE_PAIRS = 2000
_MAX_UNKNOWN_SHARE = 0.2


@dataclass(frozen=True)
class Prepared:
    """A run's vocabulary, and its training data as ids."""

    vocabulary: Vocabulary
    data: TrainingData
    store: Store | None  # None for a stream
    tallies: list[Tally]  # of a stream, those of its sample


class _Progress(NamedTuple):
    """How far tokenizing has come."""

    corpus: int = 0
    shard: int = 0
    row: int = 0  # of that shard
    read: int = 0  # rows of all corpora


def prepare(survey: Survey, config: DataConfig, cache: Path, vocabulary: Vocabulary | None = None) -> Prepared:
    """Tokenizes the corpora. `vocabulary` is that of the model that training goes on from, if any."""
    survey.save()
    vocabulary = replace(vocabulary or prepare_vocabulary(survey, config, cache), prefixes=config.prefixes)
    check_labels(survey.labels | survey.valid_labels, vocabulary.labels)
    _check_coverage(survey, vocabulary)
    encoders = [
        Encoder(
            task=survey.task,
            vocabulary=vocabulary,
            max_length=config.max_length,
            prefix=corpus.prefix,
            max_ratio=config.ratio_limit,
            usual_ratio=stats.usual_ratio,
            held_out=survey.held_out,
        )
        for corpus, stats in zip(survey.corpora, survey.stats, strict=True)
    ]
    data: TrainingData
    if config.stream:
        store = None
        data, tallies = _open_stream(survey, config, encoders)
    else:
        data = store = _prepare_store(survey, config, encoders, cache)
        tallies = store.tallies
    if config.subword_sampling:
        data = SubwordSampling(data, vocabulary, config.subword_sampling, config.max_length)
    return Prepared(vocabulary=vocabulary, data=data, store=store, tallies=tallies)


def prepare_vocabulary(survey: Survey, config: DataConfig, cache: Path) -> Vocabulary:
    tokenizers = [_load_own_tokenizer(path, config.symbols) for path in config.tokenizer_files]
    text_sides = list(survey.task.text_sides)
    if not tokenizers and text_sides:
        groups = [text_sides] if config.vocabulary == "joint" else [[side] for side in text_sides]
        tokenizers = [_train_tokenizer(survey, config, sides, cache) for sides in groups]
    return Vocabulary(tuple(tokenizers), labels=tuple(sorted(survey.labels)))


def mixing_shares(survey: Survey, config: DataConfig, sizes: Sequence[int]) -> list[float] | None:
    """Each corpus's share of the pairs, or None if they are simply read together."""
    weights = [corpus.weight for corpus in survey.corpora]
    if len(sizes) == 1 or not (config.temperature or any(weights)):
        return None
    power = 1 / config.temperature if config.temperature else 0
    raw = [(weight or 1) * (size / max(*sizes, 1)) ** power for weight, size in zip(weights, sizes, strict=True)]
    return [each / (sum(raw) or 1) for each in raw]


def _load_own_tokenizer(path: Path, symbols: Sequence[str]) -> Tokenizer:
    tokenizer = SubwordTokenizer.load_renumbered(path)
    for symbol in symbols:
        symbol_id = tokenizer.id_of(symbol)
        if symbol_id == tokenizer.special.unk or symbol_id not in tokenizer.encode([symbol])[0]:
            raise SeqloomError(f"data.symbols: {path} does not keep {symbol} whole")
    return tokenizer


def _check_coverage(survey: Survey, vocabulary: Vocabulary) -> None:
    """A tokenizer from elsewhere may lack this text's script, and training on UNK would look like success."""
    for (corpus, sample), side in product(zip(survey.corpora, survey.samples, strict=True), survey.task.text_sides):
        tokenizer = getattr(vocabulary, side)
        counts = Counter("".join(sample[side][:_COVERAGE_SAMPLE_PAIRS].to_pylist()))
        characters = [character for character, _ in counts.most_common()]
        encoded = zip(characters, tokenizer.encode(characters), strict=True)
        unknown = [character for character, ids in encoded if tokenizer.special.unk in ids]
        lacking = sum(counts[character] for character in unknown)
        text = (
            f"{corpus.key}: the tokenizer lacks {lacking:,} of {counts.total():,} {side} characters, such as "
            f"{' '.join(unknown[:10])}. With model.init, data.symbols adds them"
        )
        if lacking > _MAX_UNKNOWN_SHARE * counts.total():
            raise SeqloomError(text)
        if unknown:
            say(f"warning: {text}")


def _train_tokenizer(survey: Survey, config: DataConfig, sides: list[str], cache: Path) -> Tokenizer:
    """Trains on a sample in which each corpus has the share that it will have of training."""
    sizes = [stats.read for stats in survey.stats]
    quotas = quotas_of(mixing_shares(survey, config, sizes) or sizes, sum(map(len, survey.samples)))
    digests = [stats.digest for stats in survey.stats]
    settings = sides, quotas, config.prefixes, config.vocab_size, config.reserved
    path = cache_entry(cache, "tokenizer", digests, survey.held_out, settings) / MODEL_FILE
    with making(path) as is_needed:
        if is_needed:
            say(f"Training the {' and '.join(sides)} tokenizer")
            lines = _sample_lines(survey, quotas, sides)
            with atomically(path) as scratch:
                scratch.write_bytes(train_bpe(lines, config.vocab_size, config.reserved).proto)
    return SubwordTokenizer.load(path)


def _sample_lines(survey: Survey, quotas: list[int], sides: list[str]) -> Iterator[str]:
    for corpus, sample, quota in zip(survey.corpora, survey.samples, quotas, strict=True):
        for start in range(0, quota, CHUNK_PAIRS):
            part = sample.take(np.arange(start, min(quota, start + CHUNK_PAIRS)) % len(sample))
            part = part.filter(~survey.held_out.covers(part["source"], part["target"]))
            for side in sides:
                prefix = corpus.prefix if side == "source" else ""
                yield from (with_prefix(prefix, line) for line in part[side].to_pylist())


def _open_stream(survey: Survey, config: DataConfig, encoders: list[Encoder]) -> tuple[Stream, list[Tally]]:
    tallies = []
    for encoder, sample, stats in zip(encoders, survey.samples, survey.stats, strict=True):
        encoded = encoder(sample["source"].to_pylist(), sample["target"].to_pylist())
        dropped = Counter({reason: len(rows) for reason, rows in encoded.dropped.items()})
        tallies.append(Tally(len(encoded.pairs), dict(dropped + Counter(empty=stats.blank))))
    _check_tallies(survey, tallies)
    return Stream(survey.corpora, encoders, mixing_shares(survey, config, [1] * len(encoders))), tallies


def _prepare_store(survey: Survey, config: DataConfig, encoders: list[Encoder], cache: Path) -> Store:
    vocabulary = encoders[0].vocabulary
    contents = [(stats.digest, stats.layout) for stats in survey.stats]
    filters = [(each.prefix, each.max_length, each.max_ratio, each.usual_ratio) for each in encoders]
    encoding = survey.task.cache_key, vocabulary.files, vocabulary.labels
    folder = cache_entry(cache, "store", contents, filters, survey.held_out, config.deduplicate, encoding)
    if (folder / SUMMARY).exists() and not is_whole(folder):
        say(f"{folder} is damaged, so the corpus is tokenized again")
        (folder / SUMMARY).unlink(missing_ok=True)
    with making(folder / SUMMARY) as is_needed:
        if is_needed:
            with StoreWriter(folder, len(encoders), survey.task.token_dtype(vocabulary)) as writer:
                _write_store(writer, survey, encoders, config.deduplicate)
    tallies = read_tallies(folder)
    _check_tallies(survey, tallies)
    return Store(folder, mixing_shares(survey, config, [tally.kept for tally in tallies]))


def _check_tallies(survey: Survey, tallies: list[Tally]) -> None:
    for corpus, stats, tally in zip(survey.corpora, survey.stats, tallies, strict=True):
        check_dropped(f"{corpus.key}: {corpus}", tally.kept, tally.dropped, tally.places(stats.shards))


def _write_store(writer: StoreWriter, survey: Survey, encoders: list[Encoder], deduplicate: bool) -> None:
    total = sum(stats.read for stats in survey.stats)
    is_duplicate = find_duplicates(survey.corpora, total, writer.folder / "repeated.bin") if deduplicate else None
    start = _Progress(*writer.progress)
    if start.read:
        say(f"Going on with {writer.folder} after {start.read:,} pairs")

    def encode(item: tuple[_Progress, Chunk]) -> tuple[_Progress, Chunk, Encoded]:
        after, chunk = item
        duplicates = None if is_duplicate is None else is_duplicate[after.read - len(chunk) : after.read]
        return after, chunk, encoders[after.corpus](chunk.sources, chunk.targets, duplicates)

    with counting("Tokenizing", "pairs", total, start.read) as advance:
        next_commit = monotonic() + COMMIT_SECONDS
        for after, chunk, encoded in parallel_map(encode, _chunks_after(survey, start)):
            writer.add(after.corpus, encoded.pairs)
            for reason, rows in encoded.dropped.items():
                writer.tallies[after.corpus].drop(reason, after.shard, [chunk.lines[row] for row in rows])
            now = monotonic()
            if now >= next_commit:
                survey.check_unchanged()  # which takes long with a file for each image
                next_commit = now + _WORK_PER_CHECK * (monotonic() - now) + COMMIT_SECONDS
                writer.commit(after)
            advance(len(chunk))
    survey.check_unchanged()
    writer.finish()


def _chunks_after(survey: Survey, start: _Progress) -> Iterator[tuple[_Progress, Chunk]]:
    """The chunks from `start` on, each with the progress after it."""
    read = start.read
    for corpus_index, corpus in enumerate(survey.corpora):
        for shard_index, shard in enumerate(corpus.shards):
            if (corpus_index, shard_index) < (start.corpus, start.shard):
                continue
            row = start.row if (corpus_index, shard_index) == (start.corpus, start.shard) else 0
            for chunk in in_chunks(islice(shard.rows(), row, None)):
                row += len(chunk)
                read += len(chunk)
                yield _Progress(corpus=corpus_index, shard=shard_index, row=row, read=read), chunk
