"""Helpers that the tests share."""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file

import seqloom
from seqloom.batch import EOS, UNK
from seqloom.config import ModelConfig
from seqloom.model.transformer import Transformer

ROOT = Path(__file__).parents[1]
VOCAB = 50
SEQLOOM = [sys.executable, "-m", "seqloom"]
ROTARY = {
    "positions": "rotary",
    "norm": "sandwich",
    "norm_type": "rms",
    "activation": "swiglu",
    "bias": False,
}
LAYOUTS = {
    "default": {},
    "post-norm": {"norm": "post", "positions": "learned", "activation": "geglu", "tie_embeddings": False},
    "rotary": ROTARY,
}


def random_model(vocab=VOCAB, seed=0, **options):
    """Every parameter is random, so that no zero bias or unit gain can hide a fault."""
    shape = {"d_model": 32, "heads": 4, "d_ff": 48, "encoder_layers": 2, "decoder_layers": 2, "dropout": 0}
    torch.manual_seed(seed)
    model = Transformer(ModelConfig(**shape | options), vocab, max_length=64)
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


def files(split, source, target):
    return [f"data.{split}.source={source}", f"data.{split}.target={target}"]


def train_arguments(out, *overrides):
    quick = ["wandb.mode=disabled", "hardware.precision=fp32", "train.log_every=1"]
    return ["tiny", f"out={out}", *quick, *overrides]


def train(out, *overrides):
    return seqloom.train(*train_arguments(out, *overrides))


def cli(*arguments, stdin="", command=SEQLOOM, **options):
    return subprocess.run(
        [*command, *map(str, arguments)],
        input=stdin,
        capture_output=True,
        encoding="utf-8",
        timeout=600,
        **options,
    )


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def accelerate(ranks, *flags):
    launcher = [sys.executable, "-m", "accelerate.commands.launch", f"--main_process_port={free_port()}"]
    return [*launcher, f"--num_processes={ranks}", *flags, "-m", "seqloom"]


def start_training(out, *overrides, until_step):
    """A real process, returned once it has logged `until_step`."""
    process = subprocess.Popen(
        [*SEQLOOM, "train", *train_arguments(out, *overrides)], stderr=subprocess.DEVNULL
    )
    log = out / "metrics.jsonl"
    while not log.exists() or log.read_bytes().count(b"\n") < until_step:
        assert process.poll() is None
        time.sleep(0.005)
    return process


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def curve(out):
    """The metrics that do not depend on the clock."""
    return [
        {key: value for key, value in row.items() if not key.startswith("speed/")} for row in metrics(out)
    ]


def weights(out):
    return load_file(out / "model" / "model.safetensors")


def assert_same_run(one, other):
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=0)
    assert curve(one) == curve(other)


def snapshot(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns) for path in folder.rglob("*") if path.is_file()
    }


def saved_steps(out):
    return sorted(int(path.name.removeprefix("step-")) for path in (out / "checkpoints").iterdir())
