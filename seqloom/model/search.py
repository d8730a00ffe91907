"""Batched beam search. A beam of 1 is greedy search."""

from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from seqloom.batch import BOS, EOS, PAD, UNK, Packed
from seqloom.model.decoding import CachedDecoder
from seqloom.model.transformer import Transformer


@dataclass(frozen=True)
class Hypothesis:
    ids: list[int]  # without BOS and EOS
    score: float  # log-probability / length ** length_penalty; the length counts EOS


@torch.inference_mode()
def beam_search(
    model: Transformer, source: Packed, limits: Tensor, beam: int, length_penalty: float
) -> list[Hypothesis]:
    """The best translation found for each sentence, of at least one token and at most `limits` with EOS.

    A hypothesis that ends keeps its place in the beam, so early, unlikely endings cannot stop the search
    before the best one is complete. No decision depends on another sentence of the batch.
    """
    decoder, device = CachedDecoder(model, source), limits.device
    best = [Hypothesis([], -inf)] * len(limits)
    # One row for each sentence still being searched:
    sentences = torch.arange(len(limits), device=device)
    places = torch.full_like(sentences, beam)  # of the beam, not yet taken by ended hypotheses
    best_score = torch.full((len(limits),), -inf, device=device)
    totals = torch.zeros(len(limits), 1, device=device)  # [sentences, hypotheses] log-probabilities
    ids = torch.full((len(limits), 1), BOS, device=device)  # [sentences * hypotheses, length]
    while len(sentences):
        length = ids.shape[1]
        log_probs = decoder.step(ids[:, -1]).unflatten(0, totals.shape)
        _forbid(log_probs, length, must_end=limits == length)
        totals, parents, tokens = _extend(totals, log_probs, beam)
        totals[torch.arange(totals.shape[1], device=device) >= places[:, None]] = -inf

        ended = (tokens == EOS) & (totals > -inf)
        score, which = (totals.masked_fill(~ended, -inf) / length**length_penalty).max(-1)
        better = (score > best_score).nonzero()[:, 0]
        found = (sentences[better].tolist(), ids[parents[better, which[better]], 1:].tolist(), score[better].tolist())
        for sentence, pieces, value in zip(*found, strict=True):
            best[sentence] = Hypothesis(pieces, value)
        best_score, places = torch.maximum(best_score, score), places - ended.sum(-1)
        totals[ended] = -inf

        # Log-probabilities only fall, so this is the most that a live hypothesis can still score.
        hopeful = (totals.amax(-1) / limits**length_penalty > best_score).nonzero()[:, 0]
        sentences, places, best_score, totals, limits, parents, tokens = (
            each[hopeful] for each in (sentences, places, best_score, totals, limits, parents, tokens)
        )
        ids = torch.cat([ids[parents.flatten()], tokens.view(-1, 1)], dim=1)
        decoder.select(parents.flatten(), hopeful)
    return best


def _forbid(log_probs: Tensor, length: int, must_end: Tensor) -> None:
    """log_probs [sentences, hypotheses, vocab]: rule out the tokens that cannot come at `length`."""
    log_probs[..., [PAD, BOS, UNK, EOS] if length == 1 else [PAD, BOS, UNK]] = -inf
    ending = log_probs[must_end, :, EOS]
    log_probs[must_end] = -inf
    log_probs[must_end, :, EOS] = ending


def _extend(totals: Tensor, log_probs: Tensor, beam: int) -> tuple[Tensor, Tensor, Tensor]:
    """The best continuations, as their totals, parent rows and tokens, each [sentences, beam]."""
    count, width, vocab = log_probs.shape
    each = min(beam, vocab)
    log_probs, tokens = log_probs.topk(each)  # no hypothesis can fill more than the whole beam
    totals, chosen = (totals[..., None] + log_probs).flatten(1).topk(min(beam, width * each))
    parents = chosen // each + width * torch.arange(count, device=totals.device)[:, None]
    return totals, parents, tokens.flatten(1).gather(1, chosen)
