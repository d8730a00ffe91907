"""Lays packed sentences out in bins of a few each, for attention kernels that need rectangles."""

from collections.abc import Callable
from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqloom.batch import Bins, Ints, round_up, starts_of

Lengths = tuple[Ints, Ints]  # of the queries' and the keys' sentences
Relative = Callable[[Tensor], Tensor]  # distances [...] -> biases [heads, ...]

TILE = 128  # FlexAttention's block
_CPU_WIDTH_STEP = 32  # two of its vectors. Softmax is several times slower on a row that ends in a part of one
_MIN_GPU_WIDTH = 64
# A GPU's number of bins is rounded up, since kernels and graphs serve one shape.
_COUNT_BITS = 4
_MIN_COUNT_STEP = 2


def tight_bins(lengths: Lengths, heads: int) -> tuple[Bins, Bins]:
    """The CPU's bins: each bin is as narrow as it can be, and its slots are [heads, width]."""
    places, widths = fill_bins(*lengths, _CPU_WIDTH_STEP)
    shapes = tuple((len(list(run)), width) for width, run in groupby(widths))
    return _both_sides(lengths, places, shapes, heads)


def uniform_bins(lengths: Lengths) -> tuple[Bins, Bins]:
    """The bins for SDPA on a GPU: one width, which is a power of two, so that one kernel call serves all bins."""
    longest = max(int(side.max(initial=_MIN_GPU_WIDTH)) for side in lengths)
    width = 2 ** (longest - 1).bit_length()
    places, widths = fill_bins(*lengths, width)
    return _both_sides(lengths, places, ((round_up(len(widths), _COUNT_BITS, _MIN_COUNT_STEP), width),), 1)


def tiled_bins(lengths: Lengths) -> tuple[Bins, Bins]:
    """The bins for FlexAttention: one sequence, in which a bin is one tile, or a few for a longer sentence."""
    places, widths = fill_bins(*lengths, TILE)
    sizes = np.array(widths) // TILE
    count = round_up(int(sizes.sum()), _COUNT_BITS, _MIN_COUNT_STEP)
    sizes = np.append(sizes, np.ones(count - sizes.sum(), sizes.dtype))
    tiles = np.repeat([starts_of(sizes), sizes], sizes, axis=1).astype(np.int32)
    return _both_sides(lengths, places, ((1, count * TILE),), 1, torch.from_numpy(tiles))


