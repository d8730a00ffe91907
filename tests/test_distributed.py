"""Real gloo ranks, started by the real launchers."""

import shutil
import sys

import pytest
import torch
from support import accelerate, assert_same_run, cli, free_port, metrics, train, train_arguments, weights

EXACT = ["model.dropout=0", "train.clip=0.3", "train.steps=8"]


def launch(command, out, *overrides):
    result = cli("train", *train_arguments(out, *overrides), command=command)
    assert result.returncode == 0, result.stderr
    return out


def assert_same_experiment(one, other):
    for row, expected in zip(metrics(one), metrics(other), strict=True):
        assert row["train/grad_norm"] > 0.3, "clipping is not active"
        for key in expected:
            if key.startswith(("train/", "valid/")):
                assert row[key] == pytest.approx(expected[key], rel=1e-5), key
    torch.testing.assert_close(weights(one), weights(other), rtol=0, atol=1e-5)


def test_accumulation_changes_nothing(tmp_path, corpus):
    many = train(tmp_path / "many", *corpus, *EXACT, "hardware.micro_tokens=200")
    assert metrics(many)[0]["run/accumulation"] > 4
    assert_same_experiment(many, train(tmp_path / "one", *corpus, *EXACT))


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_two_ranks_equal_one(tmp_path, corpus, optimizer):
    settings = *corpus, *EXACT, f"train.optimizer={optimizer}"
    two = launch(accelerate(2, "--multi_gpu"), tmp_path / "two", *settings, "hardware.micro_tokens=300")
    assert {(row["run/ranks"], row["run/accumulation"] > 1) for row in metrics(two)} == {(2, True)}
    assert_same_experiment(two, train(tmp_path / "one", *settings))


def test_a_run_moves_to_more_ranks_than_an_update_has_sentences(tmp_path, corpus):
    settings = *corpus, *EXACT, "train.batch_tokens=8", "train.eval_every=4"
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--nproc-per-node=3",
        f"--master-port={free_port()}",
    ]
    moved = launch(
        [*torchrun, "-m", "seqloom"], train(tmp_path / "moved", *settings, "train.steps=4"), *settings
    )
    assert [row["run/ranks"] for row in metrics(moved)] == [1] * 4 + [3] * 4
    assert_same_experiment(moved, train(tmp_path / "one", *settings))


def test_three_ranks_resume_bit_for_bit(tmp_path, corpus):
    """With more than two, the order in which gradients are summed shows."""
    settings = *corpus, "train.steps=6", "train.save_every=3"
    unbroken = launch(accelerate(3, "--multi_gpu"), tmp_path / "unbroken", *settings)
    resumed = shutil.copytree(unbroken, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/step-000006")
    assert_same_run(launch(accelerate(3, "--multi_gpu"), resumed, *settings), unbroken)


@pytest.mark.parametrize(
    ("ranks", "flags", "override", "message"),
    [
        (2, [], "seed=1", "add --multi_gpu"),
        (1, ["--mixed_precision=bf16"], "seed=1", "the launcher asks for bf16"),
        (2, ["--multi_gpu"], "data.train.source=gone", "gone does not exist"),
    ],
    ids=["one process", "precision", "bad input"],
)
def test_a_launch_that_cannot_be_honoured_stops(tmp_path, corpus, ranks, flags, override, message):
    out = tmp_path / "run"
    result = cli("train", *train_arguments(out, *corpus, override), command=accelerate(ranks, *flags))
    assert result.returncode != 0 and message in result.stderr
    assert not out.exists()
