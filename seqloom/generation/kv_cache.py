"""The KV cache of one decoder layer."""

import torch
from torch import Tensor

from seqloom.model.attention import KeyValue

GROWTH = 1.5
SPARE_STEPS = 4


class KVCache:
    """The keys and values of every token that any hypothesis of a sentence has had.

    Each step adds a slot for each hypothesis. Slots never move when the beam is reordered: a mask says whose they are.
    """

    def __init__(self) -> None:
        self._buffer: Tensor | None = None  # [2, sentences, heads, capacity, head_dim]
        self._slots = 0

    def append(self, key: Tensor, value: Tensor) -> KeyValue:
        """Adds [sentences, heads, hypotheses, head_dim], and returns all: [sentences, heads, slots, head_dim]."""
        sentences, heads, hypotheses, head_dim = key.shape
        start = self._slots
        self._slots += hypotheses
        if self._buffer is None or self._slots > self._buffer.shape[3]:
            capacity = int(GROWTH * self._slots) + SPARE_STEPS * hypotheses
            grown = key.new_empty(2, sentences, heads, capacity, head_dim)
            if self._buffer is not None:
                grown[:, :, :, :start] = self._buffer[:, :, :, :start]
            self._buffer = grown
        self._buffer[0, :, :, start : self._slots] = key
        self._buffer[1, :, :, start : self._slots] = value
        return KeyValue(*self._buffer[:, :, :, : self._slots])

    def keep(self, sentences: Tensor, moved: Tensor) -> None:
        """Keeps these sentences, in this order. Only the indices in `moved` hold another sentence than before."""
        if self._buffer is not None:
            self._buffer[:, moved, :, : self._slots] = self._buffer[:, sentences[moved], :, : self._slots]
            self._buffer = self._buffer[:, : len(sentences)]

    def admit(self, sentences: int, first_used_slot: int) -> None:
        """Makes room for more sentences, and frees the slots that no hypothesis reads any more."""
        if self._buffer is not None:
            old = self._buffer[:, :, :, first_used_slot : self._slots]
            new = old.new_zeros(2, sentences, *old.shape[2:])  # masked values must still be finite
            self._buffer = torch.cat([old, new], dim=1)
            self._slots -= first_used_slot
