"""The real W&B client, offline or against a closed port on loopback."""

import json
import os
import shutil
import struct
import subprocess
import sys
import time
from importlib.metadata import version
from pathlib import Path

import psutil
import pytest
import torch
import yaml
from support import ROOT, SEQLOOM, cli, free_port, metrics, start_training, torchrun, train, train_arguments, weights
from wandb.proto.wandb_internal_pb2 import Record

import seqloom

pytestmark = pytest.mark.processes

BLOCK, HEADER = 32768, 7


def records(path):
    """A .wandb file is a LevelDB log: blocks of fragments, each with a checksum, a length and a type."""
    data, place, whole = path.read_bytes(), HEADER, b""
    while place + HEADER <= len(data):
        _, length, kind = struct.unpack_from("<IHB", data, place)
        whole += data[place + HEADER : place + HEADER + length]
        place += HEADER + length
        place += -place % BLOCK if -place % BLOCK < HEADER else 0
        if kind in (1, 4):
            yield Record.FromString(whole)
            whole = b""


def logged(out, kind):
    found = (record for path in sorted(out.glob("wandb/offline-run-*/*.wandb")) for record in records(path))
    return [getattr(record, kind) for record in found if record.HasField(kind)]


def history(out):
    return [
        {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in row.item}
        for row in logged(out, "history")
    ]


def scalars(out):
    return [{key: value for key, value in row.items() if not key.startswith(("_", "samples/"))} for row in history(out)]


def weight_artifacts(out):
    return [artifact for artifact in logged(out, "artifact") if artifact.type in ("checkpoint", "model")]


def train_with(tmp_path, *overrides, command=SEQLOOM, **variables):
    (home := tmp_path / "home").mkdir(exist_ok=True)
    environment = os.environ | {"HOME": str(home), "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"} | variables
    arguments = train_arguments(tmp_path / "run", "train.steps=2", *overrides)
    result = cli("train", *arguments, env=environment, command=command)
    assert result.returncode == 0, result.stderr
    return result.stderr


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_resumed_run_is_one_offline_run_with_its_rows_samples_and_weights(tmp_path, corpus, ranks):
    out, every = tmp_path / "run", ["wandb.mode=auto", "train.eval_every=2", "train.save_every=1"]
    for steps in (2, 4):
        command = torchrun(ranks) if ranks > 1 else SEQLOOM
        said = train_with(
            tmp_path,
            *corpus,
            *every,
            f"train.steps={steps}",
            command=command,
            WANDB_API_KEY="k" * 40,
            SLURM_JOB_ID="77",
        )
        assert said.count("wandb beta sync --live") == 1 and "online" not in said and "failed" not in said
    folders = sorted(out.glob("wandb/offline-run-*"))
    assert len(folders) == 2 and f"wandb sync {folders[0]}; wandb beta sync --live {folders[1]}" in said
    assert {run.run_id for run in logged(out, "run")} == {json.loads((out / "run.json").read_text())["id"]}
    config = {item.key: json.loads(item.value_json) for item in logged(out, "run")[-1].config.update}
    assert (config["train"]["steps"], config["slurm_job_id"], config["versions"]["torch"]) == (
        4,
        "77",
        version("torch"),
    )

    assert scalars(out) == metrics(out) and [row["_step"] for row in history(out)] == [0, 1, 2, 3]
    last = history(out)[-1]
    assert last.keys() >= {f"train/{name}" for name in ("perplexity", "accuracy", "loss_scale", "skipped")}
    assert last.keys() >= {f"speed/{name}" for name in ("mfu", "fill_rate", "data_wait", "slowest_rank", "eta_s")}
    assert last["speed/slowest_rank"] < ranks and 0.5 < last["speed/fill_rate"] < 1 and last["valid/chrf"] >= 0
    table = json.loads((folders[1] / "files" / last["samples/translations.path"]).read_bytes())
    assert [row[0] for row in table["data"]] == [2] * 8 + [4] * 8 and "translation" in table["columns"]
    assert (folders[1] / "files" / last["samples/attention.path"]).read_bytes().startswith(b"\x89PNG")

    *_, checkpoint, model = weight_artifacts(out)
    assert (checkpoint.type, model.type) == ("checkpoint", "model")
    assert set(checkpoint.aliases) == set(model.aliases) == {"latest", "best"}
    staged = {entry.path: Path(entry.local_path) for entry in model.manifest.contents}
    assert all(
        out in path.parents and path.read_bytes() == (out / "model" / name).read_bytes()
        for name, path in staged.items()
    )
    assert not [path for path in (tmp_path / "home").rglob("*") if path.is_file()]
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and b"k" * 40 in path.read_bytes()]


