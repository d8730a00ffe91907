"""A model with its tokenizer: lines in, lines out."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import islice

import torch

from seqloom.batch import Packed
from seqloom.config import SearchConfig, check
from seqloom.console import say
from seqloom.data.pairs import Lengths
from seqloom.data.tokenizer import Vocabulary, prefixed
from seqloom.errors import SeqloomError
from seqloom.inference.segments import join_parts, split_line
from seqloom.model.search import beam_search
from seqloom.model.transformer import Transformer

_SPARE_TOKENS = 10
_CHUNK_LINES = 5000  # sorted by length together


@dataclass(frozen=True)
class Translation:
    text: str
    parts: int  # that the line was translated in; 0 for a blank
    unfinished: bool  # it ran into the length limit


@dataclass
class Translator:
    model: Transformer
    vocabulary: Vocabulary
    seen: Lengths

    def translate(self, lines: Iterable[str], **options: float | str) -> list[str]:
        """One translation for each line, in order. `options` are those of `SearchConfig`."""
        if isinstance(lines, str):
            raise SeqloomError("translate takes a list of lines, not one string")
        return list(self.stream(lines, check(SearchConfig, options)))

    def stream(self, lines: Iterable[str], search: SearchConfig) -> Iterator[str]:
        """Translate lazily, and name at the end the lines that needed special care."""
        lines, number = iter(lines), 0
        split, unfinished, unmarked = [], [], []
        prefixes = self.vocabulary.prefixes
        if search.prefix and search.prefix not in prefixes:
            known = ", ".join(filter(None, prefixes))
            raise SeqloomError(f"prefix: the model was trained with {known or 'none'}, not with {search.prefix}")
        while chunk := [prefixed(search.prefix, line.strip()) for line in islice(lines, _CHUNK_LINES)]:
            for line, translation in zip(chunk, self.search(chunk, search), strict=True):
                number += 1
                if line and self.vocabulary.split_prefix(line)[0] not in prefixes:
                    unmarked.append(number)
                if translation.parts > 1:
                    split.append(number)
                if translation.unfinished:
                    unfinished.append(number)
                yield translation.text
        longest = self.seen.longest_source
        _report(split, f"longer than any line in training ({longest} tokens), so split and translated in parts")
        _report(unmarked, f"no prefix, though every line in training had one of {', '.join(prefixes)}")
        _report(unfinished, "the translation reached its length limit, and may be cut short")

    def search(self, lines: Sequence[str], search: SearchConfig) -> list[Translation]:
        parts = self._encode([line.strip() for line in lines])
        found = iter(self._search([ids for line in parts for ids in line], search))
        translations = []
        for line in parts:
            results = list(islice(found, len(line)))
            # The model can spell any byte, and a line break would misalign the output.
            texts = (" ".join(self.vocabulary.target.decode(ids).splitlines()).strip() for ids in results)
            unfinished = any(len(ids) + 1 == self._limit(part) for ids, part in zip(results, line, strict=True))
            translations.append(Translation(join_parts(texts), len(line), unfinished))
        return translations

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

    def _search(self, sources: list[list[int]], search: SearchConfig) -> list[list[int]]:
        device = self.model.output_weight.device
        found: dict[int, list[int]] = {}
        for rows in length_batches([len(ids) for ids in sources], search.batch_tokens // search.beam):
            source = Packed.from_lists([sources[row] for row in rows]).to(device)
            limits = torch.tensor([self._limit(sources[row]) for row in rows], device=device)
            hypotheses = beam_search(self.model, source, limits, search.beam, search.length_penalty)
            found |= {row: hypothesis.ids for row, hypothesis in zip(rows, hypotheses, strict=True)}
        return [found[row] for row in range(len(sources))]

    def _limit(self, source: list[int]) -> int:
        """Room for every target in the training corpus, but a quick end for a model that loops."""
        return min(2 * len(source) + self.seen.target_slack + _SPARE_TOKENS, self.model.max_length)


def length_batches(lengths: Sequence[int], tokens: int) -> Iterator[list[int]]:
    """Indices grouped by length, so that a group's size times its longest is at most `tokens`."""
    order = sorted(range(len(lengths)), key=lengths.__getitem__, reverse=True)
    start = 0
    while start < len(order):
        size = max(1, tokens // lengths[order[start]])
        yield order[start : start + size]
        start += size


def _report(numbers: list[int], what: str) -> None:
    if numbers:
        more = f" and {len(numbers) - 5} more" if len(numbers) > 5 else ""
        say(f"Line{'s' * (len(numbers) > 1)} {', '.join(map(str, numbers[:5]))}{more}: {what}")
