"""Preparing and loading large corpora: python benchmarks/corpora.py [PAIRS ...] [--folder DIR]

The text is made up: sentences of news length, from two million words with Zipf's frequencies.
"""

import argparse
import json
import subprocess
import sys
import time
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.compute as pc
import sentencepiece

from seqloom.batch import round_tokens
from seqloom.data.loader import load_updates
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position
from seqloom.data.store import Store

WORDS, STEP = 2_000_000, 100_000
SYLLABLES = [a + b for a in [*"bdfghklmnprstvwz", "st", "sch", "tr", ""] for b in [*"aeiouä", "en", "er", "an", "in"]]


def write_text(paths, pairs):
    random = np.random.default_rng(0)
    sizes = np.clip(np.log(np.arange(2, WORDS + 2)) / 3 + random.random(WORDS), 1, None).astype(int)  # rare is long
    frequencies = np.cumsum(np.arange(2, WORDS + 2) ** -1.1)
    usual = random.gamma(3, 7, pairs)
    for path in paths:
        words = joined(pa.array(SYLLABLES).take(random.integers(len(SYLLABLES), size=sizes.sum())), sizes, "")
        with path.open("wb") as file:
            for start in range(0, pairs, STEP):
                part = usual[start : start + STEP]
                counts = (part * random.normal(1, 0.1, len(part))).clip(1, 120).astype(int)
                drawn = frequencies.searchsorted(random.random(counts.sum()) * frequencies[-1])
                file.write(("\n".join(joined(words.take(drawn), counts, " ").to_pylist()) + "\n").encode())


def joined(parts, counts, separator):
    return pc.binary_join(pa.ListArray.from_arrays(np.append(0, np.cumsum(counts)), parts), separator)


def prepare(*overrides):
    """The whole command's report, seconds, and peak private memory in MB."""
    began, peak = time.perf_counter(), 0
    command = [sys.executable, "-m", "seqloom", "data", "base", "data.vocab_size=32000", *overrides, "--json"]
    with psutil.Popen(command, stdout=subprocess.PIPE) as process:
        while process.poll() is None:
            memory = process.memory_info()
            peak = max(peak, memory.rss - memory.shared)
            time.sleep(0.02)
        return json.load(process.stdout), time.perf_counter() - began, peak / 2**20


def bare_seconds(paths, model):
    """Only the time inside `encode`, on all cores: reading, and freeing its results, are left out."""
    pieces, seconds = sentencepiece.SentencePieceProcessor(model_file=str(model)), 0
    for path in paths:
        with path.open(encoding="utf-8") as file:
            while lines := [line[:-1] for line in islice(file, 20_000)]:
                began = time.perf_counter()
                ids = pieces.encode(lines, num_threads=psutil.cpu_count())
                seconds += time.perf_counter() - began
                del ids
    return seconds


def loader(store, cursor=0, ranks=1, batch_tokens=25_000):
    windows = store.windows(1, Position(cursor))
    collate = partial(Pairs.batch, start_id=1, fill=round_tokens)
    return load_updates(windows, collate, batch_tokens=batch_tokens, micro_tokens=60_000, rank=ranks // 2, ranks=ranks)


def first_update_seconds(folder, share):
    began = time.perf_counter()
    store = Store(folder)
    next(loader(store, int(share * len(store))))
    return time.perf_counter() - began


def tokens_per_second(updates):
    """The real target tokens that this one rank is given."""
    began, tokens = time.perf_counter(), 0
    while (seconds := time.perf_counter() - began) < 4:
        tokens += sum(np.count_nonzero(batch.labels.numpy()) for batch in next(updates).batches.values())
    return tokens / seconds


def measure(folder, pairs):
    paths = folder / "text.src", folder / "text.tgt"
    write_text(paths, pairs)
    time.sleep(2)  # newer files are read again at each start
    options = f"out={folder}/run", f"data.train.source={paths[0]}", f"data.train.target={paths[1]}"
    report, seconds, memory = prepare(*options)
    bare = bare_seconds(paths, next(folder.glob("run/cache/tokenizer-*/tokenizer.model")))
    place = Path(report["store"])
    store = Store(place)
    return {
        "Text, MB": sum(path.stat().st_size for path in paths) / 2**20,
        "Store, MB": sum(path.stat().st_size for path in place.iterdir()) / 2**20,
        "Target tokens in a pair": report["lengths"]["target"]["mean"],
        "`seqloom data`, s": seconds,
        "Bare SentencePiece, s": bare,
        "Their ratio": seconds / bare,
        "Peak private memory, MB": memory,
        "`seqloom data` again, s": prepare(*options)[1],
        "First update, at 1% of an epoch, s": first_update_seconds(place, 0.01),
        "First update, at 99%, s": first_update_seconds(place, 0.99),
        "Loader, one rank, M tokens/s": tokens_per_second(loader(store)) / 1e6,
        "One of 64 ranks, 25k tokens each": tokens_per_second(loader(store, 0, 64, 64 * 25_000)) / 1e6,
        "One of 64 ranks, 4k tokens each": tokens_per_second(loader(store, 0, 64, 64 * 4096)) / 1e6,
        "One of 64 ranks, 25k tokens in all": tokens_per_second(loader(store, 0, 64)) / 1e6,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="*", type=float, default=[1e6, 1e7])
    parser.add_argument("--folder", help="for the scratch files, 450 MB for each million pairs")
    arguments, columns = parser.parse_args(), []
    for pairs in arguments.pairs:
        with TemporaryDirectory(dir=arguments.folder) as folder:
            columns.append(measure(Path(folder), int(pairs)))
    print("| Pairs |", " | ".join(f"{pairs:,.0f}" for pairs in arguments.pairs), "|")
    for name in columns[0]:
        print(f"| {name} |", " | ".join(f"{column[name]:,.2f}" for column in columns), "|")


if __name__ == "__main__":
    main()
