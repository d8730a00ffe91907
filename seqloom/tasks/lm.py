"""`lm`: a language model. A text is both sides of its pair, and only the target is tokenized."""

from collections.abc import Iterable, Iterator, Sequence
from math import exp
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch.nn.utils.rnn import pad_sequence

from seqloom.batch import EOS, PAD, Packed, positions_in
from seqloom.config import ModelConfig, SearchConfig
from seqloom.config.data import AnyCorpus, Table
from seqloom.data.encode import Encoder
from seqloom.data.pairs import Pairs
from seqloom.data.reader import Reader, ids_of, side_by_side
from seqloom.data.sources import Corpus, Pair
from seqloom.data.sources.cells import Row
from seqloom.data.text import read_lines
from seqloom.data.vocabulary import Vocabulary
from seqloom.errors import SeqloomError
from seqloom.inference.metrics import Scorer
from seqloom.inference.predictor import Predictor, chunked, length_batches
from seqloom.model.search import draws_for, search
from seqloom.model.transformer import DecoderOnly


class TextCorpus(Corpus):
    """A file with a text on each line, or the `source` column of a table, where a text may have many lines."""

    @property
    def sides(self) -> tuple[Any, Any]:
        source, target = (getattr(self.spec, side) for side in ("source", "target"))
        if source is not None and target is not None:
            raise SeqloomError(f"{self.key}: lm reads one text, so give it no target")
        return (next((each for each in (source, target) if each is not None), "text"),) * 2

    def read_files(self, table: Table, *files: Path) -> Iterable[Row]:
        if table.format or table.source is not None or self.is_table(files[0]):
            return super().read_files(table, *files)
        return ((number, line, line) for number, line in enumerate(read_lines(files[0], table.encoding), 1))

    def clean(self, cell: str) -> str:
        return cell.strip()


class TextReader(Reader):
    text_sides = ("target",)
    drops_long = False

    def open(self, key: str, name: str, spec: AnyCorpus | None) -> Corpus:
        return TextCorpus(key, name, spec)

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs:
        return _without_sources(ids_of(targets, vocabulary.target))

    def shorten(self, pairs: Pairs, max_length: int) -> Pairs:
        """A long text becomes several, of which only the last ends with EOS."""
        sizes = pairs.lengths[:, 1].astype(np.int64)
        ids = np.delete(pairs.tokens, pairs.starts)
        bounds = np.append(np.flatnonzero(positions_in(sizes) % max_length == 0), len(ids))
        return _without_sources(pa.ListArray.from_arrays(bounds, ids))


class Perplexity(Scorer):
    def of_loss(self, nll: float) -> dict[str, float]:
        return {"perplexity": exp(min(nll, 700))}


class LanguageModel(Predictor[DecoderOnly]):
    task = "lm"
    reader = TextReader
    scorer = Perplexity
    stacks = ("decoder",)

    @classmethod
    def build(cls, config: ModelConfig, vocabulary: Vocabulary, max_length: int, seed: int = 0) -> DecoderOnly:
        return DecoderOnly(config, len(vocabulary.target), max_length, seed)

    def stream_sources(self, chunks: Iterable[Sequence[str]], options: SearchConfig) -> Iterator[list[str]]:
        """Each prompt with its continuation. The search is greedy unless it is told otherwise."""
        if options.prefix or options.n_best > 1:
            raise SeqloomError("a language model takes no prefix, and gives one text for each prompt")
        options, done = options if "beam" in options.model_fields_set else options.model_copy(update={"beam": 1}), 0
        for chunk in chunks:
            yield self._continue(chunk, options, done)
            done += len(chunk)

    def guesses(self, sources: Sequence[str], options: SearchConfig) -> list[str]:
        """None: the loss is the whole score."""
        return [""] * len(sources)

    def measure(self, pairs: Sequence[Pair], options: SearchConfig) -> dict[str, Any]:
        encoder, total, tokens = Encoder(self.vocabulary, self.model.max_length, reader=TextReader()), 0.0, 0
        for texts in chunked(text for _, text in pairs):
            encoded = encoder(texts, texts).pairs
            total += self.summed_loss(encoded, np.arange(len(encoded)), options.batch_tokens)
            tokens += int(encoded.lengths[:, 1].sum())
        if not tokens:
            raise SeqloomError("there is no text to score")
        return Perplexity([]).of_loss(total / tokens) | {"nll": total / tokens, "tokens": tokens}

    def usual_columns(self, path: Path | None) -> dict[str, Any]:
        return super().usual_columns(path) if path is None or Corpus.is_table(path) else {}

    def _continue(self, prompts: Sequence[str], options: SearchConfig, before: int) -> list[str]:
        """A prompt's end counts, up to half of `max_length`, and the text stops at `max_length`."""
        tokenizer, limit, texts = self.vocabulary.target, self.model.max_length, list(prompts)
        whole = tokenizer.encode(prompts, eos=False)
        begun = [ids[max(0, len(ids) - limit // 2) :] for ids in whole]
        for rows in length_batches([len(ids) + limit // 4 + 1 for ids in begun], options.batch_tokens // options.width):
            forced = pad_sequence([torch.tensor(begun[row], dtype=torch.long) for row in rows], True, PAD)
            limits = torch.full((len(rows),), limit, device=self.device)
            draws = draws_for([(before + row,) for row in rows], limits, options)
            source = Packed.from_lists([[EOS]] * len(rows)).to(self.device)
            found = search([self.model], source, limits, options, draws, forced.to(self.device))
            for row, [best] in zip(rows, found, strict=True):
                texts[row] = tokenizer.decode(whole[row] + best.ids[len(begun[row]) :])
        return texts


def _without_sources(texts: pa.ListArray) -> Pairs:
    ends = pa.ListArray.from_arrays(np.arange(len(texts) + 1), np.full(len(texts), EOS, np.int32))
    return side_by_side(ends, texts)
