"""Helpers that the tests share."""

import json
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

import seqloom
from seqloom.batch import Batch
from seqloom.config import ModelConfig, load_config
from seqloom.config.loading import presets
from seqloom.data.prepare import prepare
from seqloom.data.report import report
from seqloom.data.survey import survey
from seqloom.data.tokenizers.subword import SPECIAL_IDS
from seqloom.model.transformer import Transformer
from seqloom.tasks.base import task_of
from seqloom.trainer.plan.experiment import prepare_experiment

ROOT = Path(__file__).parents[1]
VOCAB = 50
PAD, BOS, EOS, UNK = SPECIAL_IDS
EXACT = ["model.dropout=0", "train.clip=0.3", "train.steps=6"]  # for comparing layouts
SEQLOOM = [sys.executable, "-m", "seqloom"]
SHAPE = {"d_model": 32, "heads": 4, "d_ff": 48, "encoder_layers": 2, "decoder_layers": 2, "dropout": 0}
ROTARY = {"positions": "rotary", "norm": "sandwich", "norm_type": "rms", "activation": "swiglu", "bias": False}
LAYOUTS = {
    "default": {},
    "post-norm": {"norm": "post", "positions": "learned", "activation": "geglu", "tie_embeddings": False},
    "rotary": ROTARY,
    "relative": {"positions": "relative", "d_head": 16, "output_bias": True, "predict_pad": False},
}
TRANSLATION_PRESETS = [name for name in presets() if name != "finetune" and load_config(name).task == "translate"]


make_batch = partial(Batch.from_lists, start_id=BOS)


def random_model(vocab=VOCAB, seed=0, source_vocab=None, max_length=64, **options):
    """Every parameter is random, so that no zero bias or unit gain can hide a fault."""
    torch.manual_seed(seed)
    model = Transformer(ModelConfig(**SHAPE | options), vocab, max_length, source_vocab_size=source_vocab)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)
    return model


def random_sentences(count, seed, longest=20, vocab=VOCAB):
    generator = torch.Generator().manual_seed(seed)
    lengths = torch.randint(0, longest, (count,), generator=generator).tolist()
    return [[*torch.randint(UNK + 1, vocab, (n,), generator=generator).tolist(), EOS] for n in lengths]


def gradients(loss, model):
    names, parameters = zip(*model.named_parameters(), strict=True)
    return dict(zip(names, torch.autograd.grad(loss, parameters), strict=True))


def write_corpus(stem, pairs):
    paths = stem.with_suffix(".en"), stem.with_suffix(".zh")
    for path, lines in zip(paths, zip(*pairs, strict=True), strict=True):
        path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return paths


def prepared(folder, data, *overrides):
    """`data` holds the keys of that section."""
    config = load_config({"preset": "tiny", "out": folder, "data": data}, overrides)
    return prepare(survey(config.data, config.cache, task_of(config)).holding_out(), config.data, config.cache)


def report_on(config):
    experiment, surveyed = prepare_experiment(config)
    return report(experiment.config, surveyed, experiment.prepared)


def texts_of(pairs, vocabulary):
    ids = [part.tolist() for part in np.split(pairs.tokens, np.cumsum(pairs.lengths)[:-1])]
    return list(zip(map(vocabulary.source.decode, ids[::2]), map(vocabulary.target.decode, ids[1::2]), strict=True))


def files(split, source, target):
    return [f"data.{split}.source={source}", f"data.{split}.target={target}"]


def train_arguments(out, *overrides):
    quick = ["wandb.mode=disabled", "hardware.precision=fp32", "train.log_every=1"]
    return ["tiny", f"out={out}", *quick, *overrides]


def train(out, *overrides):
    return seqloom.train(*train_arguments(out, *overrides))


def cli(*arguments, stdin="", command=SEQLOOM, **options):
    return subprocess.run(
        [*command, *map(str, arguments)], input=stdin, capture_output=True, encoding="utf-8", timeout=600, **options
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def accelerate(ranks, *flags):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", f"--main_process_port={free_port()}"]
    return [*launcher, f"--num_processes={ranks}", *flags, "-m", "seqloom"]


def torchrun(ranks, *program):
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--master-port={free_port()}"]
    return [*launcher, f"--nproc-per-node={ranks}", *map(str, program or ["-m", "seqloom"])]


def launch_many(ranks, runs, *flags):
    """Trains each list of arguments in turn, on ranks that start once."""
    result = cli(ranks, free_port(), json.dumps(runs), *flags, command=[sys.executable, ROOT / "tests/train_many.py"])
    assert (result.returncode, result.stdout) == (0, ""), result.stderr


def train_many(ranks, runs, *flags):
    """`runs` maps each `out` to its overrides."""
    launch_many(ranks, [train_arguments(out, *overrides) for out, overrides in runs.items()], *flags)


@contextmanager
def start_training(out, *overrides, until_step, command=SEQLOOM, stderr=subprocess.DEVNULL):
    """A real process, yielded once it has logged `until_step`, and waited for afterwards."""
    with subprocess.Popen([*command, "train", *train_arguments(out, *overrides)], stderr=stderr) as process:
        try:
            while logged_steps(out) < until_step:
                assert process.poll() is None
                time.sleep(0.005)
            yield process
            process.wait(120)
        finally:
            process.terminate()


def logged_steps(out):
    log = out / "metrics.jsonl"
    return log.read_bytes().count(b"\n") if log.exists() else 0


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def curve(out):
    """The metrics that do not depend on the clock."""
    return [{key: value for key, value in row.items() if not key.startswith("speed/")} for row in metrics(out)]


def weights(out):
    return load_file(out / "model" / "model.safetensors")


def assert_same_run(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)
    assert curve(one) == curve(other)


def assert_same_experiment(one, other):
    """The same up to fp32 rounding, as on another layout."""
    for row, expected in zip(metrics(one), metrics(other), strict=True):
        for key in expected:
            if key.startswith(("train/", "valid/")):
                assert row[key] == pytest.approx(expected[key], rel=1e-5), (one, key)
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=1e-5)


def cut_back(out, copy, step):
    """A copy of the run as a crash would leave it: metrics ahead of the last checkpoint, and half a row."""
    shutil.copytree(out, copy)
    for later in [saved for saved in saved_steps(copy) if saved > step]:
        shutil.rmtree(copy / f"checkpoints/step-{later:06d}")
    shutil.rmtree(copy / "model")
    with (copy / "metrics.jsonl").open("a") as file:
        file.write('{"step": 9')
    return copy


def snapshot(folder):
    return {path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()}


def saved_steps(out):
    return sorted(int(path.name.removeprefix("step-")) for path in out.glob("checkpoints/step-*"))
