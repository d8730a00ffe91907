"""The loss's softmax and its gradient. A row is read from memory once, and a second time from the L2 cache."""

import triton
import triton.language as tl
from torch import Tensor

BLOCKS = {"BLOCK": 8192, "num_warps": 16}


def softmax_gradient(logits: Tensor, labels: Tensor, label_share: Tensor, found: Tensor) -> None:
    """As `chunked_loss.plain_softmax_gradient`. The rows of `logits` may lie further apart than their length."""
    rows, classes = logits.shape
    block = min(BLOCKS["BLOCK"], triton.next_power_of_2(classes))
    warps = max(1, BLOCKS["num_warps"] * block // BLOCKS["BLOCK"])
    _softmax_gradient[(rows,)](logits, labels, label_share, *found, classes, logits.stride(0), block, num_warps=warps)


@triton.jit(do_not_specialize=["labels", "label_share", "top_logit", "label_logit", "top_probability"])
def _softmax_gradient(
    logits: tl.tensor,
    labels: tl.tensor,
    label_share: tl.tensor,
    top_logit: tl.tensor,
    label_logit: tl.tensor,
    top_probability: tl.tensor,
    CLASSES: tl.constexpr,
    STRIDE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0)
    logits += row.to(tl.int64) * STRIDE
    label = tl.load(labels + row).to(tl.int32)
    share = tl.load(label_share + row)
    tl.store(label_logit + row, tl.load(logits + label))

    # Masks follow the stride, which is aligned, so that loads are 16 bytes wide for any number of classes.
    top = -float("inf")
    total = 0.0
    for start in range(0, CLASSES, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < STRIDE, eviction_policy="evict_last").to(tl.float32)
        x = tl.where(columns < CLASSES, x, -float("inf"))
        new_top = tl.maximum(top, tl.max(x))
        total = total * tl.exp(top - new_top) + tl.sum(tl.exp(x - new_top))
        top = new_top
    inverse = 1 / total
    tl.store(top_logit + row, top)
    tl.store(top_probability + row, inverse)

    tl.debug_barrier()  # the label's logit has been read before any thread overwrites it
    for start in range(0, CLASSES, BLOCK):
        columns = start + tl.arange(0, BLOCK)
        x = tl.load(logits + columns, columns < STRIDE, eviction_policy="evict_first").to(tl.float32)
        gradient = tl.exp(x - top) * inverse - tl.where(columns == label, share, 0.0)
        tl.store(logits + columns, tl.where(columns < CLASSES, gradient, 0.0), columns < STRIDE)
