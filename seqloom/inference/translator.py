"""The object that `seqloom.load` returns for a translation model."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf

import numpy as np
import torch

from seqloom.batch import Batch
from seqloom.config import SearchConfig, check
from seqloom.data.plan import length_batches
from seqloom.data.prefixes import lacks_prefix, missing_prefix_text, resolve_prefixes
from seqloom.generation.state import log_mean_probability
from seqloom.inference.predictor import Predictor, in_chunks
from seqloom.inference.test_sets import check_is_list
from seqloom.model.probes import cross_attention_weights
from seqloom.model.transformer import Transformer
from seqloom.tasks.translation import Translation, encode_in_parts, generate, longest_target, translate
from seqloom.utils.console import say
from seqloom.utils.errors import SeqloomError

_MAX_SCORED_TOKENS = 4096  # attention's cost grows with the square
_LINES_NAMED = 5


@dataclass(frozen=True)
class Attention:
    """The cross-attention between a source and its translation."""

    source: list[str]  # tokens
    target: list[str]
    weights: torch.Tensor  # [layers, heads, target, source]


class Translator(Predictor[Transformer]):
    """Translates and scores lines. In each method, `options` are those of `SearchConfig`."""

    def translate(self, lines: Iterable[str], **options: float | str) -> list[str]:
        """One translation for each line, in order."""
        return self.predict(lines, **options)

    def n_best(self, lines: Iterable[str], count: int, /, **options: float | str) -> list[list[Translation]]:
        """`count` translations for each line, best first."""
        search = check(SearchConfig, options | {"n_best": count})
        return [each for chunk in self.stream_n_best(in_chunks(check_is_list(lines)), search) for each in chunk]

    def score(
        self, sources: Iterable[str], targets: Iterable[str], per_token: bool = False, **options: float | str
    ) -> list[float]:
        """The natural log-probability of each target, EOS included, given its source."""
        sources = list(check_is_list(sources))
        targets = list(check_is_list(targets))
        if len(sources) != len(targets):
            raise SeqloomError(f"there are {len(sources)} sources and {len(targets)} targets")
        pairs = in_chunks(zip(sources, targets, strict=True))
        return [each for chunk in self.stream_scores(pairs, check(SearchConfig, options), per_token) for each in chunk]

    def attention(self, line: str, translation: str | None = None) -> Attention:
        """The cross-attention between a line, or its first part, and the given translation or the greedy one."""
        vocabulary = self.vocabulary
        [parts] = encode_in_parts(self.trained, resolve_prefixes([line], vocabulary))
        if not parts:
            raise SeqloomError("there is no text to attend to")
        source = parts[0]
        if translation is None:
            [[greedy]] = generate(self.trained, [source], [(0, 0)], SearchConfig(beam=1))
            target = [*greedy.ids, vocabulary.target.special.eos]
        else:
            target = vocabulary.target.encode([translation.strip()])[0][: longest_target(self.trained)]
        batch = Batch.from_lists([source], [target], start_id=vocabulary.start_id)
        return Attention(
            source=vocabulary.source.tokens_of(source),
            target=vocabulary.target.tokens_of(target),
            weights=cross_attention_weights(self.model, batch.to(self.trained.device)).cpu(),
        )

    def stream_n_best(
        self, chunks: Iterable[Iterable[str]], options: SearchConfig
    ) -> Iterator[list[list[Translation]]]:
        """Translates a chunk at a time, and names at the end the lines that needed special care."""
        longest = self.trained.length_stats.longest_source
        split = _LineNote(f"longer than any line in training ({longest} tokens), so split and translated in parts")
        unprefixed = _LineNote(missing_prefix_text(self.vocabulary))
        unfinished = _LineNote("the translation reached its length limit, and may be cut short")
        done = 0
        for chunk in chunks:
            lines = resolve_prefixes(chunk, self.vocabulary, options.prefix, done + 1)
            translations = translate(self.trained, lines, options, done)
            for number, (line, n_best) in enumerate(zip(lines, translations, strict=True), done + 1):
                split.add_if(n_best[0].parts > 1, number)
                unprefixed.add_if(lacks_prefix(line, self.vocabulary), number)
                unfinished.add_if(n_best[0].unfinished, number)
            done += len(lines)
            yield translations
        for note in (split, unprefixed, unfinished):
            note.say()

    def stream_scores(
        self, chunks: Iterable[Sequence[tuple[str, str]]], options: SearchConfig, per_token: bool
    ) -> Iterator[list[float]]:
        """Scores a chunk of pairs at a time."""
        vocabulary = self.vocabulary
        position_tables = [model.max_length for model in self.trained.models if model.config.positions == "learned"]
        limit = min(position_tables, default=_MAX_SCORED_TOKENS)
        too_long = _LineNote(f"a side has over {limit} tokens, so the score is -inf")
        unprefixed = _LineNote(missing_prefix_text(vocabulary))
        done = 0
        for chunk in chunks:
            lines = resolve_prefixes((source for source, _ in chunk), vocabulary, options.prefix, done + 1)
            sources = vocabulary.source.encode([line.joined for line in lines])
            targets = vocabulary.target.encode([target.strip() for _, target in chunk])
            lengths = [max(len(source), len(target)) for source, target in zip(sources, targets, strict=True)]
            scores = [-inf] * len(chunk)
            for rows in length_batches(lengths, options.batch_tokens):
                rows = [row for row in rows if lengths[row] <= limit]
                totals = self._log_probs([sources[row] for row in rows], [targets[row] for row in rows]) if rows else []
                for row, total in zip(rows, totals, strict=True):
                    scores[row] = total / len(targets[row]) if per_token else total
            for number, (line, length) in enumerate(zip(lines, lengths, strict=True), done + 1):
                too_long.add_if(length > limit, number)
                unprefixed.add_if(lacks_prefix(line, vocabulary), number)
            done += len(lines)
            yield scores
        too_long.say()
        unprefixed.say()

    def _stream_sources(self, chunks: Iterable[Iterable[str]], options: SearchConfig) -> Iterator[list[str]]:
        for chunk in self.stream_n_best(chunks, self.task.resolve_options(options)):
            yield [best.text for [best] in chunk]

    @torch.inference_mode()
    def _log_probs(self, sources: list[list[int]], targets: list[list[int]]) -> list[float]:
        batch = Batch.from_lists(sources, targets, start_id=self.vocabulary.start_id)
        on_device = batch.to(self.trained.device)
        by_token = log_mean_probability([model(on_device).log_probs for model in self.trained.models])
        return np.add.reduceat(by_token.cpu().double().numpy(), batch.target.offsets[:-1].numpy()).tolist()


@dataclass
class _LineNote:
    """A remark that applies to some lines of the input."""

    text: str
    count: int = 0
    first_lines: list[int] = field(default_factory=list)

    def add_if(self, applies: bool, line: int) -> None:
        if applies:
            self.count += 1
            if len(self.first_lines) < _LINES_NAMED:
                self.first_lines.append(line)

    def say(self) -> None:
        if self.count:
            noun = "Lines" if self.count > 1 else "Line"
            unnamed = self.count - len(self.first_lines)
            more = f" and {unnamed:,} more" if unnamed else ""
            say(f"{noun} {', '.join(map(str, self.first_lines))}{more}: {self.text}")
