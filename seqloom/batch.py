"""Sentences as the model takes them: end to end in flat tensors, with no padding between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields, is_dataclass, replace
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from seqloom.device import backend_of

PAD, BOS, EOS, UNK = 0, 1, 2, 3

Ints = NDArray[np.int64]
Fill = Callable[[Ints, Ints], list[Ints]]  # both sides' lengths -> those of their filler, which has no loss

_MULTIPLE = 64
_TOKEN_BITS, _PAIR_BITS, _LEAST_PAIR_STEP = 7, 3, 16
_LEAST_BOUND, _LONGEST_FILLER = 256, 32
_ALIGNMENT = 64  # bytes, of each tensor in a batch's buffer


def starts_of(lengths: Ints) -> Ints:
    return np.cumsum(lengths) - lengths


def positions_in(lengths: Ints) -> Ints:
    """Each token's index in its own sentence: lengths 2, 3 give 0, 1, 0, 1, 2."""
    return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)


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
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sentence
    offsets: Tensor  # [sentences + 1], int32
    lengths: Ints  # [sentences], on the host, so that reading it never waits for a GPU
    bound: int  # no sentence is longer. It is a power of two, so that few batches differ in it
    # What the loader has prepared for attention. Whatever is missing is worked out in the forward pass.
    kernel: str | None = None  # as `hardware.attention`
    joint_bins: Bins | None = None  # in which each sentence has the same bin as the other side's
    own_bins: Bins | None = None  # tighter ones, for self-attention

    @classmethod
    def of(cls, ids: Ints, lengths: Ints) -> Self:
        positions = np.where(ids == PAD, 0, positions_in(lengths))  # filler may outrun a position table
        offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
        bound = 2 ** int(lengths.max(initial=_LEAST_BOUND) - 1).bit_length()
        return cls(torch.from_numpy(ids), torch.from_numpy(positions), torch.from_numpy(offsets), lengths, bound)

    @classmethod
    def from_lists(cls, sentences: Sequence[Sequence[int]]) -> Self:
        return cls.of(*_end_to_end(sentences))

    def to(self, device: torch.device) -> Self:
        return send(self, device)


@dataclass(frozen=True)
class Batch:
    source: Packed  # each sentence ends with EOS
    target: Packed  # the decoder's input: BOS, then the sentence
    labels: Tensor  # [target tokens]: the sentence, then EOS; PAD, which has no loss, on filler
    features: Tensor | None = None  # [source tokens, width], where a token is more than an id, as a patch is

    @classmethod
    def of(cls, source: tuple[Ints, Ints], target: tuple[Ints, Ints], fill: Fill | None = None) -> Self:
        """Pack two sides, each given as (ids, lengths) with EOS included."""
        if fill:
            after_source, after_target = fill(source[1], target[1])
            source, target = _with_filler(*source, after_source), _with_filler(*target, after_target)
        labels, lengths = target
        inputs = np.roll(labels, 1)
        inputs[starts_of(lengths)] = BOS
        inputs[labels == PAD] = PAD
        return cls(Packed.of(*source), Packed.of(inputs, lengths), torch.from_numpy(labels))

    @classmethod
    def from_lists(
        cls, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]], fill: Fill | None = None
    ) -> Self:
        return cls.of(_end_to_end(sources), _end_to_end(targets), fill)

    def to(self, device: torch.device) -> Self:
        return send(self, device)


def send(parts: Any, device: torch.device) -> Any:
    """A `Batch`, `Packed` or `Bins` on the device, in one transfer."""
    backend = backend_of(device)
    if not backend.is_accelerator:
        return parts
    return in_buffer(parts, backend.send(as_buffer(parts), device))


def as_buffer(parts: Any) -> Tensor:
    """The bytes of all its tensors, which must be on the host."""
    chunks = []
    for tensor in tensors_of(parts):
        chunks.append(tensor.numpy().reshape(-1).view(np.uint8))
        chunks.append(np.zeros(-tensor.nbytes % _ALIGNMENT, np.uint8))
    return torch.from_numpy(np.concatenate(chunks))


def in_buffer(parts: Any, buffer: Tensor) -> Any:
    """A copy whose tensors are views of a buffer that `as_buffer` made."""
    start = 0

    def view(tensor: Tensor) -> Tensor:
        nonlocal start
        found = buffer[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
        start += tensor.nbytes + -tensor.nbytes % _ALIGNMENT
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
        return replace(parts, **{each.name: _map_tensors(change, getattr(parts, each.name)) for each in fields(parts)})
    return parts


def round_tokens(source: Ints, target: Ints) -> list[Ints]:
    """One pair, which rounds both token counts up. Matrix kernels are tuned and cached by shape."""
    return [np.array([_MULTIPLE - side.sum() % _MULTIPLE]) for side in (source, target)]


def fix_shape(source: Ints, target: Ints) -> list[Ints]:
    """Pairs that round the number of pairs up too, since CUDA graphs and cuDNN's plans each serve one shape."""
    counts = [int(side.sum()) for side in (source, target)]
    # Enough pairs that each is short, or filler would widen the attention bins.
    least_pairs = max(1, 2 ** (max(counts).bit_length() - _TOKEN_BITS) // _LONGEST_FILLER)
    pairs = rounded_up(len(source) + int(least_pairs), _PAIR_BITS, _LEAST_PAIR_STEP) - len(source)
    # Each gets a token or more: flash attention is unsafe on an empty sentence.
    tokens = [rounded_up(count + pairs, _TOKEN_BITS, _MULTIPLE) - count for count in counts]
    return [(np.arange(pairs) + each) // pairs for each in tokens]


def rounded_up(count: int, bits: int, least_step: int) -> int:
    """`count` rounded up to its leading `bits`."""
    return count + -count % max(least_step, 2 ** (count.bit_length() - bits))


def _end_to_end(sentences: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
    ids = [token for sentence in sentences for token in sentence]
    return np.array(ids, np.int64), np.array([len(sentence) for sentence in sentences], np.int64)


def _with_filler(ids: Ints, lengths: Ints, filler: Ints) -> tuple[Ints, Ints]:
    return np.append(ids, np.full(filler.sum(), PAD)), np.append(lengths, filler)
