"""The decoding loop, for beam search and for sampling. A beam of 1 is greedy search."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import torch
from torch import Tensor

from seqloom.batch import Packed
from seqloom.config import SearchConfig
from seqloom.data.tokenizers import SpecialIds
from seqloom.generation.beam import beam_step, live_rows
from seqloom.generation.logits import LengthLimits, LogitsProcessor, SuppressTokens
from seqloom.generation.sampling import sampling_step
from seqloom.generation.state import DecoderState
from seqloom.model.transformer import Generative


@dataclass(frozen=True)
class Hypothesis:
    ids: list[int]  # without BOS and EOS
    score: float  # log-probability / length ** length_penalty; the length counts EOS


@torch.inference_mode()
def search(
    models: Sequence[Generative],
    source: Packed,
    limits: Tensor,
    options: SearchConfig,
    special: SpecialIds,
    *,
    draws: Tensor | None = None,
    processors: Sequence[LogitsProcessor] = (),
    allow_unknown: bool = False,
) -> list[list[Hypothesis]]:
    """Each sentence's `n_best` outputs, best first, of at least one token and at most `limits` with EOS.

    A hypothesis that ends keeps its place in the beam, so early, unlikely endings cannot stop the search before the
    best one is complete. No decision depends on another sentence of the batch. To sample, give `uniform_draws`.
    """
    suppressed = {special.pad, special.bos} if allow_unknown else {special.pad, special.bos, special.unk}
    processors = [SuppressTokens(sorted(suppressed - {special.eos})), LengthLimits(limits, special.eos), *processors]
    state = DecoderState.start(models, source, processors)
    device = limits.device
    penalty = options.length_penalty
    finished: list[list[Hypothesis]] = [[] for _ in limits]

    # These have a row for each sentence that is still being searched.
    free_places = torch.full_like(limits, options.hypotheses)  # in the beam. An ended hypothesis keeps its place
    best_scores = torch.full((len(limits), options.n_best), -inf, device=device)  # of ended hypotheses, in order
    totals = torch.zeros(len(limits), 1, device=device)  # [sentences, hypotheses] log-probabilities
    ids = torch.full((len(limits), 1), special.bos, device=device)  # [sentences * hypotheses, length]

    while len(totals):
        length = ids.shape[1]
        first_rows = totals.shape[1] * torch.arange(len(totals), device=device)
        if draws is None:
            rows = live_rows(totals)
            log_probs = state.step(ids[:, -1], rows)
            totals, parents, tokens = beam_step(totals, log_probs, rows, free_places, options.hypotheses)
        else:
            log_probs = state.step(ids[:, -1], torch.arange(len(ids), device=device))
            totals, parents, tokens = sampling_step(totals, log_probs, draws[state.sentences, length - 1], options)
        parents = parents + first_rows[:, None]

        # Take out the hypotheses that have ended.
        has_ended = (tokens == special.eos) & (totals > -inf)
        scores = totals.masked_fill(~has_ended, -inf) / length**penalty
        is_among_best = scores > best_scores[:, -1:]
        sentences = state.sentences[is_among_best.nonzero()[:, 0]].tolist()
        outputs = ids[parents[is_among_best], 1:].tolist()
        for sentence, output, score in zip(sentences, outputs, scores[is_among_best].tolist(), strict=True):
            finished[sentence].append(Hypothesis(output, score))
        best_scores = torch.cat([best_scores, scores], 1).topk(options.n_best).values
        free_places = free_places - has_ended.sum(-1)
        totals[has_ended] = -inf

        # Log-probabilities only fall, so this is the most that a live hypothesis can still score.
        can_improve = totals.amax(-1) / limits**penalty > best_scores[:, -1]
        state.reorder(parents.flatten())
        active = state.drop(~can_improve)
        free_places = free_places[active]
        best_scores = best_scores[active]
        totals = totals[active]
        limits = limits[active]
        ids = torch.cat([ids[parents[active].flatten()], tokens[active].view(-1, 1)], dim=1)

    return [_best_first(each)[: options.n_best] for each in finished]


def _best_first(hypotheses: list[Hypothesis]) -> list[Hypothesis]:
    return sorted(hypotheses, key=lambda each: -each.score) or [Hypothesis([], -inf)]
