"""Launching as users do. What is in force is what was asked for, or the run stops."""

import json
import re
import subprocess

import pytest
from support import (
    EXACT,
    ROOT,
    SEQLOOM,
    accelerate,
    assert_same_experiment,
    cli,
    free_port,
    metrics,
    train,
    train_arguments,
)

from seqloom import SeqloomError
from seqloom.config import load_config
from seqloom.trainer.distributed.launcher import reconcile

pytestmark = pytest.mark.processes

SHIPPED = ROOT / "configs/accelerate"
USERS_JSON = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": False, "loss_scale": 0},
    "zero_optimization": {
        "stage": 3,
        "offload_optimizer": {"device": "cpu"},
        "reduce_bucket_size": 5e4,
        "sub_group_size": 2e4,
        "stage3_prefetch_bucket_size": "auto",
        "stage3_gather_16bit_weights_on_model_save": True,
    },
    "gradient_clipping": 0.3,
    "gradient_accumulation_steps": "auto",
    "train_micro_batch_size_per_gpu": 1,
    "steps_per_print": 2000,
}


@pytest.fixture(scope="module")
def settings(corpus):
    return [*corpus, *EXACT, "train.optimizer=muon"]


@pytest.fixture(scope="module")
def alone(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("alone"), *settings)


@pytest.mark.parametrize(
    ("flags", "stage", "strategy"),
    [
        (["--multi_gpu"], 0, "ddp"),
        ([f"--config_file={SHIPPED}/multi-gpu.yaml"], 0, "ddp"),
        ([f"--config_file={SHIPPED}/zero.yaml"], 2, "zero2"),
        (["--use_deepspeed", "--zero_stage=1"], 1, "zero1"),
        (["--use_deepspeed", "--deepspeed_config_file=ds.json"], 3, "zero3, offload optimizer"),
    ],
    ids=["flags", "multi-gpu.yaml", "zero.yaml", "zero flags", "own json"],
)
def test_two_ranks_under_accelerate_equal_one(tmp_path, settings, alone, flags, stage, strategy):
    (tmp_path / "ds.json").write_text(json.dumps(USERS_JSON))
    result = cli("train", *train_arguments("run", *settings), command=accelerate(2, *flags), cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    assert re.search(rf"Ranks: 2 \(CPU, .*\)\. Strategy: {strategy}\. Precision: fp32", result.stderr)
    assert {(row["run/ranks"], row["run/zero_stage"]) for row in metrics(tmp_path / "run")} == {(2, stage)}
    assert_same_experiment(tmp_path / "run", alone)


def test_the_multi_node_file_joins_two_launchers(tmp_path, settings, alone):
    shared = (
        f"--config_file={SHIPPED}/multi-node.yaml",
        "--main_process_ip=127.0.0.1",
        f"--main_process_port={free_port()}",
    )
    arguments = "train", *train_arguments(tmp_path, *settings)
    launchers = [subprocess.Popen([*accelerate(2, *shared, f"--machine_rank={rank}"), *arguments]) for rank in (0, 1)]
    assert [launcher.wait(300) for launcher in launchers] == [0, 0]
    assert metrics(tmp_path)[0]["run/ranks"] == 2
    assert_same_experiment(tmp_path, alone)


def test_zero_needs_no_launcher(tmp_path, settings, alone):
    result = cli("train", *train_arguments(tmp_path, *settings, "hardware.strategy=zero3"), command=SEQLOOM)
    assert result.returncode == 0 and "Warning" not in result.stderr, result.stderr
    assert metrics(tmp_path)[0]["run/zero_stage"] == 3
    assert_same_experiment(tmp_path, alone)


@pytest.mark.parametrize(
    ("ranks", "flags", "override", "message"),
    [
        (2, [], "seed=1", "add --multi_gpu"),
        (1, ["--mixed_precision=bf16"], "seed=1", "the launcher asks for bf16, but the config for fp32"),
        (
            2,
            ["--use_deepspeed", "--zero_stage=3"],
            "hardware.strategy=zero1",
            "asks for zero3, but the config for zero1",
        ),
        (2, ["--multi_gpu"], "data.train.source=gone", "gone does not exist"),
    ],
    ids=["one process", "precision", "strategy", "bad input"],
)
def test_a_launch_that_cannot_be_honoured_stops(tmp_path, corpus, ranks, flags, override, message):
    out = tmp_path / "run"
    result = cli("train", *train_arguments(out, *corpus, override), command=accelerate(ranks, *flags))
    assert result.returncode != 0 and message in result.stderr
    assert not out.exists()


def from_json(tmp_path, change, *overrides):
    (path := tmp_path / "ds.json").write_text(json.dumps(USERS_JSON | change))
    return reconcile(load_config("tiny", [f"hardware.deepspeed_config={path}", "train.clip=0.3", *overrides]))


def test_a_deepspeed_json_sets_the_hardware_and_passes_its_tuning_on(tmp_path):
    request = from_json(tmp_path, {"fp16": {"enabled": True, "loss_scale": 0, "initial_scale_power": 16}})
    hardware = request.hardware
    assert (hardware.strategy, hardware.precision, hardware.offload_optimizer) == ("zero3", "fp16", True)
    assert request.tuning == {"zero_optimization.reduce_bucket_size": 5e4, "zero_optimization.sub_group_size": 2e4}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"gradient_clipping": 1.0}, "gradient_clipping to 1.0, but train.clip is 0.3"),
        ({"gradient_accumulation_steps": 4}, "hardware.micro_tokens decide that"),
        ({"optimizer": {"type": "Muon"}}, "optimizer.type to Muon"),
        ({"zero_optimization": {"offload_param": {"device": "nvme"}}}, "does not support"),
        ({"bf16": {"enabled": True}}, "asks for bf16, but the config for fp32"),
    ],
)
def test_a_deepspeed_json_that_would_change_the_experiment_is_refused(tmp_path, change, message):
    with pytest.raises(SeqloomError, match=re.escape(message)):
        from_json(tmp_path, change, "hardware.precision=fp32")
