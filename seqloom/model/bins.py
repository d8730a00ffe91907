"""Lays packed sentences out in rows of a few widths, for attention kernels that need rectangles."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqloom.batch import Ints, Packed

WIDTH_STEP = 32  # two of the CPU's vectors. Softmax is several times slower on a row that ends in a part of one


def fill_bins(queries: Ints, keys: Ints) -> tuple[Ints, Ints, list[int]]:
    """Each sentence's first place on both sides, with the bins end to end, and the bins' widths, falling.

    The longest sentence that is left opens a bin, and the shortest ones fill it.
    """
    order = np.argsort(-np.maximum(queries, keys), kind="stable").tolist()
    lengths = list(zip(queries.tolist(), keys.tolist(), strict=True))
    places, widths, start, first, last = np.empty((2, len(order)), np.int64), [], 0, 0, len(order) - 1
    while first <= last:
        query, key = lengths[order[first]]
        width = -(-max(query, key) // WIDTH_STEP) * WIDTH_STEP
        places[:, order[first]] = start
        first += 1
        while first <= last and max(query + (more := lengths[order[last]])[0], key + more[1]) <= width:
            places[:, order[last]] = start + query, start + key
            query, key, last = query + more[0], key + more[1], last - 1
        widths.append(width)
        start += width
    return places[0], places[1], widths


class Grid:
    """Moves tokens between [tokens, heads, head_dim] and flat rows: for each width, [bins, heads, width]."""

    def __init__(self, packed: Packed, first_places: Ints, widths: list[int], heads: int) -> None:
        lengths, self.heads = packed.lengths, heads
        tokens = np.arange(lengths.sum())
        places = np.repeat(first_places - (np.cumsum(lengths) - lengths), lengths) + tokens
        token_at, sentence_at = np.zeros(sum(widths), np.int64), np.full(sum(widths), -1, np.int64)
        token_at[places], sentence_at[places] = tokens, np.repeat(np.arange(len(lengths)), lengths)

        self.sentences: list[Ints] = []  # for each width, [bins, width]: whose token is there, or -1
        rows, real, start = [], [], 0  # for each flat row: its row of [tokens * heads], and if it is a token
        for width in dict.fromkeys(widths):
            part = slice(start, start := start + width * widths.count(width))
            self.sentences.append(sentence_at[part].reshape(-1, width))
            rows.append(token_at[part].reshape(-1, 1, width) * heads + np.arange(heads)[:, None])
            real.append(np.broadcast_to(self.sentences[-1][:, None] >= 0, rows[-1].shape).ravel())
        row, is_real = np.concatenate([each.ravel() for each in rows]), np.concatenate(real)
        place = np.empty(len(tokens) * heads, np.int64)
        place[row[is_real]] = np.flatnonzero(is_real)
        self._row, self._place, self._padding = (
            torch.from_numpy(index).to(packed.ids.device) for index in (row, place, np.flatnonzero(~is_real))
        )

    def pad(self, x: Tensor) -> Tensor:
        return _Gather.apply(x.flatten(0, 1), self._row, self._place, None)

    def unpad(self, flat: Tensor) -> Tensor:
        return _Gather.apply(flat, self._place, self._row, self._padding).unflatten(0, (-1, self.heads))


class _Gather(torch.autograd.Function):
    """Row selection whose gradient is the inverse selection, since padding neither gives nor takes any.

    Autograd's own would scatter and add, which is slower, and not repeatable on CUDA.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, unused: Tensor | None) -> Tensor:
        ctx.inverse, ctx.unused = inverse, unused
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        grad = grad.index_select(0, ctx.inverse)
        return grad if ctx.unused is None else grad.index_fill_(0, ctx.unused, 0), None, None, None
