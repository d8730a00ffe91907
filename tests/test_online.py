"""The real clients of W&B and of the hub, against servers on loopback."""

import json
import os
import signal
import sys

import pytest
from loopback import HubServer, WandbServer, serving
from support import cli, metrics, start_training, train_arguments

pytestmark = pytest.mark.processes

ENDLESS = "train={steps: 100000, save_every: 100000, eval_every: 100000}"


@pytest.fixture
def server(tmp_path, monkeypatch):
    with serving(wandb := WandbServer()) as address:
        monkeypatch.delenv("WANDB_SERVICE", raising=False)
        for name, value in {"HOME": str(tmp_path), "WANDB_BASE_URL": address, "WANDB_API_KEY": "k" * 40}.items():
            monkeypatch.setenv(name, value)
        monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
        yield wandb


def id_of(out):
    return json.loads((out / "run.json").read_text())["id"]


IN_A_CALLERS_RUN = """
import sys, seqloom, wandb
with wandb.init(id="callers", project="mine") as run:
    seqloom.train(*sys.argv[1:])
    run.log({"after": 1})
"""


def test_an_online_run_inside_the_callers_own_sends_its_rows_and_expiring_checkpoints(server, corpus, tmp_path):
    out = tmp_path / "run"
    settings = "wandb={mode: online, samples: false, artifact_minutes: 0}", "train={steps: 4, save_every: 2}"
    command = [sys.executable, "-c", IN_A_CALLERS_RUN]
    result = cli(*train_arguments(out, *corpus, *settings), command=command, cwd=tmp_path)
    assert result.returncode == 0 and "cannot go online" not in result.stderr, result.stderr
    assert [row["train/loss"] for row in server.rows(id_of(out))] == [row["train/loss"] for row in metrics(out)]
    assert server.rows("callers")[0]["after"] == 1
    assert server.ending(id_of(out)) == server.ending("callers") == {"exitcode": 0}
    checkpoints = [each for each in server.artifacts if each["artifactTypeName"] == "checkpoint"]
    assert [each.get("ttlDurationSeconds") for each in checkpoints] == [30 * 86400, None], result.stderr


def test_a_pre_empted_run_is_not_reported_as_finished(server, corpus, tmp_path):
    with start_training(tmp_path / "run", *corpus, "wandb.mode=online", ENDLESS, until_step=3) as process:
        process.send_signal(signal.SIGUSR1)
    assert server.ending(id_of(tmp_path / "run")) == {"preempting": True, "exitcode": 128 + signal.SIGUSR1}


@pytest.mark.slow
def test_the_stop_button_saves_and_asks_for_no_requeue(server, corpus, tmp_path, monkeypatch):
    (verdicts := tmp_path / "verdicts").mkdir()
    monkeypatch.setenv("SEQLOOM_EXIT_REASONS", str(verdicts))
    with start_training(tmp_path / "run", *corpus, "wandb.mode=online", ENDLESS, until_step=3) as process:
        server.stop_pressed = True
    assert process.returncode == 128 + signal.SIGINT and os.listdir(verdicts) == ["stopped"]  # noqa: PTH208
    assert server.ending(id_of(tmp_path / "run")) == {"exitcode": 255}


@pytest.mark.slow
def test_a_streamed_run_resumes_after_a_new_commit_to_its_data_set(tmp_path, pairs):
    hub = HubServer("".join(json.dumps({"en": source, "de": target}) + "\n" for source, target in pairs[:300]).encode())
    with serving(hub) as address:
        variables = {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "hub"), "HF_UPDATE_DOWNLOAD_COUNTS": "0"}
        data = "data={stream: true, train: {dataset: team/text, source: en, target: de}}"
        for steps in (1, 2):
            arguments = train_arguments(tmp_path / "run", data, f"train.steps={steps}")
            result = cli("train", *arguments, env=os.environ | variables)
            assert result.returncode == 0, result.stderr
            hub.newest = "b" * 40
    assert [row["step"] for row in metrics(tmp_path / "run")] == [1, 2]


@pytest.mark.parametrize(("status", "exit_status"), [(429, 75), (404, 1)])
def test_a_busy_hub_is_a_temporary_failure(tmp_path, status, exit_status):
    with serving(lambda *_: (status, {"error": "no"})) as address:
        corpus = "data.train={dataset: team/text, source: en, target: de}"
        result = cli("train", *train_arguments(tmp_path, corpus), env=os.environ | {"HF_ENDPOINT": address})
    assert result.returncode == exit_status and "the hub did not serve it" in result.stderr
