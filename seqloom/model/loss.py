"""The output projection and label-smoothed cross-entropy in one, a chunk of tokens at a time."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from seqloom.batch import PAD
from seqloom.model.linear import linear

# Logits in one chunk: they should stay in the CPU's cache, or keep a GPU busy.
_CPU_CHUNK, _GPU_CHUNK = 2**23, 2**27
_MIN_ROWS = 1024  # each chunk also costs a pass over the weight's gradient
_MAX_ROWS = 4096  # in fp16, a sum over more could overflow at any loss scale
_ROWS_ADDED_AT_ONCE = 1024
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


class Loss(NamedTuple):
    total: Tensor  # summed over the real tokens. It alone has a gradient
    log_probs: Tensor  # [tokens], of each label; 0 on filler
    hits: Tensor  # [tokens], 1 where no token is more likely than the label


def smoothed_cross_entropy(
    states: Tensor, weight: Tensor, labels: Tensor, smoothing: float, bias: Tensor | None = None, first: int = 0
) -> Loss:
    """states [tokens, d_model], weight [vocab, d_model], labels [tokens], bias [vocab].

    The total equals `F.cross_entropy(F.linear(states, weight, bias), labels, ignore_index=PAD, reduction="sum",
    label_smoothing=smoothing)` over the classes from `first` on, and never holds more than a chunk of the logits.
    """
    with torch.autocast(states.device.type, enabled=False):
        real, classes = (labels != PAD).to(weight.dtype), (labels - first).clamp(min=0)
        return Loss(*_ChunkedLoss.apply(states, weight, bias, classes, real, smoothing, first, torch.is_grad_enabled()))


def _chunk_rows(states: Tensor, vocab: int) -> int:
    """Even chunks, because a short last one would cost a whole pass over the weight's gradient."""
    rows = min(_MAX_ROWS, max(_MIN_ROWS, (_CPU_CHUNK if states.is_cpu else _GPU_CHUNK) / vocab))
    chunks = max(1, round(len(states) / rows))
    return math.ceil(len(states) / chunks / 64) * 64


class _ChunkedLoss(torch.autograd.Function):
    """Takes the gradients while each chunk is at hand, so that its logits are computed once."""

    @staticmethod
    def forward(
        ctx: Any,
        states: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        labels: Tensor,
        real: Tensor,
        smoothing: float,
        first: int,
        learn: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        narrow_weight, wide, classes = weight[first:].to(states.dtype), weight.dtype, len(weight) - first
        wanted = learn and ctx.needs_input_grad[1]
        loss, grad_states, grad_weight, grad_bias = _smoothing(states, weight, bias, real, smoothing, first, wanted)
        log_probs, hits = real.clone(), real.clone()
        rows = _chunk_rows(states, classes)
        buffer = states.new_empty(min(rows, len(states)) if learn else 0, classes)  # of a chunk's logits
        for start in range(0, len(states), rows):
            chunk = slice(start, start + rows)
            x, counted = states[chunk], real[chunk]
            logits = torch.mm(x, narrow_weight.T, out=buffer[: len(x)]) if learn else linear(x, narrow_weight)
            if bias is not None:
                logits += bias[first:].to(x.dtype)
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
                if grad_weight is not None:
                    _add_in_parts(grad_weight[first:], grad_logits.T @ (x * counted))
                if grad_bias is not None:
                    grad_bias[first:] += (counted.T @ grad_logits)[0]
        ctx.save_for_backward(grad_states, grad_weight, grad_bias)
        ctx.mark_non_differentiable(log_probs, hits)
        return loss, log_probs, hits

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        return *(None if each is None else each.mul_(grad) for each in ctx.saved_tensors), *[None] * 5


def _smoothing(
    states: Tensor, weight: Tensor, bias: Tensor | None, real: Tensor, smoothing: float, first: int, of_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Its part of the loss, and of the gradients. It needs only the mean logit, which is that of the mean embedding."""
    all_states, mean_embedding, classes = real @ states.to(weight.dtype), weight[first:].mean(0), len(weight) - first
    loss, grad_weight, grad_bias = -smoothing * all_states @ mean_embedding, None, None
    if of_weight:
        grad_weight = (-smoothing / classes * all_states).repeat(len(weight), 1)
        grad_weight[:first] = 0
    if bias is not None:
        loss -= smoothing * real.sum() * bias[first:].mean()
        grad_bias = (-smoothing / classes * real.sum()).repeat(len(bias))
        grad_bias[:first] = 0
    return loss, torch.outer(real, -smoothing * mean_embedding), grad_weight, grad_bias


def _add_in_parts(total: Tensor, more: Tensor) -> None:
    """On the CPU, adding 16 bits to 32 makes a 32-bit copy."""
    rows = _ROWS_ADDED_AT_ONCE if total.is_cpu else len(total)
    for part, addend in zip(total.split(rows), more.split(rows), strict=True):
        part += addend
