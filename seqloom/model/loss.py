"""The output projection and label-smoothed cross-entropy in one, a chunk of tokens at a time."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqloom.batch import PAD

# Logits in one chunk: they should stay in the CPU's cache, or keep a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 2**23, 2**27
_MIN_ROWS = 1024  # each chunk also costs a pass over the weight's gradient
_ROWS_ADDED_AT_ONCE = 1024
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Loss(NamedTuple):
    total: Tensor  # summed over the real tokens. It alone has a gradient
    log_probs: Tensor  # [tokens], of each label; 0 on filler
    hits: Tensor  # [tokens], 1 where no token is more likely than the label


def smoothed_cross_entropy(states: Tensor, weight: Tensor, labels: Tensor, smoothing: float) -> Loss:
    """states [tokens, d_model], weight [vocab, d_model], labels [tokens].

    The total equals `F.cross_entropy(states @ weight.T, labels, ignore_index=PAD, reduction="sum",
    label_smoothing=smoothing)`, and never holds more than a chunk of the logits.
    """
    with torch.autocast(states.device.type, enabled=False):
        real = (labels != PAD).to(weight.dtype)
        return Loss(*_ChunkedLoss.apply(states, weight, labels, real, smoothing, torch.is_grad_enabled()))


def _chunk_rows(states: Tensor, vocab: int) -> int:
    """Even chunks, because a short last one would cost a whole pass over the weight's gradient."""
    chunks = max(1, round(len(states) / max(_MIN_ROWS, (_CPU_CHUNK if states.is_cpu else _GPU_CHUNK) / vocab)))
    return math.ceil(len(states) / chunks / 64) * 64


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradients while each chunk is at hand, so that its logits are computed once."""

    @staticmethod
    def forward(
        ctx: Any, states: Tensor, weight: Tensor, labels: Tensor, real: Tensor, smoothing: float, learn: bool
    ) -> tuple[Tensor, Tensor, Tensor]:
        narrow_weight, wide = weight.to(states.dtype), weight.dtype
        # Smoothing needs only the mean logit, which is the logit of the mean embedding.
        all_states, mean_embedding = real @ states.to(wide), weight.mean(0)
        loss = -smoothing * all_states @ mean_embedding
        grad_states = torch.outer(real, -smoothing * mean_embedding)
        grad_weight = (-smoothing / len(weight) * all_states).repeat(len(weight), 1)
        log_probs, hits = real.clone(), real.clone()
        rows = _chunk_rows(states, len(weight))
        buffer = states.new_empty(min(rows, len(states)), len(weight))
        for start in range(0, len(states), rows):
            chunk = slice(start, start + rows)
            x, counted = states[chunk], real[chunk]
            logits = torch.mm(x, narrow_weight.T, out=buffer[: len(x)])  # [rows, vocab]
            label = torch.arange(len(x), device=x.device), labels[chunk]  # `scatter_` would copy 16-bit logits
            top, right = logits.amax(-1), logits[label].to(wide)
            probabilities = torch.softmax(logits, -1, out=logits)
            # The top probability cannot underflow, unlike the label's. Floats above zero sort as their bits do.
            top_probability = probabilities.view(_BITS[x.element_size()]).amax(-1).view(x.dtype)
            logsumexp = top - top_probability.to(wide).log()
            loss += (logsumexp - (1 - smoothing) * right) @ counted
            log_probs[chunk] *= right - logsumexp
            hits[chunk] *= right >= top
            if learn:
                probabilities[label] = (probabilities[label].to(wide) - (1 - smoothing)).to(x.dtype)
                grad_logits, counted = probabilities, counted[:, None].to(x.dtype)
                grad_states[chunk] += (grad_logits @ narrow_weight).mul_(counted)
                # In parts, as adding 16 bits to 32 makes a 32-bit copy.
                parts = (grad_logits.T @ (x * counted)).split(_ROWS_ADDED_AT_ONCE if x.is_cpu else len(weight))
                for total, part in zip(grad_weight.split(len(parts[0])), parts, strict=True):
                    total += part
        ctx.save_for_backward(grad_states, grad_weight)
        ctx.mark_non_differentiable(log_probs, hits)
        return loss, log_probs, hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, None, None, None, None]:
        grad_states, grad_weight = ctx.saved_tensors
        return grad_states.mul_(grad), grad_weight.mul_(grad), None, None, None, None