def fill_bins(queries: Ints, keys: Ints, width_step: int) -> tuple[Ints, list[int]]:
    """Each sentence's first place on both sides [2, sentences], with the bins end to end, and their widths, falling.

    The longest sentence that is left opens a bin, and the shortest ones fill it.
    """
    order = np.lexsort((keys, queries, -np.maximum(queries, keys)))  # the bins depend on the lengths alone
    query_lengths = queries[order].tolist()
    key_lengths = keys[order].tolist()
    query_places = [0] * len(order)
    key_places = [0] * len(order)
    widths = []
    start = 0
    first = 0
    last = len(order) - 1
    while first <= last:
        query = query_lengths[first]
        key = key_lengths[first]
        width = -(-max(query, key) // width_step) * width_step
        query_places[first] = key_places[first] = start
        first += 1
        while first <= last and query + query_lengths[last] <= width and key + key_lengths[last] <= width:
            query_places[last] = start + query
            key_places[last] = start + key
            query += query_lengths[last]
            key += key_lengths[last]
            last -= 1
        widths.append(width)
        start += width
    places = np.empty((2, len(order)), np.int64)
    places[:, order] = query_places, key_places
    return places, widths


def pad(x: Tensor, bins: Bins) -> Tensor:
    """[rows, width of a row] -> [slots, the same]."""
    return _Gather.apply(x, bins.row_of_slot, bins.slot_of_row, None)


def unpad(x: Tensor, bins: Bins) -> Tensor:
    """The inverse of `pad`."""
    return _Gather.apply(x, bins.slot_of_row, bins.row_of_slot, bins.padding)


def sees(query_sentence: Tensor, key_sentence: Tensor) -> Tensor:
    """Whether a query attends to a key of its bin. Padding sees all, since softmax fails on an empty row."""
    return (query_sentence == key_sentence) | (query_sentence < 0)


def bin_masks(queries: Bins, keys: Bins, causal: bool) -> list[Tensor]:
    """For each width, [bins, 1, width, width]: true where a query sees a key."""
    masks = []
    start = 0
    for count, width in queries.shapes:
        places = slice(start, start + count * width)
        mask = sees(queries.sentences[places].view(count, 1, width, 1), keys.sentences[places].view(count, 1, 1, width))
        masks.append(mask.tril() if causal else mask)
        start = places.stop
    return masks


def relative_square(relative: Relative | None, bins: Bins) -> Tensor | None:
    """The bias [heads, widest, widest]. A sentence lies in one piece, so places in a bin give its distances."""
    if relative is None:
        return None
    places = torch.arange(bins.shapes[0][1], device=bins.sentences.device)
    # The table has its heads last. SDPA's fused kernels refuse a bias whose last stride is not 1.
    return relative(places - places[:, None]).contiguous()


def additive_mask(mask: Tensor, relative: Tensor | None, dtype: torch.dtype) -> Tensor:
    """[bins, 1 or heads, width, width]: what is added to the attention scores."""
    width = mask.shape[-1]
    seen = mask.new_zeros((), dtype=dtype) if relative is None else relative[:, :width, :width].to(dtype)
    return torch.where(mask, seen, -torch.inf)


def _both_sides(
    lengths: Lengths, places: Ints, shapes: tuple[tuple[int, int], ...], heads: int, tiles: Tensor | None = None
) -> tuple[Bins, Bins]:
    queries = _one_side(lengths[0], places[0], shapes, heads, tiles)
    if lengths[1] is lengths[0]:
        return queries, queries
    return queries, _one_side(lengths[1], places[1], shapes, heads, tiles)


def _one_side(
    lengths: Ints, first_places: Ints, shapes: tuple[tuple[int, int], ...], heads: int, tiles: Tensor | None
) -> Bins:
    counts, widths = np.array(shapes).T
    places = np.repeat(first_places - starts_of(lengths), lengths) + np.arange(lengths.sum())
    sentences = np.full(counts @ widths, -1, np.int32)
    sentences[places] = np.repeat(np.arange(len(lengths)), lengths)

    # A bin's slots are [heads, width], so a token's heads lie a bin's width apart.
    bin_widths = np.repeat(widths, counts)
    width = np.repeat(bin_widths, bin_widths)[places]
    bin_start = np.repeat(starts_of(bin_widths), bin_widths)[places]
    first_slot = bin_start * heads + places - bin_start
    slot_of_row = (first_slot[:, None] + width[:, None] * np.arange(heads)).ravel()
    row_of_slot = np.full(len(sentences) * heads, -1)
    row_of_slot[slot_of_row] = np.arange(len(slot_of_row))
    padding = np.flatnonzero(row_of_slot < 0)
    row_of_slot[padding] = 0
    return Bins(
        shapes=shapes,
        heads=heads,
        sentences=torch.from_numpy(sentences),
        row_of_slot=torch.from_numpy(row_of_slot),
        slot_of_row=torch.from_numpy(slot_of_row),
        padding=torch.from_numpy(padding),
        tiles=tiles,
    )


class _Gather(torch.autograd.Function):
    """Row selection whose gradient is the inverse selection, since padding neither gives nor takes any.

    Autograd's own would scatter and add, which is slower, and not repeatable on CUDA.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, index: Tensor, inverse: Tensor, unused: Tensor | None) -> Tensor:
        ctx.save_for_backward(inverse, unused)
        return x.index_select(0, index)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        inverse, unused = ctx.saved_tensors
        grad = grad.index_select(0, inverse)
        return grad if unused is None else grad.index_fill_(0, unused, 0), None, None, None
