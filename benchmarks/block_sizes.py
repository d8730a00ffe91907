"""Times the Triton kernels' block sizes on a GPU: python benchmarks/block_sizes.py

The shapes are those of `base` at 25,000 and 4,096 tokens. `*` marks the sizes that seqloom uses.
"""

import multiprocessing
from itertools import product
from unittest.mock import patch

import numpy as np
import torch
from triton.testing import do_bench_cudagraph

from seqloom.batch import Packed
from seqloom.model.kernels.gpu_attention import FlashAttention
from seqloom.model.kernels.triton import attention, dropout, norm, softmax, sums

TOKENS = 25_088, 4096


def grid(**choices):
    return [dict(zip(choices, values, strict=True)) for values in product(*choices.values())]


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, device="cuda", dtype=dtype, requires_grad=True)


def forward_and_backward(function, *inputs):
    grad = torch.randn_like(function(*inputs))
    return lambda: torch.autograd.grad(function(*inputs), inputs, grad)


def attend(tokens, kernel=attention.TritonAttention):
    ends = np.cumsum(np.random.default_rng(0).gamma(3, 10, tokens).astype(int) + 1)
    lengths = np.diff([0, *ends[ends < tokens], tokens])
    side = Packed.of(np.full(tokens, 5), lengths).to(torch.device("cuda"))
    inputs = [each.detach().requires_grad_() for each in randn(tokens, 3, 8, 64).unbind(1)]
    return forward_and_backward(kernel(side, side, False), *inputs)


def normalise(tokens):
    def function(x, weight, bias):
        return norm.norm_with_residual(x, weight, bias, 1e-5, x.dtype)[1]

    return forward_and_backward(function, randn(tokens, 512), *(randn(512, dtype=torch.float32) for _ in range(2)))


def drop(tokens):
    rate = torch.tensor(0.1, device="cuda")
    return forward_and_backward(lambda x: dropout.fused_dropout(x, rate, "relu"), randn(tokens, 2048))


def add_up(tokens, function=sums.column_sums):
    inputs = [randn(tokens, width).detach() for width in (512, 512, 512, 1536, 2048)]
    return lambda: [function(x) for x in inputs]


def loss(_tokens):
    logits, found = randn(4096, 32_000).detach(), torch.zeros(3, 4096, device="cuda")
    labels, share = torch.zeros(4096, device="cuda", dtype=torch.int64), torch.ones(4096, device="cuda")
    return lambda: softmax.softmax_gradient(logits, labels, share, found)


TILES = [
    *grid(OWN=[64], OTHER=[16, 32, 64, 128], num_warps=[4], num_stages=[1, 2]),
    *grid(OWN=[64], OTHER=[32], num_warps=[4], num_stages=[3]),
    *grid(OWN=[32], OTHER=[16, 32], num_warps=[2], num_stages=[1, 2]),
    *grid(OWN=[16], OTHER=[16, 32], num_warps=[1], num_stages=[1, 2]),
]
NORM_BLOCKS = [{"VALUES": values, "num_warps": warps} for values, warps in product((1024, 2048, 4096), (2, 4, 8))]
# The work, the sizes in use, and the others to try.
SWEEPS = {
    "attention, forward": (attend, attention.FORWARD_TILES, TILES),
    "attention, query gradient": (attend, attention.QUERY_GRADIENT_TILES, TILES),
    "attention, key gradient": (attend, attention.KEY_GRADIENT_TILES, TILES),
    "flash attention": (lambda tokens: attend(tokens, FlashAttention), {}, [{}]),
    "norm, forward": (normalise, norm.FORWARD_BLOCKS, NORM_BLOCKS),
    "norm, backward": (
        normalise,
        norm.BACKWARD_BLOCKS,
        [each | {"PROGRAMS": programs} for each in NORM_BLOCKS for programs in (264, 512, 1024)],
    ),
    "dropout": (drop, dropout.BLOCKS, grid(BLOCK=[1024, 2048, 4096], num_warps=[4, 8])),
    "column sums": (
        add_up,
        sums.SLICE_BLOCKS,
        grid(ROWS=[32, 64, 128], COLUMNS=[64, 128], num_warps=[4], PROGRAMS=[512, 1024]),
    ),
    "torch's column sums": (lambda tokens: add_up(tokens, lambda x: x.sum(0, dtype=torch.float32)), {}, [{}]),
    "softmax": (loss, softmax.BLOCKS, grid(BLOCK=[4096, 8192, 16384, 32768], num_warps=[8, 16, 32])),
}


def compile_one(case):
    work, used, tried = SWEEPS[case[0]]
    with patch.dict(used, tried[case[1]]):
        work(TOKENS[-1])()


def microseconds(work, tokens):
    """Large inputs take turns, or the L2 cache would serve them."""
    calls = [work(tokens) for _ in range(3 if tokens == TOKENS[0] else 1)]
    return 1000 * do_bench_cudagraph(lambda: [call() for call in calls], rep=2) / len(calls)


if __name__ == "__main__":
    with multiprocessing.get_context("fork").Pool(4) as pool:
        pool.map(compile_one, [(name, at) for name, sweep in SWEEPS.items() for at in range(len(sweep[2]))], 1)
    print("Compiled. Microseconds for the forward and the backward pass, at", TOKENS, "tokens:", flush=True)
    for name, (work, used, tried) in SWEEPS.items():
        rows = []
        for sizes in tried:
            mark = "*" if sizes.items() <= used.items() else " "
            with patch.dict(used, sizes):
                rows.append(([microseconds(work, tokens) for tokens in TOKENS], mark, sizes))
        print(f"\n{name}")
        for times, mark, sizes in sorted(rows, key=lambda row: row[0]):
            print(*(f"{each:8.1f}" for each in times), mark, sizes, flush=True)
