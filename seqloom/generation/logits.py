"""Logits processors: hooks that change each step's log-probabilities before a token is chosen."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import NamedTuple, Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

_NO_TOKEN = -1


class Rows(NamedTuple):
    """What each row of a step is decoding."""

    sentences: Tensor  # [rows], numbered in the order in which they entered the decoder
    positions: Tensor  # [rows], of the token that is being chosen, from 0


class LogitsProcessor(Protocol):
    def __call__(self, log_probs: Tensor, rows: Rows) -> None:
        """Changes log_probs [rows, vocab] in place."""


@dataclass(frozen=True)
class SuppressTokens:
    """These tokens are never chosen."""

    ids: list[int]

    def __call__(self, log_probs: Tensor, rows: Rows) -> None:
        log_probs[:, self.ids] = -inf


@dataclass(frozen=True)
class LengthLimits:
    """An output has at least one token, and with EOS at most its sentence's limit."""

    limits: Tensor  # [sentences]
    eos: int

    def __call__(self, log_probs: Tensor, rows: Rows) -> None:
        log_probs[:, self.eos].masked_fill_(rows.positions == 0, -inf)
        is_last = self.limits[rows.sentences] == rows.positions + 1
        _force(log_probs, torch.where(is_last, self.eos, _NO_TOKEN))


class TargetPrefix:
    """Each sentence's output begins with the given tokens."""

    def __init__(self, prefixes: Sequence[Sequence[int]], device: torch.device) -> None:
        rows = [torch.tensor([*prefix, _NO_TOKEN]) for prefix in prefixes]
        self._tokens = pad_sequence(rows, batch_first=True, padding_value=_NO_TOKEN).to(device)

    def __call__(self, log_probs: Tensor, rows: Rows) -> None:
        positions = rows.positions.clamp(max=self._tokens.shape[1] - 1)
        _force(log_probs, self._tokens[rows.sentences, positions])


def _force(log_probs: Tensor, tokens: Tensor) -> None:
    """Leaves each row only its token, if it has one."""
    rows = (tokens != _NO_TOKEN).nonzero()[:, 0]
    if len(rows):
        kept = log_probs[rows, tokens[rows]]
        log_probs[rows] = -inf
        log_probs[rows, tokens[rows]] = kept
