"""seqloom, through `seqloom train` and `seqloom.load`."""

import json
import re
import shutil
import sys

from peers.common import PRECISION, run

NAME = "seqloom"
TIMED_TRANSLATION = """
import json, sys, time, seqloom
from seqloom.data.text import read_lines
from pathlib import Path
seqloom.tune_allocator()  # as the peers' allocators are tuned
translator, lines = seqloom.load(sys.argv[1]), list(read_lines(Path(sys.argv[2])))
translator.translate(lines[:8], beam=int(sys.argv[3]))  # loads the kernels
print("ready", flush=True)
time.sleep(1)  # in which the other processes are paused
began = time.perf_counter()
found = translator.translate(lines, beam=int(sys.argv[3]))
print(json.dumps([found, time.perf_counter() - began]))
"""


def train(preset, folder, threads, *overrides, until=None, **variables):
    shutil.rmtree(folder, ignore_errors=True)
    command = [sys.executable, "-m", "seqloom", "train", preset, f"out={folder}", *overrides]
    return run(command, threads, until, **variables)


def settings(job):
    shape = {"d_model": job.d_model, "heads": job.heads, "d_ff": job.d_ff, "encoder_layers": job.layers}
    model = shape | {"decoder_layers": job.layers, "norm": "pre", "ff_dropout": 0.1}
    keys = [f"model.{key}={value}" for key, value in model.items()]
    return [*job.corpus.overrides(), *keys, f"train.batch_tokens={job.batch_tokens}", "wandb.mode=disabled"]


def timed(preset, folder, threads, overrides, steps, every=1, alone_from=None):
    """The run, and each report's second and real target tokens. Updates differ in size by less than a sentence."""
    lines = {"until": f"^step {steps}/", "alone_from": f"^step {alone_from}/"}
    result = train(preset, folder, threads, *overrides, f"train.log_every={every}", **lines)
    seconds = [second for second, line in result.lines if re.match(r"step \d+/\d+  loss", line)]
    rows = (folder / "metrics.jsonl").read_text().splitlines()
    return result, [
        (second, every * json.loads(row)["train/tokens"]) for second, row in zip(seconds, rows, strict=False)
    ]


def updates(job, folder, threads, tuned, *more):
    """It is the same `tuned` or not."""
    overrides = [*settings(job), f"hardware.precision={PRECISION}", *more]
    return timed("base", folder, threads, overrides, job.steps, job.every, job.alone_from)


def train_to_decode(job, folder, threads, steps):
    """Quickly, since only a trained model ends its sentences."""
    recipe = {"steps": steps, "optimizer": "muon", "schedule": "constant", "lr": 6e-3, "warmup": 30, "cooldown": 0.9}
    train("base", folder, threads, *settings(job), "model.dropout=0", f"train={json.dumps(recipe)}")


def translate(model, source, threads, beam=5):
    """The translations and their seconds, tokenizing included."""
    command = [sys.executable, "-c", TIMED_TRANSLATION, model, source, beam]
    return json.loads(run(command, threads, alone_from="^ready").text(1))
