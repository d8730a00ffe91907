"""Makes the tokenizer and the store once, and finds them again by content and settings."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice, product
from pathlib import Path
from time import monotonic

import numpy as np

from seqloom.batch import UNK
from seqloom.config import DataConfig
from seqloom.console import counting, say
from seqloom.data.cache import entry, making
from seqloom.data.duplicates import find_repeats
from seqloom.data.encode import Encoded, Encoder, check_losses, on_all_cores
from seqloom.data.plan import TrainingData, quotas_of
from seqloom.data.sampling import Sampled
from seqloom.data.sources import Chunk, in_chunks
from seqloom.data.sources.corpus import CHUNK_PAIRS
from seqloom.data.store import SUMMARY, Store, StoreWriter, Tally, is_whole, read_tallies
from seqloom.data.stream import Stream
from seqloom.data.survey import Survey, check_labels
from seqloom.data.tokenizer import Tokenizer
from seqloom.data.vocabulary import TOKENIZER, Vocabulary, prefixed
from seqloom.errors import SeqloomError
from seqloom.files import atomically

COMMIT_SECONDS, _WORK_PER_CHECK = 1.0, 10
_UNKNOWN_SAMPLE_PAIRS, _MOST_UNKNOWN_SHARE = 2000, 0.2


@dataclass(frozen=True)
class Prepared:
    vocabulary: Vocabulary
    data: TrainingData
    store: Store | None
    tallies: list[Tally]  # of a stream, those of its sample


def prepare(survey: Survey, config: DataConfig, cache: Path, vocabulary: Vocabulary | None = None) -> Prepared:
    """`vocabulary` is that of the model that training goes on from."""
    survey.keep()
    vocabulary = replace(vocabulary or prepare_vocabulary(survey, config, cache), prefixes=config.prefixes)
    check_labels(survey.labels | survey.valid_labels, vocabulary.labels)
    _check_coverage(survey, vocabulary)
    encoders = [
        Encoder(
            vocabulary,
            config.max_length,
            corpus.prefix,
            config.ratio_limit,
            found.usual_ratio,
            survey.held_out,
            survey.reader,
        )
        for corpus, found in zip(survey.corpora, survey.found, strict=True)
    ]
    data: TrainingData
    if config.stream:
        store, (data, tallies) = None, _open_stream(survey, config, encoders)
    else:
        data = store = _prepare_store(survey, config, encoders, cache)
        tallies = store.tallies
    if config.subword_sampling:
        data = Sampled(data, vocabulary, config.subword_sampling, config.max_length)
    return Prepared(vocabulary, data, store, tallies)


def prepare_vocabulary(survey: Survey, config: DataConfig, cache: Path) -> Vocabulary:
    tokenizers = [Tokenizer.adopt(path) for path in config.tokenizer_files]
    for path, tokenizer in zip(config.tokenizer_files, tokenizers, strict=True):
        for symbol in config.symbols:
            if (whole := tokenizer.id_of(symbol)) == UNK or whole not in tokenizer.encode([symbol])[0]:
                raise SeqloomError(f"data.symbols: {path} does not keep {symbol} whole")
    if not tokenizers and (texts := list(survey.reader.text_sides)):
        groups = [texts] if config.vocabulary == "joint" else [[side] for side in texts]
        tokenizers = [_train_tokenizer(survey, config, sides, cache) for sides in groups]
    return Vocabulary(tuple(tokenizers), labels=tuple(sorted(survey.labels)))


def shares_of(survey: Survey, config: DataConfig, sizes: Sequence[int]) -> list[float] | None:
    """Each corpus's share of the pairs, unless they are simply read together."""
    weights = [corpus.weight for corpus in survey.corpora]
    if len(sizes) == 1 or not (config.temperature or any(weights)):
        return None
    power = 1 / config.temperature if config.temperature else 0
    raw = [(weight or 1) * (size / max(*sizes, 1)) ** power for weight, size in zip(weights, sizes, strict=True)]
    return [each / (sum(raw) or 1) for each in raw]


def _check_coverage(survey: Survey, vocabulary: Vocabulary) -> None:
    """A tokenizer from elsewhere may lack this text's script, and training on UNK would look like success."""
    for (corpus, sample), side in product(zip(survey.corpora, survey.samples, strict=True), survey.reader.text_sides):
        if not (tokenizer := getattr(vocabulary, side)).word_by_word:
            counts = Counter("".join(sample[side][:_UNKNOWN_SAMPLE_PAIRS].to_pylist()))
            letters = [letter for letter, _ in counts.most_common()]
            unknown = [letter for letter, ids in zip(letters, tokenizer.encode(letters), strict=True) if UNK in ids]
            lacking = sum(counts[letter] for letter in unknown)
            text = (
                f"{corpus.key}: the tokenizer lacks {lacking:,} of {counts.total():,} {side} characters, such as "
                f"{' '.join(unknown[:10])}. With model.init, data.symbols adds them"
            )
            if lacking > _MOST_UNKNOWN_SHARE * counts.total():
                raise SeqloomError(text)
            if unknown:
                say(f"warning: {text}")


