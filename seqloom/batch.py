"""Sentences as the model takes them: end to end in flat tensors, with no padding between them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

PAD, BOS, EOS, UNK = 0, 1, 2, 3

Ints = NDArray[np.int64]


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

    @classmethod
    def of(cls, ids: Ints, lengths: Ints) -> Self:
        positions = np.where(ids == PAD, 0, positions_in(lengths))  # filler may outrun a position table
        offsets = np.append(0, np.cumsum(lengths)).astype(np.int32)
        return cls(torch.from_numpy(ids), torch.from_numpy(positions), torch.from_numpy(offsets), lengths)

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
    def of(cls, source: tuple[Ints, Ints], target: tuple[Ints, Ints], multiple: int = 0) -> Self:
        """Pack two sides, each given as (ids, lengths) with EOS included.

        With `multiple`, a last pair of filler rounds both token counts up to it. Matrix kernels are
        tuned and cached by shape, so a few shapes run much faster than a new one at every pass.
        """
        if multiple:
            source, target = _fill(*source, multiple), _fill(*target, multiple)
        labels, lengths = target
        inputs = np.roll(labels, 1)
        inputs[starts_of(lengths)] = BOS
        inputs[labels == PAD] = PAD
        return cls(Packed.of(*source), Packed.of(inputs, lengths), torch.from_numpy(labels))

    @classmethod
    def from_lists(cls, sources: Sequence[Sequence[int]], targets: Sequence[Sequence[int]], multiple: int = 0) -> Self:
        return cls.of(_end_to_end(sources), _end_to_end(targets), multiple)

    def to(self, device: torch.device) -> Self:
        features = None if self.features is None else _send(self.features, device)
        return type(self)(self.source.to(device), self.target.to(device), _send(self.labels, device), features)


def _end_to_end(sentences: Sequence[Sequence[int]]) -> tuple[Ints, Ints]:
    ids = [token for sentence in sentences for token in sentence]
    return np.array(ids, np.int64), np.array([len(sentence) for sentence in sentences], np.int64)


def _fill(ids: Ints, lengths: Ints, multiple: int) -> tuple[Ints, Ints]:
    filler = multiple - len(ids) % multiple  # never 0: flash attention is unsafe on an empty sentence
    return np.append(ids, np.full(filler, PAD)), np.append(lengths, filler)


def _send(tensor: Tensor, device: torch.device) -> Tensor:
    return (tensor.pin_memory() if device.type == "cuda" else tensor).to(device, non_blocking=True)
