"""The shapes of a GPU's batches, and how well they fill attention's tiles: python benchmarks/batches.py DATA

DATA holds news-en-de/. It needs no GPU.
"""

import sys
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory
from time import thread_time

import torch

from seqloom.batch import fix_shape, tensors_of
from seqloom.config import load_config
from seqloom.data.loader import load_updates
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position
from seqloom.model.kernels.attention import prepare_attention
from seqloom.model.kernels.bins import TILE
from seqloom.trainer.plan.experiment import prepare_experiment

UPDATES = 500


def computed_scores(side):
    if side.kernel == "flash":
        return int(((side.lengths + -side.lengths % TILE) ** 2).sum())
    if side.kernel == "flex":
        return int(side.joint_bins.tiles[1].sum()) * TILE**2
    return sum(count * width**2 for count, width in side.joint_bins.shapes)


def shape_of(batch):
    bins = batch.source.joint_bins
    return *(each.shape for each in tensors_of(batch)), bins and bins.shapes


def rows(run, batch_tokens):
    options = {"batch_tokens": batch_tokens, "micro_tokens": 10**6, "rank": 0, "ranks": 1}
    collate = partial(Pairs.batch, start_id=run.vocabulary.start_id, fill=fix_shape)
    updates = islice(load_updates(run.data.windows(1, Position()), collate, **options), UPDATES)
    batches = [update.batches[0] for update in updates]
    is_real = torch.cat([side.is_real for batch in batches for side in (batch.source, batch.target)])
    real = float(is_real.float().mean())
    needed = sum(int((batch.source.lengths**2).sum()) for batch in batches)
    for kernel in ("flash", "sdpa", "flex"):
        began = thread_time()
        prepared = [prepare_attention(batch, kernel, run.config.model, torch.device("cuda")) for batch in batches]
        milliseconds = 1000 * (thread_time() - began) / UPDATES
        use = needed / sum(computed_scores(batch.source) for batch in prepared)
        shapes = len(set(map(shape_of, prepared)))
        yield f"| {batch_tokens:,} | {real:.1%} | `{kernel}` | {shapes} | {use:.1%} | {milliseconds:.1f} ms |"


if __name__ == "__main__":
    news = Path(sys.argv[1]) / "news-en-de"
    with TemporaryDirectory() as cache:
        text = f"data.train.source={news}/*.en", f"data.train.target={news}/*.de"
        run, _ = prepare_experiment(load_config("base", [*text, "data.vocab_size=32000", f"data.cache={cache}"]))
        print("| Tokens in an update | Not filler | Kernel | Shapes | Tile use | Building bins |")
        print("|---|---|---|---|---|---|")
        for batch_tokens in (25_000, 4096):
            print(*rows(run, batch_tokens), sep="\n")
