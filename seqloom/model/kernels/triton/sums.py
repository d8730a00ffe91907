"""Sums over all tokens, for the gradients of biases and norms."""

import torch
import triton
import triton.language as tl
from torch import Tensor

# A tall matrix is first summed in slices of rows, so that there are enough programs to keep the memory busy.
SLICE_BLOCKS = {"ROWS": 64, "COLUMNS": 64, "num_warps": 4, "PROGRAMS": 1024}
FINAL_BLOCKS = {"ROWS": 256, "COLUMNS": 8, "num_warps": 4}
MOST_FINAL_ROWS = 1024


def column_sums(x: Tensor) -> Tensor:
    """[rows, width] -> [width], in fp32."""
    x = x.contiguous()
    if len(x) > MOST_FINAL_ROWS:
        blocks = dict(SLICE_BLOCKS)
        slices = triton.cdiv(blocks.pop("PROGRAMS"), triton.cdiv(x.shape[1], blocks["COLUMNS"]))
        x = _sum_slices(x, min(slices, triton.cdiv(len(x), blocks["ROWS"])), blocks)
    return _sum_slices(x, 1, FINAL_BLOCKS)[0]


def _sum_slices(x: Tensor, slices: int, blocks: dict[str, int]) -> Tensor:
    rows, width = x.shape
    sums = x.new_empty(slices, width, dtype=torch.float32)
    _column_sums[triton.cdiv(width, blocks["COLUMNS"]), slices](x, sums, rows, WIDTH=width, **blocks)
    return sums


@triton.jit(do_not_specialize=["count"])
def _column_sums(
    x: tl.tensor, sums: tl.tensor, count: tl.tensor, WIDTH: tl.constexpr, ROWS: tl.constexpr, COLUMNS: tl.constexpr
) -> None:
    columns = tl.program_id(0) * COLUMNS + tl.arange(0, COLUMNS)
    total = tl.zeros([ROWS, COLUMNS], tl.float32)
    for first_row in range(tl.program_id(1) * ROWS, count, tl.num_programs(1) * ROWS):
        rows = first_row + tl.arange(0, ROWS)[:, None]
        inside = (rows < count) & (columns < WIDTH)[None, :]
        total += tl.load(x + rows.to(tl.int64) * WIDTH + columns[None, :], inside, 0.0).to(tl.float32)
    tl.store(sums + tl.program_id(1) * WIDTH + columns, tl.sum(total, 0), columns < WIDTH)
