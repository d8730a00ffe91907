"""Scaling on a CPU: two ranks against one, the stall of a save, and each strategy's memory.

python benchmarks/scaling.py {speed,saving,memory} [key=value ...]

`speed` and `saving` use the `small` preset, so give them a corpus with the overrides.
"""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from statistics import median
from tempfile import TemporaryDirectory
from time import perf_counter

REPEATS = 5
SPEED_UP_TARGET, STALL_TARGET = 1.8, 0.01
MODEL_OF_200M = ["big", "data.vocab_size=24000", "train.batch_tokens=1024", "hardware.micro_tokens=512"]


def bench(ranks: int, *arguments: str) -> dict[str, float]:
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    command = [sys.executable, *launcher, "-m", "seqloom", "bench", *arguments, "--json"]
    result = subprocess.run(command, env=os.environ | {"OMP_NUM_THREADS": "1"}, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return json.loads(result.stdout)


def speed(overrides: list[str]) -> bool:
    """The same updates on one and on two single-thread ranks, interleaved.

    Two unconnected processes at once show the most that this machine's cores allow.
    """

    def rate(ranks: int) -> float:
        return bench(ranks, "small", *overrides, "--seconds=8")["tokens_per_s"]

    ratios, ceilings = [], []
    for _ in range(REPEATS):
        one, two = rate(1), rate(2)
        with ThreadPoolExecutor(2) as pool:
            apart = sum(pool.map(rate, [1, 1]))
        ratios.append(two / one)
        ceilings.append(apart / one)
        print(f"tokens/s: 1 rank {one:,.0f}; 2 ranks {two:,.0f}; 2 unconnected {apart:,.0f}", flush=True)
    for name, found in (("2 ranks", ratios), ("2 unconnected", ceilings)):
        print(f"{name}: {median(found):.2f}x ({min(found):.2f} to {max(found):.2f})")
    return median(ratios) >= SPEED_UP_TARGET


def saving(overrides: list[str]) -> bool:
    """What the loop waits for at each save, and at worst loses to the writing thread, against the time between."""
    import seqloom
    from seqloom.trainer.checkpoint.writer import CheckpointWriter
    from seqloom.trainer.loop import Trainer

    def timed(owner: type, name: str) -> list[tuple[float, float]]:
        method, spans = getattr(owner, name), []

        def wrapper(*arguments: object, **options: object) -> None:
            began = perf_counter()
            method(*arguments, **options)
            spans.append((began, perf_counter() - began))

        setattr(owner, name, wrapper)
        return spans

    saves, writes = timed(Trainer, "_save"), timed(CheckpointWriter, "_write")
    seqloom.tune_allocator()
    with TemporaryDirectory() as out:
        seqloom.train("small", *overrides, f"out={out}", "train.steps=400")
    interval = saves[-1][0] - saves[0][0]
    stall, write = (sum(seconds for _, seconds in spans[1:]) for spans in (saves, writes))
    print(f"in {interval:.0f} s: stalled for {stall:.3f} s ({stall / interval:.2%}); target {STALL_TARGET:.0%}")
    print(f"wrote in the background for {write:.3f} s ({write / interval:.2%})")
    return stall / interval < STALL_TARGET


def memory(overrides: list[str]) -> bool:
    """The peak resident memory of the larger of two ranks. Each stage should need less than the one before."""
    peaks = []
    for name in ("ddp", "zero1", "zero2", "zero3"):
        peaks.append(bench(2, *MODEL_OF_200M, f"hardware.strategy={name}", *overrides, "--seconds=0")["peak_memory_mb"])
        print(f"{name}: {peaks[-1]:,.0f} MB", flush=True)
    return peaks == sorted(peaks, reverse=True)


if __name__ == "__main__":
    benchmarks = {function.__name__: function for function in (speed, saving, memory)}
    if len(sys.argv) < 2 or sys.argv[1] not in benchmarks:
        sys.exit(__doc__)
    sys.exit(0 if benchmarks[sys.argv[1]](sys.argv[2:]) else "the target was missed")
