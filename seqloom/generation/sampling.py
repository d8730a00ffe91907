"""One step of sampling, with temperature, top-k and top-p."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from seqloom.config import SearchConfig
from seqloom.generation.beam import Continuations


def uniform_draws(keys: Sequence[Sequence[int]], limits: Tensor, options: SearchConfig) -> Tensor | None:
    """Random numbers [sentences, longest limit, n_best], if `options` ask for samples.

    A sentence's numbers depend on the seed and its key alone, so its samples do not depend on the batch.
    """
    if not options.sample:
        return None
    shape = int(limits.max()), options.n_best
    draws = [np.random.default_rng([options.seed, *key]).random(shape, np.float32) for key in keys]
    return torch.from_numpy(np.stack(draws)).to(limits.device)


def sampling_step(totals: Tensor, log_probs: Tensor, draws: Tensor, options: SearchConfig) -> Continuations:
    """Continues each hypothesis with the token that its draw [sentences, n_best] falls on."""
    log_probs = log_probs.unflatten(0, totals.shape)
    vocab_size = log_probs.shape[-1]
    parents = torch.arange(log_probs.shape[1], device=draws.device).expand(draws.shape)
    log_probs = log_probs.expand(*draws.shape, -1)

    candidates = log_probs
    candidate_tokens = None
    if options.top_k or options.top_p < 1:
        candidates, candidate_tokens = log_probs.topk(min(options.top_k or vocab_size, vocab_size))
    probabilities = (candidates / options.temperature).softmax(-1)
    if options.top_p < 1:
        probabilities[probabilities.cumsum(-1) - probabilities >= options.top_p] = 0

    cumulative = probabilities.cumsum(-1)
    thresholds = (1 - draws[..., None]) * cumulative[..., -1:]
    chosen = torch.searchsorted(cumulative, thresholds).clamp(max=cumulative.shape[-1] - 1)
    tokens = chosen if candidate_tokens is None else candidate_tokens.gather(-1, chosen)
    return Continuations(totals=totals + log_probs.gather(-1, tokens)[..., 0], parents=parents, tokens=tokens[..., 0])
