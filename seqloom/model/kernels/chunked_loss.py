"""Computes the output projection, the loss and their gradients together, a chunk of tokens at a time."""

import math
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqloom.device import backend_of
from seqloom.model.kernels.linear import linear

_MIN_ROWS = 1024  # each chunk also costs a pass over the weight's gradient
_MAX_ROWS = 4096  # in fp16, a sum over more could overflow at any loss scale
_ROWS_ADDED_AT_ONCE = 1024
_ALIGNMENT = 16  # classes. With an odd number, cuBLAS leaves its fastest kernels unused
_BITS = {2: torch.int16, 4: torch.int32, 8: torch.int64}


@dataclass(frozen=True)
class LossOptions:
    smoothing: float
    first_class: int
    triton: bool  # it serves only where gradients are taken


def chunked_cross_entropy(
    states: Tensor, weight: Tensor, bias: Tensor | None, labels: Tensor, loss_mask: Tensor, options: LossOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """The fields of `model.loss.Loss`."""
    with torch.autocast(states.device.type, enabled=False):
        classes = (labels - options.first_class).clamp(min=0) if options.first_class else labels
        mask = loss_mask.to(weight.dtype)
        return _ChunkedLoss.apply(states, weight, bias, classes, mask, options, torch.is_grad_enabled())


def _chunk_rows(states: Tensor, vocab: int) -> int:
    """The tokens in a chunk. A short last chunk would cost a whole pass over the weight's gradient."""
    rows = min(_MAX_ROWS, max(_MIN_ROWS, backend_of(states.device).logits_per_chunk / vocab))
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
        mask: Tensor,
        options: LossOptions,
        needs_grad: bool,
    ) -> tuple[Tensor, Tensor, Tensor]:
        smoothing = options.smoothing
        first = options.first_class
        triton = options.triton and needs_grad
        classes = len(weight) - first
        cast_weight = weight[first:].to(states.dtype)
        softmax_gradient = plain_softmax_gradient
        if triton:
            from seqloom.model.kernels.triton.softmax import softmax_gradient

            if classes % _ALIGNMENT:
                cast_weight = F.pad(cast_weight, (0, 0, 0, -classes % _ALIGNMENT))
        cast_bias = None if bias is None else bias[first:].to(states.dtype)
        weight_needs_grad = needs_grad and ctx.needs_input_grad[1]
        loss, grad_state, grad_weight, grad_bias = _smoothing(
            states, weight, bias, mask, smoothing, first, weight_needs_grad
        )

        # The chunks fill these in. Whatever needs no logits is done after them, for all tokens at once.
        found = states.new_empty(3, len(states), dtype=weight.dtype if triton else states.dtype)
        label_share = mask * (1 - smoothing)  # in fp32, where it is not rounded
        rows = _chunk_rows(states, len(cast_weight))
        if needs_grad:
            chunk_logits = states.new_empty(min(rows, len(states)), len(cast_weight))
            grad_states = torch.empty_like(states)
            counted = mask[:, None].to(states.dtype)
            counted_states = states * counted
        for start in range(0, len(states), rows):
            chunk = slice(start, start + rows)
            x = states[chunk]
            logits = torch.mm(x, cast_weight.T, out=chunk_logits[: len(x)]) if needs_grad else linear(x, cast_weight)
            if cast_bias is not None:
                logits[:, :classes].add_(cast_bias)
            softmax_gradient(logits[:, :classes], labels[chunk], label_share[chunk], found[:, chunk])
            if needs_grad:
                grad_logits = logits
                torch.mm(grad_logits, cast_weight, out=grad_states[chunk])
                if grad_weight is not None:
                    _add_in_parts(grad_weight[first:], (grad_logits.T @ counted_states[chunk])[:classes])
                if grad_bias is not None:
                    grad_bias[first:].add_((counted[chunk].T @ grad_logits)[0, :classes])

        top_logit, label_logit, top_probability = found.to(weight.dtype)
        logsumexp = top_logit - top_probability.log()
        loss += logsumexp.sub(label_logit, alpha=1 - smoothing) @ mask
        log_probs = (label_logit - logsumexp) * mask
        correct = (label_logit >= top_logit) * mask
        if needs_grad:
            ctx.save_for_backward(grad_states + grad_state, mask, grad_weight, grad_bias)
        ctx.mark_non_differentiable(log_probs, correct)
        ctx.set_materialize_grads(False)
        return loss, log_probs, correct

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, grad: Tensor, *_: Tensor) -> tuple[Tensor | None, ...]:
        grad_states, mask, *others = ctx.saved_tensors
        grad_weight, grad_bias = (None if each is None else each.mul_(grad) for each in others)
        return grad_states.mul_((mask * grad)[:, None]), grad_weight, grad_bias, None, None, None, None


def plain_softmax_gradient(logits: Tensor, labels: Tensor, label_share: Tensor, found: Tensor) -> None:
    """Overwrites `logits` [rows, classes] with their softmax, less `label_share` [rows] at each row's label.

    `found` [3, rows] gets each row's top logit, its label's logit and its top probability.
    """
    top_logit, label_logit, top_probability = found
    label = torch.arange(len(logits), device=logits.device), labels  # `scatter_` would copy 16-bit logits
    torch.amax(logits, -1, out=top_logit)
    label_logit.copy_(logits[label])
    probabilities = torch.softmax(logits, -1, out=logits)
    # The top probability cannot underflow, unlike the label's. Floats above zero sort as their bits do.
    bits = _BITS[logits.element_size()]
    torch.amax(probabilities.view(bits), -1, out=top_probability.view(bits))
    probabilities[label] = probabilities[label].sub_(label_share)


def _smoothing(
    states: Tensor, weight: Tensor, bias: Tensor | None, mask: Tensor, smoothing: float, first: int, of_weight: bool
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """Label smoothing's part of the loss, and of the gradients of any one state, the weight and the bias.

    It needs only the mean logit, which is that of the mean embedding.
    """
    classes = len(weight) - first
    all_states = mask @ states.to(weight.dtype)
    grad_state = -smoothing * weight[first:].mean(0)
    loss = all_states @ grad_state
    grad_weight = grad_bias = None
    if of_weight:
        grad_weight = (-smoothing / classes * all_states).repeat(len(weight), 1)
        if first:
            grad_weight[:first].zero_()
    if bias is not None:
        loss -= smoothing * mask.sum() * bias[first:].mean()
        grad_bias = (-smoothing / classes * mask.sum()).repeat(len(bias))
        grad_bias[:first].zero_()
    return loss, grad_state, grad_weight, grad_bias


def _add_in_parts(total: Tensor, more: Tensor) -> None:
    """total += more. On the CPU it works in parts, since adding 16 bits to 32 makes a 32-bit copy."""
    rows = len(total) if backend_of(total.device).is_accelerator else _ROWS_ADDED_AT_ONCE
    for part, addend in zip(total.split(rows), more.split(rows), strict=True):
        part += addend
