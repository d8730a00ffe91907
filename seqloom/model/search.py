"""Batched beam search and sampling. A beam of 1 is greedy search."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import inf

import numpy as np
import torch
from torch import Tensor

from seqloom.batch import BOS, EOS, PAD, UNK, Packed
from seqloom.config import SearchConfig
from seqloom.model.decoding import Ensemble
from seqloom.model.transformer import Generative

_BLOCK, _COUNT_BITS = 64, 5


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
    draws: Tensor | None = None,
    prompts: Tensor | None = None,
    unknown: bool = False,
) -> list[list[Hypothesis]]:
    """Each sentence's `n_best` translations, best first, of at least one token and at most `limits` with EOS.

    A hypothesis that ends keeps its place in the beam, so early, unlikely endings cannot stop the search
    before the best one is complete. No decision depends on another sentence of the batch. To sample, give
    `draws` [sentences, longest limit, n_best], uniform in [0, 1). `prompts` [sentences, longest] has the ids that
    each must begin with, and then PAD. `unknown` lets UNK be chosen.
    """
    decoder, device, penalty = Ensemble(models, source), limits.device, options.length_penalty
    found: list[list[Hypothesis]] = [[] for _ in limits]
    # One row for each sentence still being searched:
    sentences = torch.arange(len(limits), device=device)
    places = torch.full_like(sentences, options.width)  # of the beam, not yet taken by ended hypotheses
    best = torch.full((len(limits), options.n_best), -inf, device=device)  # scores of those, in order
    totals = torch.zeros(len(limits), 1, device=device)  # [sentences, hypotheses] log-probabilities
    ids = torch.full((len(limits), 1), BOS, device=device)  # [sentences * hypotheses, length]
    while len(sentences):
        length = ids.shape[1]
        rows = _live_rows(totals) if draws is None else torch.arange(len(ids), device=device)
        log_probs, width = decoder.step(ids[:, -1], rows), totals.shape[1]
        log_probs[:, [PAD, BOS, *[UNK] * (not unknown), *[EOS] * (length == 1)]] = -inf
        forced = torch.where(limits == length, EOS, PAD)
        if prompts is not None and length <= prompts.shape[1]:
            forced = torch.maximum(forced, prompts[sentences, length - 1])
        _force(log_probs, forced[rows // width])
        if draws is None:
            totals, parents, tokens = _extend(totals, log_probs, rows, places, options.width)
        else:
            log_probs = log_probs.unflatten(0, totals.shape)
            totals, parents, tokens = _draw(totals, log_probs, draws[sentences, length - 1], options)
        parents += width * torch.arange(len(sentences), device=device)[:, None]

        ended = (tokens == EOS) & (totals > -inf)
        scores = totals.masked_fill(~ended, -inf) / length**penalty
        good = scores > best[:, -1:]
        news = sentences[good.nonzero()[:, 0]].tolist(), ids[parents[good], 1:].tolist(), scores[good].tolist()
        for sentence, pieces, score in zip(*news, strict=True):
            found[sentence].append(Hypothesis(pieces, score))
        best, places = torch.cat([best, scores], 1).topk(options.n_best).values, places - ended.sum(-1)
        totals[ended] = -inf

        # Log-probabilities only fall, so this is the most that a live hypothesis can still score.
        hopeful = _closing_ranks(totals.amax(-1) / limits**penalty > best[:, -1])
        sentences, places, best, totals, limits, parents, tokens = (
            each[hopeful] for each in (sentences, places, best, totals, limits, parents, tokens)
        )
        ids = torch.cat([ids[parents.flatten()], tokens.view(-1, 1)], dim=1)
        decoder.select(parents.flatten(), hopeful)
    return [sorted(each, key=lambda one: -one.score)[: options.n_best] or [Hypothesis([], -inf)] for each in found]


def draws_for(places: Sequence[Sequence[int]], limits: Tensor, options: SearchConfig) -> Tensor | None:
    """If `options` ask for samples. A sentence's depend on the seed and its place in the input alone."""
    if not options.sample:
        return None
    shape, generators = (
        (int(limits.max()), options.n_best),
        (np.random.default_rng([options.seed, *at]) for at in places),
    )
    return torch.from_numpy(np.stack([each.random(shape, np.float32) for each in generators])).to(limits.device)


