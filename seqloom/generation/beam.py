"""One step of beam search."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

_TOP_K_BLOCK = 64
_ROW_COUNT_BITS = 5


class Continuations(NamedTuple):
    """The hypotheses after a step, each [sentences, hypotheses]."""

    totals: Tensor  # log-probabilities
    parents: Tensor  # the hypothesis of the same sentence that each continues
    tokens: Tensor


def live_rows(totals: Tensor) -> Tensor:
    """The rows of hypotheses that have not ended. Some repeat to round their count, as kernels are built by shape."""
    rows = (totals > -inf).flatten().nonzero()[:, 0]
    multiple = 2 ** max(0, len(rows).bit_length() - _ROW_COUNT_BITS)
    return torch.cat([rows, rows[: -len(rows) % multiple]])


def beam_step(totals: Tensor, log_probs: Tensor, rows: Tensor, free_places: Tensor, beam: int) -> Continuations:
    """Each sentence's best continuations, given log_probs [rows, vocab]. It keeps only `free_places` of the beam."""
    sentences, hypotheses = totals.shape
    k = min(beam, log_probs.shape[1])  # no hypothesis can fill more than the whole beam

    def by_sentence(x: Tensor) -> Tensor:
        """[rows, k] -> [sentences, hypotheses * k]."""
        return x.new_zeros(sentences * hypotheses, k).index_copy_(0, rows, x).view(sentences, -1)

    candidate_log_probs, candidate_tokens = map(by_sentence, top_k(log_probs, k))
    candidate_totals = totals.repeat_interleave(k, 1) + candidate_log_probs
    totals, chosen = candidate_totals.topk(min(beam, hypotheses * k))
    totals[torch.arange(totals.shape[1], device=totals.device) >= free_places[:, None]] = -inf
    return Continuations(totals=totals, parents=chosen // k, tokens=candidate_tokens.gather(1, chosen))


def top_k(values: Tensor, k: int) -> tuple[Tensor, Tensor]:
    """A faster `topk`. The largest values lie in the blocks with the largest maxima, or after the last whole block."""
    size = values.shape[-1]
    blocks = size // _TOP_K_BLOCK
    if blocks <= 2 * k:
        return values.topk(k)
    maxima = values[..., : blocks * _TOP_K_BLOCK].unflatten(-1, (blocks, _TOP_K_BLOCK)).amax(-1)
    best_blocks = maxima.topk(k).indices
    in_blocks = (best_blocks[..., None] * _TOP_K_BLOCK + torch.arange(_TOP_K_BLOCK, device=values.device)).flatten(-2)
    after_blocks = torch.arange(blocks * _TOP_K_BLOCK, size, device=values.device).expand(*values.shape[:-1], -1)
    candidates = torch.cat([in_blocks, after_blocks], -1)
    found, chosen = values.gather(-1, candidates).topk(k)
    return found, candidates.gather(-1, chosen)
