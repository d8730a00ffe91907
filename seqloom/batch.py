"""Batches as the model takes them: sentences packed end to end in flat tensors, with no padding between them.

A batch may end in a few filler sentences, which round its shape up and have no loss.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.device import backend_of

Ints = NDArray[np.int64]
# Takes the source and the target lengths, and returns the lengths of each side's filler sentences.
Fill = Callable[[Ints, Ints], list[Ints]]

_FILLER_ID = 0  # any id would do, since masks say what is filler
_TOKEN_MULTIPLE = 64
_TOKEN_COUNT_BITS = 7
_PAIR_COUNT_BITS = 3
_PAIR_MULTIPLE = 16
_MIN_LENGTH_BOUND = 256
_MAX_FILLER_LENGTH = 32
_BUFFER_ALIGNMENT = 64  # bytes


@dataclass(frozen=True)
class Bins:
    """Where one side's tokens lie in bins of a few sentences each, for attention kernels that need rectangles.

    A row is a token, or with `heads` above 1 one head of a token. A slot is a row's place in the bins.
    """

    shapes: tuple[tuple[int, int], ...]  # the number of bins and their width, for each width
    heads: int
    sentences: Tensor  # [bins * width, of all shapes]: whose token is there, or -1 for padding
    row_of_slot: Tensor  # [slots]
    slot_of_row: Tensor  # [rows]
    padding: Tensor  # the slots that hold no row
    tiles: Tensor | None = None  # [2, tiles], for FlexAttention: the first tile of each one's bin, and their number


@dataclass(frozen=True)
class Packed:
    """Sentences end to end, with where each begins and ends."""

    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sentence
    is_real: Tensor  # [tokens], false on filler
    offsets: Tensor  # [sentences + 1], int32
    lengths: Ints  # [sentences], on the host, so that reading it never waits for a GPU
    length_bound: int  # no sentence is longer. It is a power of two, so that few batches differ in it
    # What the loader has prepared for attention. Whatever is missing is worked out in the forward pass.
    kernel: str | None = None  # as `hardware.attention`
    joint_bins: Bins | None = None  # in which each sentence has the same bin as the other side's
    own_bins: Bins | None = None  # tighter ones, for self-attention

    @classmethod
    def of(cls, ids: Ints, lengths: Ints, filler_lengths: Ints | None = None) -> Self:
        """Packs the flat `ids` of sentences with these `lengths`, followed by filler sentences."""
        real_tokens = len(ids)
        if filler_lengths is not None:
            ids = _with_filler(ids, filler_lengths)
            lengths = np.append(lengths, filler_lengths)
        is_real = np.arange(len(ids)) < real_tokens
        positions = np.where(is_real, positions_in(lengths), 0)  # filler may be longer than a position table
        offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
        longest = int(lengths.max(initial=_MIN_LENGTH_BOUND))
        return cls(
            ids=torch.from_numpy(ids),
            positions=torch.from_numpy(positions),
            is_real=torch.from_numpy(is_real),
            offsets=torch.from_numpy(offsets),
            lengths=lengths,
            length_bound=2 ** (longest - 1).bit_length(),
        )

    @classmethod
    def from_lists(cls, sentences: Sequence[Sequence[int]]) -> Self:
        return cls.of(*_flatten(sentences))

    def to(self, device: torch.device) -> Self:
        return send(self, device)


@dataclass(frozen=True)
class Batch:
    """One micro-batch of sources and targets."""

    source: Packed  # each sentence ends with EOS
    target: Packed  # the decoder's input: the start token, then the sentence
    labels: Tensor  # [target tokens]: the sentence, then EOS
    loss_mask: Tensor  # [target tokens], false on filler and on a target prefix
    features: Tensor | None = None  # [source tokens, width], where a token is more than an id, as an image patch is

    @classmethod
    def of(
        cls,
        source: tuple[Ints, Ints],
        target: tuple[Ints, Ints],
        fill: Fill | None = None,
        *,
        start_id: int,
        prefix_lengths: Ints | None = None,
    ) -> Self:
        """Packs two sides, each given as flat ids and lengths, with EOS included.

        `prefix_lengths` counts the first tokens of each target that are given to the decoder, and not predicted.
        """
        source_ids, source_lengths = source
        labels, target_lengths = target
        source_filler, target_filler = fill(source_lengths, target_lengths) if fill else (None, None)

        # Teacher forcing: the decoder's input is the target, shifted right by one.
        decoder_ids = np.roll(labels, 1)
        decoder_ids[starts_of(target_lengths)] = start_id
        decoder_input = Packed.of(decoder_ids, target_lengths, target_filler)

        loss_mask = decoder_input.is_real.numpy().copy()
        if prefix_lengths is not None:
            loss_mask[: len(labels)] = positions_in(target_lengths) >= np.repeat(prefix_lengths, target_lengths)
        if target_filler is not None:
            labels = _with_filler(labels, target_filler)
        return cls(
            source=Packed.of(source_ids, source_lengths, source_filler),
            target=decoder_input,
            labels=torch.from_numpy(labels),
            loss_mask=torch.from_numpy(loss_mask),
        )

    @classmethod
    def from_lists(
        cls,
        sources: Sequence[Sequence[int]],
        targets: Sequence[Sequence[int]],
        fill: Fill | None = None,
        *,
        start_id: int,
        prefix_lengths: Ints | None = None,
    ) -> Self:
        return cls.of(_flatten(sources), _flatten(targets), fill, start_id=start_id, prefix_lengths=prefix_lengths)

    @classmethod
    def of_filler(cls, fill: Fill) -> Self:
        """A batch with no real sentence, for a rank that has none."""
        return cls.from_lists([], [], fill, start_id=_FILLER_ID)

    def to(self, device: torch.device) -> Self:
        return send(self, device)


def starts_of(lengths: Ints) -> Ints:
    """Each sentence's first index: lengths 2, 3 give 0, 2."""
    return np.cumsum(lengths) - lengths


