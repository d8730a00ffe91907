"""A model with its tokenizer: lines in, lines out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from math import inf
from statistics import fmean

import numpy as np
import torch

from seqloom.allocator import keeping_freed_memory
from seqloom.batch import EOS, Batch, Packed
from seqloom.config import ModelConfig, SearchConfig, check
from seqloom.console import say
from seqloom.data.reader import Reader
from seqloom.data.vocabulary import Vocabulary, prefixed
from seqloom.device import backend_of
from seqloom.errors import SeqloomError
from seqloom.inference.metrics import Bleu
from seqloom.inference.predictor import Predictor, chunked, each_of, length_batches
from seqloom.inference.segments import join_parts, split_line
from seqloom.model.decoding import mean_probability, most_bytes
from seqloom.model.probes import source_attention
from seqloom.model.search import Hypothesis, draws_for, search
from seqloom.model.transformer import Transformer

_SPARE_TOKENS = 10
_MOST_SCORED_TOKENS = 4096  # attention's cost grows with the square


@dataclass(frozen=True)
class Translation:
    text: str
    score: float  # log-probability / length ** length_penalty; of a line in parts, their mean
    parts: int  # that the line was translated in; 0 for a blank
    unfinished: bool  # it ran into the length limit


@dataclass(frozen=True)
class Attention:
    source: list[str]  # pieces
    target: list[str]
    weights: torch.Tensor  # [layers, heads, target, source]


@dataclass
class Translator(Predictor[Transformer]):
    partners: Sequence[Transformer] = ()  # the rest of an ensemble
    any_prefix: bool = False  # what it was trained with is not known

    task = "translate"
    reader = Reader
    scorer = Bleu
    stacks = "encoder", "decoder"

    @classmethod
    def build(cls, config: ModelConfig, vocabulary: Vocabulary, max_length: int, seed: int = 0) -> Transformer:
        size, source_size = vocabulary.sizes
        return Transformer(config, size, max_length, seed, source_size)

    @property
    def writes_unknown(self) -> bool:
        """A pretrained model has learned to write UNK for a character that it lacks."""
        return bool(self.vocabulary.target.listed)

    @property
    def most_positions(self) -> int:
        """That an export has room for."""
        return self.model.max_length if self.model.config.positions == "learned" else max(1024, self.model.max_length)

    @property
    def longest_target(self) -> int:
        """A model that is fine-tuned on short pairs still takes its origin's long sources, and needs room for them."""
        if any(model.config.positions == "learned" for model in self._models):
            return min(model.max_length for model in self._models)
        return max(self.seen.longest_source, min(model.max_length for model in self._models))

    def guesses(self, sources: Sequence[str], options: SearchConfig) -> list[str]:
        return [best.text for best, *_ in self.search(sources, options)]

    def stream_sources(self, chunks: Iterable[Sequence[str]], options: SearchConfig) -> Iterator[list[str]]:
        if options.n_best != 1:
            raise SeqloomError("this gives one translation for each line: call n_best for more")
        return ([best.text for [best] in found] for found in self.stream(chunks, options))

    def translate(self, lines: Iterable[str], **options: float | str) -> list[str]:
        """One translation for each line, in order. `options` are those of `SearchConfig`."""
        return self.predict(lines, **options)

    def n_best(self, lines: Iterable[str], count: int, /, **options: float | str) -> list[list[Translation]]:
        """`count` translations for each line, best first."""
        chunks = self.stream(chunked(each_of(lines)), check(SearchConfig, options | {"n_best": count}))
        return [each for chunk in chunks for each in chunk]

    def score(
        self, sources: Iterable[str], targets: Iterable[str], per_token: bool = False, **options: float | str
    ) -> list[float]:
        """The natural log-probability of each target, EOS included, given its source."""
        sources, targets = list(each_of(sources)), list(each_of(targets))
        if len(sources) != len(targets):
            raise SeqloomError(f"there are {len(sources)} sources and {len(targets)} targets")
        chunks = self.stream_scores(
            chunked(zip(sources, targets, strict=True)), check(SearchConfig, options), per_token
        )
        return [each for chunk in chunks for each in chunk]

    def stream(self, chunks: Iterable[Sequence[str]], options: SearchConfig) -> Iterator[list[list[Translation]]]:
        """Translate a chunk at a time, and name at the end the lines that needed special care."""
        longest, done = self.seen.longest_source, 0
        split = _Note(f"longer than any line in training ({longest} tokens), so split and translated in parts")
        unmarked = self._unmarked_note()
        unfinished = _Note("the translation reached its length limit, and may be cut short")
        for chunk in chunks:
            lines = self._with_prefix(chunk, options, done, unmarked)
            with keeping_freed_memory():
                found = self.search(lines, options, done)
            for best, *_ in found:
                done += 1
                split.add(done, best.parts > 1)
                unfinished.add(done, best.unfinished)
            yield found
        for note in (split, unmarked, unfinished):
            note.say()

    def stream_scores(
        self, chunks: Iterable[Sequence[tuple[str, str]]], options: SearchConfig, per_token: bool
    ) -> Iterator[list[float]]:
        learned = [model.max_length for model in self._models if model.config.positions == "learned"]
        limit, done = min(learned, default=_MOST_SCORED_TOKENS), 0
        too_long = _Note(f"a side has over {limit} tokens, so the score is -inf")
        unmarked = self._unmarked_note()
        for chunk in chunks:
            lines = self._with_prefix([source for source, _ in chunk], options, done, unmarked)
            sources = self.vocabulary.source.encode([prefixed(*self.vocabulary.split_prefix(line)) for line in lines])
            targets = self.vocabulary.target.encode([target.strip() for _, target in chunk])
            sizes = [max(len(source), len(target)) for source, target in zip(sources, targets, strict=True)]
            scores = [-inf] * len(chunk)
            for rows in length_batches(sizes, options.batch_tokens):
                if rows := [row for row in rows if sizes[row] <= limit]:
                    batch = Batch.from_lists([sources[row] for row in rows], [targets[row] for row in rows])
                    for row, total in zip(rows, self._log_probs(batch), strict=True):
                        scores[row] = total / len(targets[row]) if per_token else total
            for size in sizes:
                too_long.add(done := done + 1, size > limit)
            yield scores
        too_long.say()
        unmarked.say()

    def search(self, lines: Sequence[str], options: SearchConfig, before: int = 0) -> list[list[Translation]]:
        """A sample depends on the seed and on the line's number, for which `before` lines count."""
        parts = self._encode([line.strip() for line in lines])
        places = [(before + row, part) for row, line in enumerate(parts) for part in range(len(line))]
        found = iter(self._search([ids for line in parts for ids in line], places, options))
        each_line = ((line, list(islice(found, len(line)))) for line in parts)
        return [[self._join(line, results, rank) for rank in range(options.n_best)] for line, results in each_line]

    def attention(self, line: str, translation: str | None = None) -> Attention:
        """Between a line, or its first part, and the given translation or the greedy one."""
        parts = self._encode([line.strip()])[0]
        if not parts:
            raise SeqloomError("there is no text to attend to")
        if translation is None:
            target = [*self._search(parts[:1], [(0, 0)], SearchConfig(beam=1))[0][0].ids, EOS]
        else:
            target = self.vocabulary.target.encode([translation.strip()])[0][: self.longest_target]
        weights = source_attention(self.model, Batch.from_lists(parts[:1], [target]).to(self.device)).cpu()
        return Attention(self.vocabulary.source.pieces(parts[0]), self.vocabulary.target.pieces(target), weights)

    @property
    def _models(self) -> list[Transformer]:
        return [self.model, *self.partners]

    def _unmarked_note(self) -> "_Note":
        return _Note(f"no prefix, though every line in training had one of {', '.join(self.vocabulary.prefixes)}")

    def _with_prefix(self, lines: Sequence[str], options: SearchConfig, before: int, unmarked: "_Note") -> list[str]:
        """Without its prefix, a line would come out in any of the model's languages."""
        if options.prefix and options.prefix not in self.vocabulary.prefixes and not self.any_prefix:
            known = ", ".join(filter(None, self.vocabulary.prefixes))
            raise SeqloomError(f"prefix: the model was trained with {known or 'none'}, not with {options.prefix}")
        lines = [line.strip() for line in lines]
        for number, line in enumerate(() if options.prefix else lines, before + 1):
            lacks = bool(line) and self.vocabulary.split_prefix(line)[0] not in self.vocabulary.prefixes
            if lacks and not self.any_prefix:
                raise SeqloomError(f"line {number}: {unmarked.what}. Begin it with one, or set --prefix")
            unmarked.add(number, lacks)
        return [prefixed(options.prefix, line) for line in lines]

    def _encode(self, lines: list[str]) -> list[list[list[int]]]:
        """Each line as the parts to translate: none for a blank, and several for an over-long one."""
        longest, tokenizer = self.seen.longest_source, self.vocabulary.source
        marked = [self.vocabulary.split_prefix(line) for line in lines]
        parts = []
        for (prefix, text), ids in zip(marked, tokenizer.encode([prefixed(*each) for each in marked]), strict=True):
            if text and len(ids) <= longest:
                parts.append([ids])
            else:
                room = longest - len(tokenizer.encode([prefix], eos=False)[0])
                parts.append(tokenizer.encode([prefixed(prefix, part) for part in split_line(text, tokenizer, room)]))
        return parts

    def _search(
        self, sources: list[list[int]], places: list[tuple[int, int]], options: SearchConfig
    ) -> list[list[Hypothesis]]:
        found: dict[int, list[Hypothesis]] = {}
        # A GPU waits for the host at every step, so unless told otherwise it takes as many sentences as surely fit.
        spare = 0 if "batch_tokens" in options.model_fields_set else backend_of(self.device).spare_memory(self.device)

        def fitting(length: int) -> int:
            return spare // sum(most_bytes(model, length, self._limit(length), options) for model in self._models)

        for rows in length_batches([len(ids) for ids in sources], options.batch_tokens // options.width, fitting):
            source = Packed.from_lists([sources[row] for row in rows]).to(self.device)
            limits = torch.tensor([self._limit(len(sources[row])) for row in rows], device=self.device)
            draws = draws_for([places[row] for row in rows], limits, options)
            hypotheses = search(self._models, source, limits, options, draws, unknown=self.writes_unknown)
            found |= zip(rows, hypotheses, strict=True)
        return [found[row] for row in range(len(sources))]

    def _join(self, sources: list[list[int]], found: list[list[Hypothesis]], rank: int) -> Translation:
        chosen = [each[min(rank, len(each) - 1)] for each in found]
        # The model can spell any byte, and a line break would misalign the output.
        texts = (" ".join(self.vocabulary.target.decode(each.ids).splitlines()).strip() for each in chosen)
        unfinished = any(len(each.ids) + 1 == self._limit(len(ids)) for each, ids in zip(chosen, sources, strict=True))
        return Translation(join_parts(texts), fmean([each.score for each in chosen] or [0]), len(chosen), unfinished)

    def _limit(self, source_length: int) -> int:
        """Room for every target in the training corpus, but a quick end for a model that loops."""
        return min(2 * source_length + self.seen.target_slack + _SPARE_TOKENS, self.longest_target)

    @torch.inference_mode()
    @keeping_freed_memory()
    def _log_probs(self, batch: Batch) -> list[float]:
        tokens = mean_probability([model(batch.to(self.device)).log_probs for model in self._models])
        return np.add.reduceat(tokens.cpu().double().numpy(), batch.target.offsets[:-1].numpy()).tolist()


@dataclass
class _Note:
    """Something to say about some lines."""

    what: str
    count: int = 0
    first: list[int] = field(default_factory=list)

    def add(self, number: int, applies: bool) -> None:
        self.count += applies
        if applies and len(self.first) < 5:
            self.first.append(number)

    def say(self) -> None:
        if self.count:
            more = f" and {self.count - len(self.first):,} more" * (self.count > len(self.first))
            say(f"Line{'s' * (self.count > 1)} {', '.join(map(str, self.first))}{more}: {self.what}")
