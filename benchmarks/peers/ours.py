"""seqloom, through `seqloom train` and `seqloom.load`."""

import json
import re
import shutil
import sys

from peers.common import run

NAME = "seqloom"
TIMED_TRANSLATION = """
import json, sys, time, seqloom
from seqloom.data.text import read_lines
from pathlib import Path
translator, lines = seqloom.load(sys.argv[1]), list(read_lines(Path(sys.argv[2])))
began = time.perf_counter()
print(json.dumps([translator.translate(lines), time.perf_counter() - began]))
"""


def train(preset, folder, threads, *overrides, until=None):
    shutil.rmtree(folder, ignore_errors=True)
    return run([sys.executable, "-m", "seqloom", "train", preset, f"out={folder}", *overrides], threads, until)


def settings(job):
    shape = {"d_model": job.d_model, "heads": job.heads, "d_ff": job.d_ff, "encoder_layers": job.layers}
    model = shape | {"decoder_layers": job.layers, "norm": "pre", "ff_dropout": 0.1}
    keys = [f"model.{key}={value}" for key, value in model.items()]
    return [*job.corpus.overrides(), *keys, f"train.batch_tokens={job.batch_tokens}", "wandb.mode=disabled"]


def updates(job, folder, threads, tuned):
    """The run, and the second and the real target tokens of each update. It is the same `tuned` or not."""
    same = "hardware.precision=bf16", "train.log_every=1"
    result = train("base", folder, threads, *settings(job), *same, until=f"^step {job.steps}/")
    seconds = [second for second, line in result.lines if re.match(r"step \d+/", line)]
    rows = (folder / "metrics.jsonl").read_text().splitlines()
    return result, [(second, json.loads(row)["train/tokens"]) for second, row in zip(seconds, rows, strict=False)]


def translate(corpus, model, split, threads):
    """The translations and their seconds, tokenizing included."""
    result = run([sys.executable, "-c", TIMED_TRANSLATION, model, corpus.sides[split][0]], threads)
    return json.loads(result.lines[-1][1])
