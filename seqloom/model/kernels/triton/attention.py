"""Attention for short sentences: flash attention's algorithm, on tiles that hold several sentences each.

A tile is a run of consecutive tokens, wherever its sentences begin and end. It visits only the tokens of those
sentences on the other side, and masks the pairs that belong to different ones. Nothing is padded or copied.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from seqloom.batch import Packed

# OWN tokens to a tile, and OTHER tokens of the other side at a time.
FORWARD_TILES = {"OWN": 64, "OTHER": 64, "num_warps": 4, "num_stages": 1}
QUERY_GRADIENT_TILES = {"OWN": 64, "OTHER": 32, "num_warps": 4, "num_stages": 1}
KEY_GRADIENT_TILES = {"OWN": 64, "OTHER": 32, "num_warps": 4, "num_stages": 1}

_LOG2_E = tl.constexpr(1.4426950408889634)  # exp2 is one instruction, and exp two


class TritonAttention:
    def __init__(self, queries: Packed, keys: Packed, causal: bool) -> None:
        self.key_spans = _spans(queries, keys)
        self.query_spans = self.key_spans if keys is queries else _spans(keys, queries)
        self.causal = causal

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return _Attention.apply(query.to(value.dtype), key.to(value.dtype), value, self)


def _spans(own: Packed, other: Packed) -> Tensor:
    """[own tokens, 2]: where each one's sentence starts and stops on the other side."""
    tokens = torch.arange(len(own.ids), dtype=own.offsets.dtype, device=own.offsets.device)
    sentences = torch.bucketize(tokens, own.offsets[1:], right=True)
    return other.offsets.unfold(0, 2, 1)[sentences].contiguous()


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, query: Tensor, key: Tensor, value: Tensor, layout: TritonAttention) -> Tensor:
        query, key, value = (_with_dense_rows(each) for each in (query, key, value))
        tokens, heads, head_dim = query.shape
        output = query.new_empty(tokens, heads, head_dim)
        logsumexp = query.new_empty(heads, tokens, dtype=torch.float32)
        ctx.layout = layout
        ctx.constants = {
            "QUERY_STRIDE": query.stride(0),
            "KEY_STRIDE": key.stride(0),
            "VALUE_STRIDE": value.stride(0),
            "HEADS": heads,
            "HEAD_DIM": head_dim,
            "PADDED_DIM": max(16, triton.next_power_of_2(head_dim)),
            "SCALE": head_dim**-0.5,
            "CAUSAL": layout.causal,
        }
        grid = (heads * triton.cdiv(tokens, FORWARD_TILES["OWN"]),)
        _attention_forward[grid](
            query, key, value, output, logsumexp, layout.key_spans, tokens, **ctx.constants, **FORWARD_TILES
        )
        ctx.save_for_backward(query, key, value, output, logsumexp)
        return output

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value, output, logsumexp = ctx.saved_tensors
        layout = ctx.layout
        heads = query.shape[1]
        # The gradients lie side by side, as the matmul that made their inputs needs them.
        if layout.query_spans is layout.key_spans:
            grad_query, grad_key, grad_value = query.new_empty(len(query), 3, *query.shape[1:]).unbind(1)
        else:
            grad_query = query.new_empty(query.shape)
            grad_key, grad_value = key.new_empty(len(key), 2, *key.shape[1:]).unbind(1)
        delta = torch.empty_like(logsumexp)  # each query's sum of grad * output
        shared = query, key, value, grad.contiguous(), logsumexp, delta

        grid = (heads * triton.cdiv(len(query), QUERY_GRADIENT_TILES["OWN"]),)
        options = ctx.constants | QUERY_GRADIENT_TILES | {"GRAD_STRIDE": grad_query.stride(0)}
        _attention_query_gradient[grid](*shared, output, grad_query, layout.key_spans, len(query), **options)

        grid = (heads * triton.cdiv(len(key), KEY_GRADIENT_TILES["OWN"]),)
        options = ctx.constants | KEY_GRADIENT_TILES | {"GRAD_STRIDE": grad_key.stride(0)}
        _attention_key_gradient[grid](
            *shared, grad_key, grad_value, layout.query_spans, len(query), len(key), **options
        )
        return grad_query, grad_key, grad_value, None


def _with_dense_rows(x: Tensor) -> Tensor:
    return x if x[:1].is_contiguous() else x.contiguous()