def test_a_run_that_goes_back_loses_no_point_and_stages_a_bounded_amount(tmp_path, corpus):
    settings = [*corpus, "wandb.mode=offline", "train.save_every=1", "wandb.artifact_minutes=0", "train.cooldown=0.5"]
    for steps in (4, 6, 8):
        out = train(tmp_path / "run", *settings, f"train.steps={steps}", "train.keep_checkpoints=9")
        for lost in range(steps // 2 + 1, steps + 1):
            shutil.rmtree(out / f"checkpoints/step-{lost:06d}")
    assert [row["step"] for row in history(out)] == [1, 2, 3, 4, 3, 4, 5, 6, 4, 5, 6, 7, 8]
    assert [row["_step"] for row in history(out)] == list(range(13))
    assert len(list(out.glob("wandb/staged/*"))) == 2


def test_a_run_goes_on_from_its_artifact_and_a_model_can_name_one(tmp_path, corpus, monkeypatch):
    """The server's part, which is to hand back the files that it was sent, is played by a copy."""
    out = train(tmp_path / "run", *corpus, "wandb.mode=offline", "train.steps=2")

    def download(name, under):
        [artifact] = [each for each in weight_artifacts(out) if name == f"wandb://team/p/{each.name}:latest"]
        (folder := tmp_path / artifact.name).mkdir()
        for entry in artifact.manifest.contents:
            shutil.copy(entry.local_path, folder / entry.path)
        return folder

    for module in ("seqloom.trainer.plan.inputs", "seqloom.tracking.wandb.artifacts"):
        monkeypatch.setattr(f"{module}.download", download)
    run_id = logged(out, "run")[0].run_id
    torch.testing.assert_close(seqloom.load(f"wandb://team/p/model-{run_id}:latest").model.state_dict(), weights(out))
    origin = f"train.from=wandb://team/p/checkpoint-{run_id}:latest"
    for steps in (3, 4):  # the second start must not fetch it again
        moved = train(tmp_path / "moved", *corpus, "wandb.mode=offline", f"train.steps={steps}", origin)
    assert {run.run_id for run in logged(moved, "run")} == {run_id}
    torch.testing.assert_close(weights(moved), weights(train(out, *corpus, "train.steps=4")), rtol=0, atol=0)


def test_text_and_weights_can_be_kept_back(tmp_path, corpus, pairs):
    out = train(tmp_path, *corpus, "train.steps=2", "wandb.mode=offline", "wandb.samples=false", "wandb.weights=false")
    sent = b"".join(path.read_bytes() for path in (out / "wandb").rglob("*") if path.is_file())
    assert scalars(out) == metrics(out) and not logged(out, "artifact")
    assert not any(source.encode() in sent for source, _ in pairs[600:611] if len(source) > 9)


def test_divergence_raises_alerts(tmp_path, corpus):
    with pytest.raises(seqloom.SeqloomError, match="diverged"):
        train(tmp_path, *corpus, "wandb.mode=offline", "train.lr=1e30", "train.warmup=1")
    assert [alert.title for alert in logged(tmp_path, "alert")] == ["Training may be diverging", "Training stopped"]
    assert logged(tmp_path, "exit")[0].exit_code == 1


@pytest.mark.parametrize(
    ("variables", "cause"), [({}, "not logged in"), ({"WANDB_API_KEY": "k" * 40}, "the server does not answer")]
)
def test_training_finishes_offline_when_w_and_b_is_out_of_reach(tmp_path, corpus, variables, cause):
    said = train_with(tmp_path, *corpus, "wandb.mode=online", "wandb.samples=false", **variables)
    assert f"warning: W&B cannot go online: {cause}" in said and scalars(tmp_path / "run") == metrics(tmp_path / "run")
    environment = os.environ | {"HOME": str(tmp_path), "WANDB_BASE_URL": f"http://127.0.0.1:{free_port()}"} | variables
    refused = cli("translate", "wandb://team/p/model-x:best", env=environment, cwd=tmp_path)
    assert refused.stderr.startswith(f"error: cannot fetch wandb://team/p/model-x:best: {cause}")


def test_training_outlives_the_clients_own_process(tmp_path, corpus, monkeypatch):
    monkeypatch.delenv("WANDB_SERVICE", raising=False)  # or it would share that of an earlier test
    settings = [*corpus, "wandb.mode=offline", "train.steps=150"]
    with start_training(tmp_path, *settings, until_step=3) as process:
        [core] = [each for each in psutil.Process(process.pid).children() if each.name() == "wandb-core"]
        core.kill()
    assert process.returncode == 0 and len(metrics(tmp_path)) == 150


AGENT = """
import sys, yaml
from wandb.wandb_agent import Agent
sweep = yaml.safe_load(open(sys.argv[1]))
agent = Agent(None, None, "sweep")
agent._sweep_command = [*sweep["command"][:-1], *sys.argv[2:], sweep["command"][-1]]
values = {name: {"value": each.get("min") or each["values"][0]} for name, each in sweep["parameters"].items()}
agent._command_run({"run_id": "trial1", "program": sweep["program"], "args": values})
sys.exit(agent._run_processes["trial1"].wait())
"""


def test_the_sweep_file_runs_a_trial_under_the_real_agent(tmp_path, corpus):
    """Only the server's choice of values is left out."""
    sweep = ROOT / "configs/wandb/sweep.yaml"
    (tmp_path / "run.yaml").write_text("preset: tiny\ntrain: {steps: 2}\n")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    environment = os.environ | {"WANDB_SWEEP_ID": "sweep", "WANDB_MODE": "offline", "PATH": path}
    result = cli(sweep, *corpus, command=[sys.executable, "-c", AGENT], cwd=tmp_path, env=environment)
    assert result.returncode == 0, result.stderr
    out = tmp_path / "runs/run/trial1"
    assert (logged(out, "run")[0].run_id, logged(out, "run")[0].sweep_id) == ("trial1", "sweep")
    assert yaml.safe_load((out / "config.yaml").read_text())["train"]["lr"] == 0.003
    assert yaml.safe_load(sweep.read_text())["metric"]["name"] in scalars(out)[-1]


def test_a_signal_to_every_process_keeps_the_rows_and_prints_no_traceback(corpus, tmp_path, monkeypatch):
    """As SLURM sends it."""
    monkeypatch.delenv("WANDB_SERVICE", raising=False)
    settings, out = (*corpus, "wandb.mode=offline", "train.steps=100000"), tmp_path / "run"
    with (tmp_path / "log").open("w") as log, start_training(out, *settings, until_step=5, stderr=log) as process:
        time.sleep(3)
        for each in (*psutil.Process(process.pid).children(recursive=True), process):
            each.terminate()
    text = (tmp_path / "log").read_text()
    assert "Saved and stopped" in text and "Traceback" not in text
    assert [row["step"] for row in history(out)[:5]] == [1, 2, 3, 4, 5]


def test_no_key_from_a_git_remote_or_a_proxy_reaches_the_run(tmp_path, corpus, monkeypatch):
    """The client itself takes out only a remote's password, and a token may stand as its user."""
    monkeypatch.chdir(tmp_path)
    subprocess.run(["git", "init", "--quiet"], check=True)
    subprocess.run(["git", "remote", "add", "origin", "https://s3cr3t:x-oauth-basic@127.0.0.1/a.git"], check=True)
    train_with(tmp_path, *corpus, "wandb.mode=offline", HTTPS_PROXY=f"http://me:s3cr3t@127.0.0.1:{free_port()}")
    assert logged(tmp_path / "run", "run")
    assert [path for path in (tmp_path / "run").rglob("*") if path.is_file() and b"s3cr3t" in path.read_bytes()] == []
