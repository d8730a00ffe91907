"""The output projection and label-smoothed cross-entropy, in one function."""

from typing import NamedTuple

from torch import Tensor

from seqloom.model.kernels.chunked_loss import LossOptions, chunked_cross_entropy


class Loss(NamedTuple):
    total: Tensor  # summed over the tokens that the loss mask keeps. It alone has a gradient
    log_probs: Tensor  # [tokens], of each label; 0 where masked
    correct: Tensor  # [tokens], 1 where no token is more likely than the label


def smoothed_cross_entropy(
    states: Tensor,
    weight: Tensor,
    labels: Tensor,
    loss_mask: Tensor,
    smoothing: float,
    bias: Tensor | None = None,
    first_class: int = 0,
    *,
    triton: bool = False,
) -> Loss:
    """The loss of states [tokens, d_model], weight [vocab, d_model], labels [tokens] and loss_mask [tokens].

    Its total is that of the lines below, but it never holds more than a chunk of the logits.

        logits = F.linear(states[loss_mask], weight, bias)[:, first_class:]
        F.cross_entropy(logits, labels[loss_mask] - first_class, label_smoothing=smoothing, reduction="sum")
    """
    options = LossOptions(smoothing=smoothing, first_class=first_class, triton=triton)
    return Loss(*chunked_cross_entropy(states, weight, bias, labels, loss_mask, options))