def _closing_ranks(staying: Tensor) -> Tensor:
    """The rows that stay, with the last of them moved into the gaps, so that most keep their place."""
    rows = staying.nonzero()[:, 0]
    order = torch.arange(len(rows), device=rows.device)
    order[~staying[: len(rows)]] = rows[rows >= len(rows)]
    return order


def _live_rows(totals: Tensor) -> Tensor:
    """Those that have not ended. Some come twice, to make one of a few counts, as kernels are built by shape."""
    rows = (totals > -inf).flatten().nonzero()[:, 0]
    step = 2 ** max(0, len(rows).bit_length() - _COUNT_BITS)
    return torch.cat([rows, rows[: -len(rows) % step]])


def _force(log_probs: Tensor, tokens: Tensor) -> None:
    """log_probs [rows, vocab]: leave each row only its token, unless that is PAD."""
    rows = tokens.nonzero()[:, 0]
    kept = log_probs[rows, tokens[rows]]
    log_probs[rows] = -inf
    log_probs[rows, tokens[rows]] = kept


def _extend(
    totals: Tensor, log_probs: Tensor, rows: Tensor, places: Tensor, beam: int
) -> tuple[Tensor, Tensor, Tensor]:
    """The best continuations of `rows`, as their totals, parents and tokens, each [sentences, beam]."""
    width, each = totals.shape[1], min(beam, log_probs.shape[1])  # no hypothesis can fill more than the whole beam
    log_probs, tokens = (
        x.new_zeros(totals.numel(), each).index_copy_(0, rows, x).view(len(totals), -1) for x in _top(log_probs, each)
    )
    totals, chosen = (totals.repeat_interleave(each, 1) + log_probs).topk(min(beam, width * each))
    totals[torch.arange(totals.shape[1], device=totals.device) >= places[:, None]] = -inf
    return totals, chosen // each, tokens.gather(1, chosen)


def _top(values: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """`topk`, sooner: the largest values lie in the blocks with the largest maxima, or after the last block."""
    blocks, device = values.shape[-1] // _BLOCK, values.device
    if blocks <= 2 * count:
        return values.topk(count)
    best = values[..., : blocks * _BLOCK].unflatten(-1, (blocks, _BLOCK)).amax(-1).topk(count).indices
    within = (best[..., None] * _BLOCK + torch.arange(_BLOCK, device=device)).flatten(-2)
    rest = torch.arange(blocks * _BLOCK, values.shape[-1], device=device).expand(*values.shape[:-1], -1)
    candidates = torch.cat([within, rest], -1)
    found, chosen = values.gather(-1, candidates).topk(count)
    return found, candidates.gather(-1, chosen)


def _draw(totals: Tensor, log_probs: Tensor, draws: Tensor, options: SearchConfig) -> tuple[Tensor, Tensor, Tensor]:
    """As `_extend`, but each hypothesis goes on by itself, with the token that its draw falls on."""
    parents = torch.arange(log_probs.shape[1], device=draws.device).expand(draws.shape).clone()
    log_probs = log_probs.expand(*draws.shape, -1)
    candidates, tokens = log_probs, None
    if options.top_k or options.top_p < 1:
        candidates, tokens = log_probs.topk(min(options.top_k or inf, log_probs.shape[-1]))  # type: ignore[arg-type]
    chances = (candidates / options.temperature).softmax(-1)
    if options.top_p < 1:
        chances[chances.cumsum(-1) - chances >= options.top_p] = 0
    below = chances.cumsum(-1)
    chosen = torch.searchsorted(below, (1 - draws[..., None]) * below[..., -1:]).clamp(max=below.shape[-1] - 1)
    picked = chosen if tokens is None else tokens.gather(-1, chosen)
    return totals + log_probs.gather(-1, picked)[..., 0], parents, picked[..., 0]
