"""Sentences as the model takes them: end to end in flat tensors, with no padding between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PAD, BOS, EOS, UNK = 0, 1, 2, 3

Ints = NDArray[np.int64]
Fill = Callable[[Ints, Ints], list[Ints]]  # both sides' lengths -> those of their filler, which has no loss

_MULTIPLE = 64
_TOKEN_BITS, _PAIR_BITS, _LEAST_PAIR_STEP = 7, 3, 16
_LEAST_BOUND = 256


def starts_of(lengths: Ints) -> Ints:
    return np.cumsum(lengths) - lengths


def positions_in(lengths: Ints) -> Ints:
    """Each token's index in its own sentence: lengths 2, 3 give 0, 1, 0, 1, 2."""
    return np.arange(lengths.sum()) - np.repeat(starts_of(lengths), lengths)


@dataclass(frozen=True)
class Packed:
    ids: Tensor  # [tokens]
    positions: Tensor  # [tokens], from 0 in each sentence
    offsets: Tensor  # [sentences + 1], int32
    lengths: Ints  # [sentences], on the host, so that reading it never waits for a GPU
    bound: int  # no sentence is longer. It is a power of two, so that few batches differ in it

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
        ids, positions, offsets = (_send(each, device) for each in (self.ids, self.positions, self.offsets))
        return replace(self, ids=ids, positions=positions, offsets=offsets)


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

    @property
    def tensors(self) -> list[Tensor]:
        sides = [each for side in (self.source, self.target) for each in (side.ids, side.positions, side.offsets)]
        return [*sides, self.labels, *([] if self.features is None else [self.features])]

    def to(self, device: torch.device) -> Self:
        features = None if self.features is None else _send(self.features, device)
        return type(self)(self.source.to(device), self.target.to(device), _send(self.labels, device), features)


def round_tokens(source: Ints, target: Ints) -> list[Ints]:
    """One pair, which rounds both token counts up. Matrix kernels are tuned and cached by shape."""
    return [np.array([_MULTIPLE - side.sum() % _MULTIPLE]) for side in (source, target)]


def fix_shape(source: Ints, target: Ints) -> list[Ints]:
    """Pairs that round the number of pairs up too, since CUDA graphs and cuDNN's plans each serve one shape."""
    pairs = _rounded_up(len(source) + 1, _PAIR_BITS, _LEAST_PAIR_STEP) - len(source)
    counts = [int(side.sum()) for side in (source, target)]
    # Each gets a token or more: flash attention is unsafe on an empty sentence.
    tokens = [_rounded_up(count + pairs, _TOKEN_BITS, _MULTIPLE) - count for count in counts]
    return [(np.arange(pairs) + each) // pairs for each in tokens]


def _rounded_up(count: int, bits: int, least_step: int) -> int:
    """To its leading `bits`."""
    return count + -count % max(least_step, 2 ** (count.bit_length() - bits))


def _end_to_end(sentences: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
    ids = [token for sentence in sentences for token in sentence]
    return np.array(ids, np.int64), np.array([len(sentence) for sentence in sentences], np.int64)


def _with_filler(ids: Ints, lengths: Ints, filler: Ints) -> tuple[Ints, Ints]:
    return np.append(ids, np.full(filler.sum(), PAD)), np.append(lengths, filler)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
