"""Notices sides that are identical, shifted against each other, or unrelated, from the text alone.

A sentence and its translation are about as long, and both or neither are questions. Where that holds
for lines a few apart, and not for those side by side, the sides have shifted. A summary or an answer may have any
length, but has more words of its own source than of the next.
"""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from math import ceil
from operator import eq

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seqloom.data.sources import Chunk

_WINDOW_PAIRS = 256
_MIN_PAIRS = 24
_SHIFTS = np.arange(-8, 9)
_MIN_QUESTIONS = 8
_MIN_SPREAD = 0.15  # of log lengths. In a corpus sorted by length, a window has none
_CLEAR_CORRELATION = 0.35
_SHIFT_MARGIN = 0.3  # by which a shift must correlate better than none
_NO_CORRELATION = 0.15
_WORRYING_SHARE = {"identical": 0.2, "shifted": 0.0, "unrelated": 0.1}
_RUINOUS_SHIFTED_SHARE = 0.2
_RUINOUS_UNRELATED_SHARE = 0.5
_CLEAR_FROM_AFAR = 0.5  # among the shifts of a whole chunk, chance alone reaches 0.3
_PROBED_WINDOWS = 3  # of a chunk
_MIN_SENTENCE_BYTES = 25  # the lengths of words or names need not match
_WORD = re.compile(r"[\u3040-\u9fff]|[^\W\u3040-\u9fff]+")
_MAX_WORD_SHARE = 0.1  # of the sources. A commoner word tells nothing
_FINDINGS = {
    "identical": "the sides are identical in {:,} of {:,} pairs",
    "shifted": "the sides look shifted against each other in about {:,} of {:,} pairs",
    "unrelated": "the sides look unrelated, as when one is sorted or shuffled, in about {:,} of {:,} pairs",
}


