"""`lm`: a language model. A text is both sides of its example, and only the target is tokenized."""

from collections.abc import Iterable, Sequence
from math import exp
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch

from seqloom.batch import Packed, positions_in
from seqloom.config import SearchConfig
from seqloom.config.data import AnyCorpus, Table
from seqloom.data.pairs import Pairs
from seqloom.data.plan import length_batches
from seqloom.data.sources import Corpus
from seqloom.data.sources.cells import Row
from seqloom.data.text import read_lines
from seqloom.data.vocabulary import Vocabulary
from seqloom.generation.logits import TargetPrefix
from seqloom.generation.sampling import uniform_draws
from seqloom.generation.search import search
from seqloom.model.transformer import DecoderOnly
from seqloom.tasks.base import Task, TrainedModel
from seqloom.utils.errors import SeqloomError

_MAX_NLL = 700  # above it, exp overflows


class TextCorpus(Corpus):
    """A file with a text on each line, or the `source` column of a table, where a text may have many lines."""

    @property
    def sides(self) -> tuple[Any, Any]:
        given = [side for side in self.given_sides if side is not None]
        if len(given) > 1:
            raise SeqloomError(f"{self.key}: lm reads one text, so give it no target")
        text = given[0] if given else "text"
        return text, text

    def read_files(self, table: Table, *files: Path) -> Iterable[Row]:
        if table.format or table.source is not None or self.is_table(files[0]):
            return super().read_files(table, *files)
        return ((number, line, line) for number, line in enumerate(read_lines(files[0], table.encoding), 1))

    def clean(self, cell: str) -> str:
        return cell.strip()


class LanguageModelTask(Task):
    name = "lm"
    stacks = ("decoder",)
    text_sides = ("target",)
    drops_long_examples = False

    def open_corpus(self, key: str, name: str, spec: AnyCorpus | None) -> Corpus:
        return TextCorpus(key, name, spec)

    def has_columns(self, path: Path) -> bool:
        return Corpus.is_table(path)

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs:
        return _with_empty_sources(vocabulary, vocabulary.target.encode_column(targets))

    def split_long(self, vocabulary: Vocabulary, pairs: Pairs, max_length: int) -> Pairs:
        """A long text becomes several, of which only the last ends with EOS."""
        lengths = pairs.lengths[:, 1].astype(np.int64)
        ids = np.delete(pairs.tokens, pairs.starts)
        bounds = np.append(np.flatnonzero(positions_in(lengths) % max_length == 0), len(ids))
        return _with_empty_sources(vocabulary, pa.ListArray.from_arrays(bounds, ids))

    def build_model(self, vocabulary: Vocabulary, max_length: int, seed: int = 0) -> DecoderOnly:
        return DecoderOnly(self.config, vocabulary.size, max_length, seed)

    def scores_from_loss(self, nll: float) -> dict[str, float]:
        return {"perplexity": exp(min(nll, _MAX_NLL))}

    def resolve_options(self, options: SearchConfig) -> SearchConfig:
        """The search is greedy unless it is told otherwise."""
        if options.prefix or options.n_best > 1:
            raise SeqloomError("a language model takes no prefix, and gives one text for each prompt")
        return options if "beam" in options.model_fields_set else options.model_copy(update={"beam": 1})

    def predict(
        self, trained: TrainedModel[DecoderOnly], sources: Sequence[str], options: SearchConfig, first_index: int = 0
    ) -> list[str]:
        """Each prompt with its continuation. The model reads a prompt's end, up to half of `max_length`."""
        tokenizer = trained.vocabulary.target
        device = trained.device
        limit = trained.model.max_length
        prompts = tokenizer.encode(sources, eos=False)
        prefixes = [ids[max(0, len(ids) - limit // 2) :] for ids in prompts]
        expected_lengths = [len(ids) + limit // 4 + 1 for ids in prefixes]
        texts = list(sources)
        for rows in length_batches(expected_lengths, options.batch_tokens // options.hypotheses):
            limits = torch.full((len(rows),), limit, device=device)
            found = search(
                trained.models,
                Packed.from_lists([[tokenizer.special.eos]] * len(rows)).to(device),
                limits,
                options,
                tokenizer.special,
                draws=uniform_draws([(first_index + row,) for row in rows], limits, options),
                processors=[TargetPrefix([prefixes[row] for row in rows], device)],
            )
            for row, [best] in zip(rows, found, strict=True):
                texts[row] = tokenizer.decode(prompts[row] + best.ids[len(prefixes[row]) :])
        return texts


def _with_empty_sources(vocabulary: Vocabulary, texts: pa.ListArray) -> Pairs:
    eos = np.full(len(texts), vocabulary.target.special.eos, np.int32)
    return Pairs.from_columns(pa.ListArray.from_arrays(np.arange(len(texts) + 1), eos), texts)
