"""Notices sides that are identical, shifted against each other, or unrelated, from the text alone.

A sentence and its translation are about as long, and both or neither are questions. Where that holds
for lines a few apart, and not for those side by side, the sides have shifted.
"""

from dataclasses import dataclass, field
from operator import eq

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from seqloom.data.sources import Chunk

_STRETCH_PAIRS, _LEAST_PAIRS = 256, 24
_SHIFTS = np.arange(-8, 9)
_LEAST_QUESTIONS = 8
_LEAST_SPREAD = 0.15  # of log lengths. In a corpus sorted by length, a stretch has none
_CLEAR, _MARGIN, _NONE = 0.35, 0.3, 0.15  # correlations
_WORRYING_SHARE = {"identical": 0.2, "shifted": 0.0, "unrelated": 0.1}
_RUINOUS_SHARE = 0.2
_FINDINGS = {
    "identical": "the sides are identical in {:,} of {:,} pairs",
    "shifted": "the sides look shifted against each other in about {:,} of {:,} pairs",
    "unrelated": "the sides look unrelated, or shifted by many lines, in about {:,} of {:,} pairs",
}


@dataclass
class Alignment:
    pairs: int = 0
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(_WORRYING_SHARE, 0))
    first: dict[str, str] = field(default_factory=dict)  # where each was first seen

    def add(self, shard: str, chunk: Chunk, sources: pa.Array, targets: pa.Array) -> None:
        """`sources` and `targets` are the chunk's, in Arrow."""
        self.pairs += len(chunk)
        same = np.flatnonzero(np.fromiter(map(eq, chunk.sources, chunk.targets), bool) & (_bytes(sources) > 0))
        if len(same):
            self._note("identical", len(same), f"first at {shard}, line {chunk.lines[same[0]]}")
        if len(chunk) < _LEAST_PAIRS:
            return
        size = len(chunk) // -(-len(chunk) // _STRETCH_PAIRS)
        correlations = _correlations(_features(sources, size), _features(targets, size))
        aligned, best = correlations[:, len(_SHIFTS) // 2], correlations.max(1)
        shifted = (best > max(_CLEAR, 3.5 / size**0.5)) & (best > aligned + _MARGIN)
        unrelated = (
            ~shifted & (aligned - np.median(correlations, axis=1) < _NONE) & (best > -1) & (size > _STRETCH_PAIRS // 2)
        )
        for kind, found in (("shifted", np.flatnonzero(shifted)), ("unrelated", np.flatnonzero(unrelated))):
            if len(found):
                shift = _SHIFTS[correlations[found[0]].argmax()]
                how = f", where source line n matches target line n{shift:+}" * (kind == "shifted")
                self._note(kind, len(found) * size, f"first near {shard}, line {chunk.lines[found[0] * size]}{how}")

    def warnings(self) -> list[str]:
        return [self._warning(kind) for kind, share in _WORRYING_SHARE.items() if self._exceeds(kind, share)]

    @property
    def badly_shifted(self) -> str | None:
        """The warning, if so much is affected that a model would be spoiled."""
        return self._warning("shifted") if self._exceeds("shifted", _RUINOUS_SHARE) else None

    def _exceeds(self, kind: str, share: float) -> bool:
        return self.counts[kind] > share * self.pairs

    def _warning(self, kind: str) -> str:
        return f"{_FINDINGS[kind].format(self.counts[kind], self.pairs)}; {self.first[kind]}"

    def _note(self, kind: str, count: int, where: str) -> None:
        self.counts[kind] += count
        self.first.setdefault(kind, where)


def _bytes(lines: pa.Array) -> NDArray[np.int32]:
    return pc.binary_length(lines).to_numpy()


def _features(lines: pa.Array, size: int) -> NDArray[np.floating]:
    """[features, stretches, size], standardised. One that hardly varies in a stretch is all zero there."""
    asks = pc.or_(pc.ends_with(lines, "?"), pc.ends_with(lines, "？")).to_numpy(zero_copy_only=False)
    values = np.stack([np.log1p(_bytes(lines)), asks], dtype=np.float32)[:, : len(lines) // size * size]
    values = values.reshape(2, -1, size)
    values -= values.mean(-1, keepdims=True)
    spread = values.std(-1, keepdims=True)
    least = np.array([_LEAST_SPREAD, (_LEAST_QUESTIONS / size) ** 0.5])[:, None, None]
    return values / np.where(spread > least, spread, np.inf)


def _correlations(source: NDArray[np.floating], target: NDArray[np.floating]) -> NDArray[np.floating]:
    """[stretches, shifts], by the feature that shows the most; -1 where none can show anything."""
    size, reach = source.shape[-1], int(_SHIFTS[-1])
    padded = np.pad(target, ((0, 0), (0, 0), (reach, reach)))
    shifted = np.lib.stride_tricks.sliding_window_view(padded, size, axis=-1)
    each = np.einsum("fsn,fskn->fsk", source, shifted) / size
    return np.where(source.any(-1, keepdims=True) & target.any(-1, keepdims=True), each, -1).max(0)
