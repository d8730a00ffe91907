"""`translate`: text to text, with an encoder-decoder."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import islice
from statistics import fmean

import pyarrow as pa
import torch

from seqloom.batch import Packed
from seqloom.config import SearchConfig
from seqloom.data.pairs import Pairs
from seqloom.data.plan import length_batches
from seqloom.data.prefixes import SourceLine, resolve_prefixes, with_prefix
from seqloom.data.segments import join_parts, split_line
from seqloom.data.vocabulary import Vocabulary
from seqloom.device import backend_of
from seqloom.generation.sampling import uniform_draws
from seqloom.generation.search import Hypothesis, search
from seqloom.generation.state import peak_bytes
from seqloom.metrics.bleu import Bleu, Chrf
from seqloom.model.transformer import Transformer
from seqloom.tasks.base import Task, TrainedModel
from seqloom.utils.errors import SeqloomError

TranslationModel = TrainedModel[Transformer]

_SPARE_TOKENS = 10


@dataclass(frozen=True)
class Translation:
    text: str
    score: float  # log-probability / length ** length_penalty; of a line in parts, their mean
    parts: int  # that the line was translated in; 0 for a blank
    unfinished: bool  # it ran into the length limit


class TranslationTask(Task):
    name = "translate"
    stacks = "encoder", "decoder"
    metrics = Bleu, Chrf

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs:
        return Pairs.from_columns(vocabulary.source.encode_column(sources), vocabulary.target.encode_column(targets))

    def build_model(self, vocabulary: Vocabulary, max_length: int, seed: int = 0) -> Transformer:
        return Transformer(self.config, vocabulary.size, max_length, seed, vocabulary.source_size)

    def predict(
        self, trained: TranslationModel, sources: Sequence[str], options: SearchConfig, first_index: int = 0
    ) -> list[str]:
        lines = resolve_prefixes(sources, trained.vocabulary, options.prefix, first_index + 1)
        return [n_best[0].text for n_best in translate(trained, lines, options, first_index)]

    def resolve_options(self, options: SearchConfig) -> SearchConfig:
        if options.n_best != 1:
            raise SeqloomError("this gives one translation for each line: call n_best for more")
        return options


def translate(
    trained: TranslationModel, lines: Sequence[SourceLine], options: SearchConfig, first_index: int = 0
) -> list[list[Translation]]:
    """Each line's `n_best` translations. A sample depends on the seed, and on the line's place in the whole input."""
    parts_by_line = encode_in_parts(trained, lines)
    sources = [ids for parts in parts_by_line for ids in parts]
    keys = [(index, part) for index, parts in enumerate(parts_by_line, first_index) for part in range(len(parts))]
    results = iter(generate(trained, sources, keys, options))
    translations = []
    for parts in parts_by_line:
        n_best_by_part = list(islice(results, len(parts)))
        translations.append([_join(trained, parts, n_best_by_part, rank) for rank in range(options.n_best)])
    return translations


def encode_in_parts(trained: TranslationModel, lines: Sequence[SourceLine]) -> list[list[list[int]]]:
    """The ids of each line's parts: none for a blank, and several for a line longer than any in training."""
    tokenizer = trained.vocabulary.source
    longest = trained.length_stats.longest_source
    parts_by_line = []
    for line, ids in zip(lines, tokenizer.encode([line.joined for line in lines]), strict=True):
        if line.text and len(ids) <= longest:
            parts_by_line.append([ids])
        else:
            room = longest - len(tokenizer.encode([line.prefix], eos=False)[0])
            parts = split_line(line.text, tokenizer, room)
            parts_by_line.append(tokenizer.encode([with_prefix(line.prefix, part) for part in parts]))
    return parts_by_line


def generate(
    trained: TranslationModel, sources: list[list[int]], keys: Sequence[Sequence[int]], options: SearchConfig
) -> list[list[Hypothesis]]:
    """Searches in batches of similar length. Each source's key seeds its samples."""
    device = trained.device
    # A GPU waits for the host at every step, so unless told otherwise it takes as many sentences as surely fit.
    spare_bytes = 0 if "batch_tokens" in options.model_fields_set else backend_of(device).spare_memory(device)

    def sentences_that_fit(length: int) -> int:
        limit = length_limit(trained, length)
        return spare_bytes // sum(peak_bytes(model, length, limit, options) for model in trained.models)

    found: dict[int, list[Hypothesis]] = {}
    lengths = [len(ids) for ids in sources]
    for rows in length_batches(lengths, options.batch_tokens // options.hypotheses, sentences_that_fit):
        source = Packed.from_lists([sources[row] for row in rows]).to(device)
        limits = torch.tensor([length_limit(trained, lengths[row]) for row in rows], device=device)
        hypotheses = search(
            trained.models,
            source,
            limits,
            options,
            trained.vocabulary.target.special,
            draws=uniform_draws([keys[row] for row in rows], limits, options),
            allow_unknown=writes_unknown(trained),
        )
        found |= zip(rows, hypotheses, strict=True)
    return [found[row] for row in range(len(sources))]


def length_limit(trained: TranslationModel, source_length: int) -> int:
    """A translation's most tokens: room for every target in training, but a quick end for a model that loops."""
    return min(2 * source_length + trained.length_stats.target_slack + _SPARE_TOKENS, longest_target(trained))


def longest_target(trained: TranslationModel) -> int:
    """A model that is fine-tuned on short pairs still takes long sources, and needs as much room for their targets."""
    max_length = min(model.max_length for model in trained.models)
    if any(model.config.positions == "learned" for model in trained.models):
        return max_length
    return max(trained.length_stats.longest_source, max_length)


def writes_unknown(trained: TranslationModel) -> bool:
    """Whether UNK may be chosen. A pretrained model has learned to write it for a character that it lacks."""
    return bool(trained.vocabulary.target.token_list)


def _join(
    trained: TranslationModel, sources: list[list[int]], n_best_by_part: list[list[Hypothesis]], rank: int
) -> Translation:
    """One line's translation, from each part's hypothesis of that rank."""
    chosen = [n_best[min(rank, len(n_best) - 1)] for n_best in n_best_by_part]
    # The model can spell any byte, and a line break would misalign the output.
    texts = (" ".join(trained.vocabulary.target.decode(each.ids).splitlines()).strip() for each in chosen)
    limits = (length_limit(trained, len(ids)) for ids in sources)
    return Translation(
        text=join_parts(texts),
        score=fmean([each.score for each in chosen] or [0]),
        parts=len(chosen),
        unfinished=any(len(each.ids) + 1 == limit for each, limit in zip(chosen, limits, strict=True)),
    )