@triton.jit
def _tile(
    x: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The pointers [ROWS, PADDED_DIM] of one head from token `start` on, and which of them lie before `stop`."""
    rows = tl.arange(0, ROWS)[:, None]
    features = tl.arange(0, PADDED_DIM)[None, :]
    pointers = x + tl.cast(start, tl.int64) * STRIDE + (rows * STRIDE + features)
    return pointers, (start + rows < stop) & (features < HEAD_DIM)


@triton.jit
def _load(
    x: tl.tensor,
    start: tl.tensor,
    stop: tl.tensor,
    STRIDE: tl.constexpr,
    ROWS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
) -> tl.tensor:
    pointers, inside = _tile(x, start, stop, STRIDE, ROWS, HEAD_DIM, PADDED_DIM)
    return tl.load(pointers, inside, 0.0)


@triton.jit
def _visible(
    spans: tl.tensor, start: tl.tensor, count: tl.tensor, OWN: tl.constexpr, PAST: tl.constexpr, FUTURE: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor, tl.tensor]:
    """The first and the stop of the other side's tokens: for each of the tile's [OWN, 1], and for the whole tile."""
    tokens = start + tl.arange(0, OWN)
    last = tl.minimum(start + OWN, count) - 1
    inside = tl.minimum(tokens, last)  # rows past the end repeat the last span, so that no softmax is empty
    if PAST:
        firsts = tl.load(spans + 2 * inside)
        first = tl.load(spans + 2 * start)
    else:
        firsts = inside
        first = start
    if FUTURE:
        stops = tl.load(spans + 2 * inside + 1)
        stop = tl.load(spans + 2 * last + 1)
    else:
        stops = inside + 1
        stop = last + 1
    return firsts[:, None], stops[:, None], first, stop


@triton.jit
def _attention_forward(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    output: tl.tensor,
    logsumexp: tl.tensor,
    key_spans: tl.tensor,
    queries: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    head = tl.program_id(0) % HEADS
    start = tl.program_id(0) // HEADS * OWN
    column = head * HEAD_DIM
    firsts, stops, first, stop = _visible(key_spans, start, queries, OWN, True, not CAUSAL)
    q = _load(query + column, start, queries, QUERY_STRIDE, OWN, HEAD_DIM, PADDED_DIM)

    top = tl.full([OWN], -1e30, tl.float32)  # finite, since a query may see none of the first keys
    total = tl.zeros([OWN], tl.float32)
    attended = tl.zeros([OWN, PADDED_DIM], tl.float32)
    for key_start in range(first, stop, OTHER):
        k = _load(key + column, key_start, stop, KEY_STRIDE, OTHER, HEAD_DIM, PADDED_DIM)
        v = _load(value + column, key_start, stop, VALUE_STRIDE, OTHER, HEAD_DIM, PADDED_DIM)
        others = key_start + tl.arange(0, OTHER)[None, :]
        scores = tl.dot(q, tl.trans(k)) * (SCALE * _LOG2_E)
        scores = tl.where((others >= firsts) & (others < stops), scores, -float("inf"))
        new_top = tl.maximum(top, tl.max(scores, 1))
        weights = tl.exp2(scores - new_top[:, None])
        shrink = tl.exp2(top - new_top)
        total = total * shrink + tl.sum(weights, 1)
        attended = tl.dot(weights.to(v.dtype), v, attended * shrink[:, None])
        top = new_top

    pointers, inside = _tile(output + column, start, queries, HEADS * HEAD_DIM, OWN, HEAD_DIM, PADDED_DIM)
    tl.store(pointers, attended * (1 / total)[:, None], inside)
    tokens = start + tl.arange(0, OWN)
    tl.store(logsumexp + head * queries + tokens, top + tl.log2(total), tokens < queries)


@triton.jit
def _attention_query_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    logsumexp: tl.tensor,
    delta: tl.tensor,
    output: tl.tensor,
    grad_query: tl.tensor,
    key_spans: tl.tensor,
    queries: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    GRAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """Also writes `delta`, which `_attention_key_gradient` reads."""
    head = tl.program_id(0) % HEADS
    start = tl.program_id(0) // HEADS * OWN
    column = head * HEAD_DIM
    tokens = start + tl.arange(0, OWN)
    firsts, stops, first, stop = _visible(key_spans, start, queries, OWN, True, not CAUSAL)
    q = _load(query + column, start, queries, QUERY_STRIDE, OWN, HEAD_DIM, PADDED_DIM)
    g = _load(grad + column, start, queries, HEADS * HEAD_DIM, OWN, HEAD_DIM, PADDED_DIM)
    o = _load(output + column, start, queries, HEADS * HEAD_DIM, OWN, HEAD_DIM, PADDED_DIM)
    log_total = tl.load(logsumexp + head * queries + tokens, tokens < queries, 0.0)
    expected = tl.sum(g.to(tl.float32) * o.to(tl.float32), 1)
    tl.store(delta + head * queries + tokens, expected, tokens < queries)

    grad_q = tl.zeros([OWN, PADDED_DIM], tl.float32)
    for key_start in range(first, stop, OTHER):
        k = _load(key + column, key_start, stop, KEY_STRIDE, OTHER, HEAD_DIM, PADDED_DIM)
        v = _load(value + column, key_start, stop, VALUE_STRIDE, OTHER, HEAD_DIM, PADDED_DIM)
        others = key_start + tl.arange(0, OTHER)[None, :]
        scores = tl.dot(q, tl.trans(k)) * (SCALE * _LOG2_E) - log_total[:, None]
        weights = tl.exp2(tl.where((others >= firsts) & (others < stops), scores, -float("inf")))
        grad_scores = weights * (tl.dot(g, tl.trans(v)) - expected[:, None])
        grad_q = tl.dot(grad_scores.to(k.dtype), k, grad_q)

    pointers, inside = _tile(grad_query + column, start, queries, GRAD_STRIDE, OWN, HEAD_DIM, PADDED_DIM)
    tl.store(pointers, grad_q * SCALE, inside)


@triton.jit
def _attention_key_gradient(
    query: tl.tensor,
    key: tl.tensor,
    value: tl.tensor,
    grad: tl.tensor,
    logsumexp: tl.tensor,
    delta: tl.tensor,
    grad_key: tl.tensor,
    grad_value: tl.tensor,
    query_spans: tl.tensor,
    queries: tl.tensor,
    keys: tl.tensor,
    QUERY_STRIDE: tl.constexpr,
    KEY_STRIDE: tl.constexpr,
    VALUE_STRIDE: tl.constexpr,
    GRAD_STRIDE: tl.constexpr,
    HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    PADDED_DIM: tl.constexpr,
    SCALE: tl.constexpr,
    CAUSAL: tl.constexpr,
    OWN: tl.constexpr,
    OTHER: tl.constexpr,
) -> None:
    """Of the keys and the values. Scores are transposed here: [keys, queries]."""
    head = tl.program_id(0) % HEADS
    start = tl.program_id(0) // HEADS * OWN
    column = head * HEAD_DIM
    firsts, stops, first, stop = _visible(query_spans, start, keys, OWN, not CAUSAL, True)
    k = _load(key + column, start, keys, KEY_STRIDE, OWN, HEAD_DIM, PADDED_DIM)
    v = _load(value + column, start, keys, VALUE_STRIDE, OWN, HEAD_DIM, PADDED_DIM)

    grad_k = tl.zeros([OWN, PADDED_DIM], tl.float32)
    grad_v = tl.zeros([OWN, PADDED_DIM], tl.float32)
    for query_start in range(first, stop, OTHER):
        q = _load(query + column, query_start, stop, QUERY_STRIDE, OTHER, HEAD_DIM, PADDED_DIM)
        g = _load(grad + column, query_start, stop, HEADS * HEAD_DIM, OTHER, HEAD_DIM, PADDED_DIM)
        others = query_start + tl.arange(0, OTHER)[None, :]
        log_total = tl.load(logsumexp + head * queries + others, others < stop, 0.0)
        expected = tl.load(delta + head * queries + others, others < stop, 0.0)
        scores = tl.dot(k, tl.trans(q)) * (SCALE * _LOG2_E) - log_total
        weights = tl.exp2(tl.where((others >= firsts) & (others < stops), scores, -float("inf")))
        grad_v = tl.dot(weights.to(g.dtype), g, grad_v)
        grad_scores = weights * (tl.dot(v, tl.trans(g)) - expected)
        grad_k = tl.dot(grad_scores.to(q.dtype), q, grad_k)

    pointers, inside = _tile(grad_key + column, start, keys, GRAD_STRIDE, OWN, HEAD_DIM, PADDED_DIM)
    tl.store(pointers, grad_k * SCALE, inside)
    pointers, inside = _tile(grad_value + column, start, keys, GRAD_STRIDE, OWN, HEAD_DIM, PADDED_DIM)
    tl.store(pointers, grad_v, inside)
