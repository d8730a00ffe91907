"""Every pair of options works together: it learns, resumes bit for bit, and is the same on another layout."""

import random
from itertools import combinations

import pytest
from support import ROTARY, assert_same_run, curve, cut_back, train, train_many, write_corpus

import seqloom

AXES = {
    "strategy": [[f"hardware.strategy={name}"] for name in ("ddp", "zero1", "zero2", "zero3")],
    "precision": [[f"hardware.precision={name}"] for name in ("fp32", "bf16", "fp16")],
    "optimizer": [["train.optimizer=adam"], ["train.optimizer=muon", "train.weight_decay=0.1"]],
    "model": [
        ["model={norm: post, positions: learned, tie_embeddings: false, output_bias: true}"],
        [f"model.{key}={value}" for key, value in ROTARY.items()],
        ["model={positions: relative, activation: geglu_tanh, d_head: 8, predict_pad: false, tie_embeddings: inputs}"],
        ["model.init=ORIGIN", "train.freeze=encoder.layers.0", "data.symbols=[<x>]"],
    ],
    "reading": [[], ["data.stream=true"], ["data.subword_sampling=0.2", "data.deduplicate=true"]],
    "vocabulary": [[], ["data.vocabulary=separate"]],
    "mixing": [[], ["data.train.b.weight=3", "data.train.b.prefix=<b>"]],
    "averaging": [[], ["train.ema=0.5"], ["train.average=2"]],
    "memory": [[], ["hardware.checkpoint_activations=true"], ["hardware.micro_tokens=150"]],
    "dropout": [["model.dropout=0"], ["model.dropout=0.1", "model.attention_dropout=0.1", "model.ff_dropout=0.1"]],
}


def covering(sizes, seed=0):
    """Rows of choices in which every two values of different axes meet."""
    draw, rows = random.Random(seed), []
    values = [(axis, value) for axis, size in enumerate(sizes) for value in range(size)]
    left = {(one, other) for one, other in combinations(values, 2) if one[0] != other[0]}
    while left:
        candidates = ([draw.randrange(size) for size in sizes] for _ in range(500))
        rows.append(max(candidates, key=lambda row: len(left.intersection(combinations(enumerate(row), 2)))))
        left -= set(combinations(enumerate(rows[-1]), 2))
    return rows


@pytest.mark.slow
def test_every_pairing(pairs, corpus, trained, tmp_path):
    sides = {"a": write_corpus(tmp_path / "a", pairs[:400]), "b": write_corpus(tmp_path / "b", pairs[700:1000])}
    corpora = ", ".join(f"{name}: {{source: {a}, target: {b}}}" for name, (a, b) in sides.items())
    common = [*corpus[2:], f"data.train={{{corpora}}}", "train.steps=8", "train.save_every=2", "train.eval_every=4"]
    common += ["train.warmup=2", "train.lr=2e-3", "train.keep_checkpoints=9", "data.max_length=40"]
    runs = {}
    for number, row in enumerate(covering([len(values) for values in AXES.values()])):
        chosen = [each for values, index in zip(AXES.values(), row, strict=True) for each in values[index]]
        runs[tmp_path / str(number)] = common + [each.replace("ORIGIN", str(trained)) for each in chosen]
    train_many(2, runs)
    train_many(2, {cut_back(out, out.with_suffix(".resumed"), 4): settings for out, settings in runs.items()})
    for out, settings in runs.items():
        rows = curve(out)
        assert_same_run(out.with_suffix(".resumed"), out)
        assert "model.init" in str(settings) or rows[-1]["train/loss"] < rows[0]["train/loss"], settings
        assert len(seqloom.load(out).translate(["ten cats", ""], beam=2)) == 2

        moved = curve(train(cut_back(out, out.with_suffix(".moved"), 4), *settings, "hardware.strategy=ddp"))
        # With `model.init`, the first row has only the origin's validation.
        assert [row.get("train/tokens") for row in moved] == [row.get("train/tokens") for row in rows], settings
        exact = {"model.dropout=0", "hardware.precision=fp32"} <= set(settings)
        assert moved[-1]["valid/nll"] == pytest.approx(
            rows[-1]["valid/nll"], rel=1e-4 if exact else 0.05, abs=0.05 * (not exact)
        ), settings