def positions_in(lengths: Ints) -> Ints:
    """Each token's index in its own sentence: lengths 2, 3 give 0, 1, 0, 1, 2."""
    return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)


def _flatten(sentences: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
    ids = [token for sentence in sentences for token in sentence]
    lengths = [len(sentence) for sentence in sentences]
    return np.array(ids, np.int64), np.array(lengths, np.int64)


def _with_filler(ids: Ints, filler_lengths: Ints) -> Ints:
    return np.append(ids, np.full(filler_lengths.sum(), _FILLER_ID))


# How much filler a batch gets


def round_tokens(source: Ints, target: Ints) -> list[Ints]:
    """Fills with one pair, which rounds both token counts up. Matmul kernels are tuned and cached by shape."""
    return [np.array([_TOKEN_MULTIPLE - side.sum() % _TOKEN_MULTIPLE]) for side in (source, target)]


def fix_shape(source: Ints, target: Ints) -> list[Ints]:
    """Fills so that the number of pairs is rounded up too, since a CUDA graph serves one shape."""
    token_counts = [int(side.sum()) for side in (source, target)]
    # There are enough filler pairs that each is short, or they would widen the attention bins.
    rounding_step = 2 ** (max(token_counts).bit_length() - _TOKEN_COUNT_BITS)
    min_pairs = int(max(1, rounding_step // _MAX_FILLER_LENGTH))
    pairs = round_up(len(source) + min_pairs, _PAIR_COUNT_BITS, _PAIR_MULTIPLE) - len(source)
    # Each gets a token or more, since flash attention is unsafe on an empty sentence.
    filler_tokens = [round_up(count + pairs, _TOKEN_COUNT_BITS, _TOKEN_MULTIPLE) - count for count in token_counts]
    return [(np.arange(pairs) + tokens) // pairs for tokens in filler_tokens]


def round_up(count: int, bits: int, min_step: int) -> int:
    """`count` rounded up to its leading `bits`, and to a multiple of `min_step`."""
    step = max(min_step, 2 ** (count.bit_length() - bits))
    return count + -count % step


# How a batch reaches a GPU


def send(parts: Any, device: torch.device) -> Any:
    """Moves a `Batch`, `Packed` or `Bins` to the device in one transfer."""
    backend = backend_of(device)
    if not backend.is_accelerator:
        return parts
    return in_buffer(parts, backend.send(as_buffer(parts), device))


def as_buffer(parts: Any) -> Tensor:
    """The bytes of all the tensors in `parts`, which must be on the host."""
    chunks = []
    for tensor in tensors_of(parts):
        chunks.append(tensor.numpy().reshape(-1).view(np.uint8))
        chunks.append(np.zeros(-tensor.nbytes % _BUFFER_ALIGNMENT, np.uint8))
    return torch.from_numpy(np.concatenate(chunks))


def in_buffer(parts: Any, buffer: Tensor) -> Any:
    """A copy of `parts` whose tensors are views of a buffer that `as_buffer` made."""
    start = 0

    def view(tensor: Tensor) -> Tensor:
        nonlocal start
        found = buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        start += tensor.nbytes + -tensor.nbytes % _BUFFER_ALIGNMENT
        return found.detach()  # or torch.compile would guard on the buffer's size too

    return _map_tensors(view, parts)


def tensors_of(parts: Any) -> list[Tensor]:
    found: list[Tensor] = []
    _map_tensors(found.append, parts)
    return found


def _map_tensors(change: Callable[[Tensor], Any], parts: Any) -> Any:
    if isinstance(parts, Tensor):
        return change(parts)
    if is_dataclass(parts) and not isinstance(parts, type):
        changed = {field.name: _map_tensors(change, getattr(parts, field.name)) for field in fields(parts)}
        return replace(parts, **changed)
    return parts
