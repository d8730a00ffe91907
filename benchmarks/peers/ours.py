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
print(json.dumps([translator.translate(lines, beam=int(sys.argv[3])), time.perf_counter() - began]))
"""


def train(preset, folder, threads, *overrides, until=None):
    shutil.rmtree(folder, ignore_errors=True)
    return run([sys.executable, "-m", "seqloom", "train", preset, f"out={folder}", *overrides], threads, until)


def settings(job):
    shape = {"d_model": job.d_model, "heads": job.heads, "d_ff": job.d_ff, "encoder_layers": job.layers}
    model = shape | {"decoder_layers": job.layers, "norm": "pre", "ff_dropout": 0.1}
    keys = [f"model.{key}={value}" for key, value in model.items()]
    return [*job.corpus.overrides(), *keys, f"train.batch_tokens={job.batch_tokens}", "wandb.mode=disabled"]


def timed(preset, folder, threads, overrides, steps):
    """The run, and the second and the real target tokens of each update."""
    result = train(preset, folder, threads, *overrides, "train.log_every=1", until=f"^step {steps}/")
    seconds = [second for second, line in result.lines if re.match(r"step \d+/\d+  loss", line)]
    rows = (folder / "metrics.jsonl").read_text().splitlines()
    return result, [(second, json.loads(row)["train/tokens"]) for second, row in zip(seconds, rows, strict=False)]


def updates(job, folder, threads, tuned):
    """It is the same `tuned` or not."""
    return timed("base", folder, threads, [*settings(job), "hardware.precision=bf16"], job.steps)


def translate(model, source, threads, beam=5):
    """The translations and their seconds, tokenizing included."""
    return json.loads(run([sys.executable, "-c", TIMED_TRANSLATION, model, source, beam], threads).lines[-1][1])