def _train_tokenizer(survey: Survey, config: DataConfig, sides: list[str], cache: Path) -> Tokenizer:
    """Each corpus has the share of the sample that it will have of training."""
    sizes = [found.read for found in survey.found]
    quotas = quotas_of(shares_of(survey, config, sizes) or sizes, sum(map(len, survey.samples)))
    texts = [found.digest for found in survey.found]
    settings = sides, quotas, config.prefixes, config.vocab_size, config.reserved
    path = entry(cache, "tokenizer", texts, survey.held_out, settings) / TOKENIZER
    with making(path) as needed:
        if needed:
            say(f"Training the {' and '.join(sides)} tokenizer")
            lines = _sample_lines(survey, quotas, sides)
            with atomically(path) as scratch:
                scratch.write_bytes(Tokenizer.train(lines, config.vocab_size, config.reserved).proto)
    return Tokenizer.load(path)


def _sample_lines(survey: Survey, quotas: list[int], sides: list[str]) -> Iterator[str]:
    for corpus, sample, quota in zip(survey.corpora, survey.samples, quotas, strict=True):
        for start in range(0, quota, CHUNK_PAIRS):
            part = sample.take(np.arange(start, min(quota, start + CHUNK_PAIRS)) % len(sample))
            part = part.filter(~survey.held_out.covers(part["source"], part["target"]))
            for side in sides:
                yield from (prefixed(corpus.prefix * (side == "source"), line) for line in part[side].to_pylist())


def _open_stream(survey: Survey, config: DataConfig, encoders: list[Encoder]) -> tuple[Stream, list[Tally]]:
    tallies = []
    for encoder, sample, found in zip(encoders, survey.samples, survey.found, strict=True):
        encoded = encoder(sample["source"].to_pylist(), sample["target"].to_pylist())
        dropped = Counter({reason: len(rows) for reason, rows in encoded.dropped.items()})
        tallies.append(Tally(len(encoded.pairs), dict(dropped + Counter(empty=found.blank))))
    _check(survey, tallies)
    return Stream(survey.corpora, encoders, shares_of(survey, config, [1] * len(encoders))), tallies


def _prepare_store(survey: Survey, config: DataConfig, encoders: list[Encoder], cache: Path) -> Store:
    texts = [(found.digest, found.layout) for found in survey.found]
    filters = [(each.prefix, each.max_length, each.max_ratio, each.usual_ratio) for each in encoders]
    vocabulary = encoders[0].vocabulary
    ids = survey.reader.identity, vocabulary.files, vocabulary.labels
    folder = entry(cache, "store", texts, filters, survey.held_out, config.deduplicate, ids)
    if (folder / SUMMARY).exists() and not is_whole(folder):
        say(f"{folder} is damaged, so the corpus is tokenized again")
        (folder / SUMMARY).unlink(missing_ok=True)
    with making(folder / SUMMARY) as needed:
        if needed:
            with StoreWriter(folder, len(encoders), survey.reader.token_type(vocabulary)) as writer:
                _fill(writer, survey, encoders, config.deduplicate)
    tallies = read_tallies(folder)
    _check(survey, tallies)
    return Store(folder, shares_of(survey, config, [tally.kept for tally in tallies]))


def _check(survey: Survey, tallies: list[Tally]) -> None:
    for corpus, found, tally in zip(survey.corpora, survey.found, tallies, strict=True):
        check_losses(f"{corpus.key}: {corpus}", tally.kept, tally.dropped, tally.places(found.shards))


def _fill(writer: StoreWriter, survey: Survey, encoders: list[Encoder], deduplicate: bool) -> None:
    total = sum(found.read for found in survey.found)
    repeated = find_repeats(survey.corpora, total, writer.folder / "repeated.bin") if deduplicate else None
    start = writer.place or [0, 0, 0, 0]
    if writer.place:
        say(f"Going on with {writer.folder} after {start[-1]:,} pairs")

    def encode(item: tuple[list[int], Chunk]) -> tuple[list[int], Chunk, Encoded]:
        (corpus, *_, read), chunk = item
        repeats = None if repeated is None else repeated[read - len(chunk) : read]
        return *item, encoders[corpus](chunk.sources, chunk.targets, repeats)

    with counting("Tokenizing", "pairs", total, start[-1]) as advance:
        committed = monotonic()
        for place, chunk, encoded in on_all_cores(encode, _chunks_after(survey, *start)):
            corpus, shard, *_ = place
            writer.add(corpus, encoded.pairs)
            for reason, rows in encoded.dropped.items():
                writer.tallies[corpus].drop(reason, shard, [chunk.lines[row] for row in rows])
            if (began := monotonic()) - committed >= COMMIT_SECONDS:
                survey.check_unchanged()  # which takes long with a file for each image
                committed = began + _WORK_PER_CHECK * (monotonic() - began)
                writer.commit(place)
            advance(len(chunk))
    survey.check_unchanged()
    writer.finish()


def _chunks_after(
    survey: Survey, first_corpus: int, first_shard: int, first_row: int, read: int
) -> Iterator[tuple[list[int], Chunk]]:
    """Each with the place after it: the corpus, the shard, the rows of that shard, and the rows of all."""
    for corpus, source in enumerate(survey.corpora):
        for shard, part in enumerate(source.shards):
            if (corpus, shard) >= (first_corpus, first_shard):
                row = first_row if (corpus, shard) == (first_corpus, first_shard) else 0
                for chunk in in_chunks(islice(part.rows(), row, None)):
                    row, read = row + len(chunk), read + len(chunk)
                    yield [corpus, shard, row, read], chunk