@dataclass
class Alignment:
    """Counts a corpus's suspect pairs, a window of neighbouring lines at a time."""

    pairs: int = 0
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_WORRYING_SHARE, 0))
    first: dict[str, str] = field(default_factory=dict)  # where each was first seen
    unrelated_sentences: int = 0  # of the unrelated pairs, those that are too long to be words or names

    def add(self, shard: str, chunk: Chunk, sources: pa.Array, targets: pa.Array) -> None:
        """Looks at one chunk. `sources` and `targets` are its sides, in Arrow."""
        self.pairs += len(chunk)
        same = np.flatnonzero(np.fromiter(map(eq, chunk.sources, chunk.targets), bool) & (_bytes(sources) > 0))
        if len(same):
            self._note("identical", len(same), f"first at {shard}, line {chunk.lines[same[0]]}")
        if len(chunk) < _MIN_PAIRS:
            return
        size = len(chunk) // ceil(len(chunk) / _WINDOW_PAIRS)
        correlations = _correlations(_features(sources, size), _features(targets, size))
        aligned = correlations[:, len(_SHIFTS) // 2]
        best = correlations.max(1)
        shifted = (best > max(_CLEAR_CORRELATION, 3.5 / size**0.5)) & (best > aligned + _SHIFT_MARGIN)
        # In a corpus that is sorted by length, every small shift correlates as well as none.
        is_uncorrelated = (aligned - np.median(correlations, axis=1) < _NO_CORRELATION) & (aligned < _CLEAR_CORRELATION)
        can_tell = (best > -1) & (size > _WINDOW_PAIRS // 2)
        unrelated = ~shifted & is_uncorrelated & can_tell
        if len(found := np.flatnonzero(shifted)):
            shift = int(_SHIFTS[correlations[found[0]].argmax()])
            self._note("shifted", len(found) * size, _place(shard, chunk.lines[found[0] * size], shift))
        if len(found := np.flatnonzero(unrelated)):
            self._look_closer(shard, chunk, [slice(each * size, (each + 1) * size) for each in found.tolist()])

    def _look_closer(self, shard: str, chunk: Chunk, windows: list[slice]) -> None:
        """Examines windows whose lengths match at no small shift: they may be summaries, or shifted further."""
        probed = windows[:: ceil(len(windows) / _PROBED_WINDOWS)]
        if any(_shares_words(chunk.sources[rows], chunk.targets[rows]) for rows in probed):
            return
        sizes = [_bytes(pa.array(side)) for side in (chunk.sources, chunk.targets)]
        shift = next(filter(None, (_distant_shift(sizes[0], sizes[1], rows) for rows in probed)), None)
        count = sum(rows.stop - rows.start for rows in windows)
        self._note("shifted" if shift else "unrelated", count, _place(shard, chunk.lines[probed[0].start], shift))
        if not shift and min(np.median(side) for side in sizes) >= _MIN_SENTENCE_BYTES:
            self.unrelated_sentences += count

    def warnings(self) -> list[str]:
        return [self._warning(kind) for kind, share in _WORRYING_SHARE.items() if self._exceeds(kind, share)]

    @property
    def badly_shifted(self) -> str | None:
        """The warning, if so much is affected that a model would be spoiled."""
        if self._exceeds("shifted", _RUINOUS_SHIFTED_SHARE):
            return self._warning("shifted")
        if self.unrelated_sentences > _RUINOUS_UNRELATED_SHARE * self.pairs:
            return self._warning("unrelated")
        return None

    def _exceeds(self, kind: str, share: float) -> bool:
        return self.counts[kind] > share * self.pairs

    def _warning(self, kind: str) -> str:
        return f"{_FINDINGS[kind].format(self.counts[kind], self.pairs)}; {self.first[kind]}"

    def _note(self, kind: str, count: int, where: str) -> None:
        self.counts[kind] += count
        self.first.setdefault(kind, where)


def _place(shard: str, line: int, shift: int | None) -> str:
    place = f"first near {shard}, line {line}"
    return f"{place}, where source line n matches target line n{shift:+}" if shift else place


def _shares_words(source_lines: Sequence[str], target_lines: Sequence[str]) -> bool:
    sources, targets = ([set(_WORD.findall(line.lower())) for line in side] for side in (source_lines, target_lines))
    counts = Counter(word for words in sources for word in words)
    common = {word for word, count in counts.items() if count > _MAX_WORD_SHARE * len(sources)}
    targets = [words - common for words in targets]
    own = sum(len(source & target) for source, target in zip(sources, targets, strict=True))
    neighbours = sum(len(source & target) for source, target in zip(sources[1:], targets, strict=False))
    return own > 1.5 * neighbours + 0.1 * len(sources)


def _distant_shift(source_sizes: NDArray[np.int32], target_sizes: NDArray[np.int32], rows: slice) -> int | None:
    """The shift at which the lengths of these sources match those of some targets of the chunk."""
    source = np.log1p(source_sizes[rows])
    target = np.log1p(target_sizes)
    source -= source.mean()
    averaging = np.full(len(source), 1 / len(source))
    variances = np.correlate(target**2, averaging) - np.correlate(target, averaging) ** 2
    spreads = np.sqrt(variances.clip(min=_MIN_SPREAD**2)) * max(float(source.std()), _MIN_SPREAD)
    correlations = np.correlate(target, source) / len(source) / spreads
    return int(correlations.argmax()) - rows.start if correlations.max() > _CLEAR_FROM_AFAR else None


def _bytes(lines: pa.Array) -> NDArray[np.int32]:
    return pc.binary_length(lines).to_numpy()


def _features(lines: pa.Array, size: int) -> NDArray[np.floating]:
    """[features, windows, size], standardised. One that hardly varies in a window is all zero there."""
    asks = pc.or_(pc.ends_with(lines, "?"), pc.ends_with(lines, "？")).to_numpy(zero_copy_only=False)
    values = np.stack([np.log1p(_bytes(lines)), asks], dtype=np.float32)[:, : len(lines) // size * size]
    values = values.reshape(2, -1, size)
    values -= values.mean(-1, keepdims=True)
    spread = values.std(-1, keepdims=True)
    least = np.array([_MIN_SPREAD, (_MIN_QUESTIONS / size) ** 0.5])[:, None, None]
    return values / np.where(spread > least, spread, np.inf)


def _correlations(source: NDArray[np.floating], target: NDArray[np.floating]) -> NDArray[np.floating]:
    """[windows, shifts], by the feature that shows the most; -1 where none can show anything."""
    size = source.shape[-1]
    reach = int(_SHIFTS[-1])
    padded = np.pad(target, ((0, 0), (0, 0), (reach, reach)))
    shifted = np.lib.stride_tricks.sliding_window_view(padded, size, axis=-1)
    each = np.einsum("fsn,fskn->fsk", source, shifted) / size
    return np.where(source.any(-1, keepdims=True) & target.any(-1, keepdims=True), each, -1).max(0)
