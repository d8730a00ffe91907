"""A run is never lost, and never silently becomes another experiment."""

import errno
import json
import os
import pty
import re
import resource
import shutil
import signal
import subprocess
import tempfile
from pathlib import Path

import pytest
import torch
from support import (
    SEQLOOM,
    assert_same_run,
    cli,
    curve,
    cut_back,
    files,
    logged_steps,
    metrics,
    saved_steps,
    snapshot,
    start_training,
    train,
    train_arguments,
    weights,
    write_corpus,
)

import seqloom
from seqloom import SeqloomError
from seqloom.utils.files import FORMAT

RECIPES = {
    "adam-fp32": [],
    "muon-bf16": ["train.optimizer=muon", "hardware.precision=bf16", "hardware.micro_tokens=400"],
    "adam-fp16": ["hardware.precision=fp16", "model.attention_dropout=0.1"],
}


@pytest.fixture(scope="module")
def settings(corpus):
    return [*corpus, "train.steps=8", "train.save_every=2"]


@pytest.fixture(scope="module")
def finished(settings, tmp_path_factory):
    return train(tmp_path_factory.mktemp("finished"), *settings)


@pytest.fixture
def out(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


@pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
def test_a_resumed_run_equals_an_unbroken_one_bit_for_bit(tmp_path, corpus, recipe):
    settings = *corpus, *recipe, "train.steps=14", "train.save_every=3", "train.keep_checkpoints=9"
    unbroken = train(tmp_path / "unbroken", *settings)
    epochs = {row["step"]: row["train/epoch"] for row in metrics(unbroken)}
    assert epochs[3] < 1 < epochs[9] < 2 < epochs[14]
    for step in (3, 9):
        assert_same_run(train(cut_back(unbroken, tmp_path / str(step), step), *settings), unbroken)


@pytest.mark.processes
@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGKILL], ids=lambda number: number.name
)
def test_a_stopped_process_resumes_exactly(tmp_path, corpus, number):
    out = tmp_path / "stopped"
    settings = *corpus, "train.steps=60", f"train.save_every={1 if number == signal.SIGKILL else 100}"
    with start_training(out, *settings, until_step=9) as process:
        process.send_signal(number)
    if number == signal.SIGKILL:
        assert process.returncode == -number
    else:
        assert process.returncode == 128 + number
        assert saved_steps(out) == [metrics(out)[-1]["step"]]
    assert metrics(out)[-1]["step"] < 60
    assert_same_run(train(out, *settings), train(tmp_path / "unbroken", *settings))
    assert not list(out.rglob("*.partial"))


@pytest.mark.processes
def test_where_locks_do_not_reach_the_earlier_of_two_processes_stops(tmp_path, corpus):
    settings = *corpus, "train.steps=100000"
    with start_training(tmp_path, *settings, until_step=1, stderr=subprocess.PIPE) as earlier:
        (tmp_path / ".lock").unlink()  # so the next process locks another file, as on a machine of its own
        with start_training(tmp_path, *settings, until_step=1) as later:
            assert b"another process has begun" in earlier.communicate(timeout=120)[1] and earlier.returncode == 1
            assert later.poll() is None
            later.kill()


@pytest.mark.processes
def test_a_second_process_on_the_same_folder_is_refused(tmp_path, corpus):
    settings = *corpus, "train.steps=100000"
    with start_training(tmp_path, *settings, until_step=1) as process:
        try:
            with pytest.raises(SeqloomError, match="another process is training"):
                train(tmp_path, *settings)
        finally:
            process.kill()


def test_a_mount_without_locks_holds_a_run(finished, settings, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr("fcntl.flock", flock)
    assert_same_run(train(tmp_path, *settings), finished)


@pytest.mark.processes
def test_a_failed_save_leaves_the_last_checkpoint(out, finished, settings):
    def limit_file_size():
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000))

    result = cli("train", *train_arguments(out, *settings, "train.steps=12"), preexec_fn=limit_file_size)
    assert result.returncode == 1 and "could not write" in result.stderr and "Traceback" not in result.stderr
    assert saved_steps(out) == [4, 6, 8]
    torch.testing.assert_close(weights(out), weights(finished))


def test_a_damaged_checkpoint_is_named_and_passed_over(out, finished, settings, capsys):
    path = out / "checkpoints/step-000008/optimizer-00000.safetensors"
    path.write_bytes(path.read_bytes()[:-4] + b"oops")
    assert_same_run(train(out, *settings), finished)
    assert f"{path} is damaged" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("change", "message"), [({"format": FORMAT + 1}, "upgrade seqloom"), ({"cursor": 1}, "no whole checkpoint")]
)
def test_a_run_that_cannot_resume_does_not_start_again(out, settings, change, message):
    for path in out.glob("checkpoints/*/checkpoint.json"):
        path.write_text(json.dumps(json.loads(path.read_text()) | change))
    before = snapshot(out)
    with pytest.raises(SeqloomError, match=message):
        train(out, *settings)
    assert snapshot(out) == before


def test_a_model_whose_checkpoints_were_deleted_is_not_overwritten(out, settings):
    for checkpoint in out.glob("checkpoints/*"):
        shutil.rmtree(checkpoint)
    with pytest.raises(SeqloomError, match="a model but no checkpoint"):
        train(out, *settings)


def test_a_finished_run_trains_no_further_even_from_its_own_config(out, finished):
    seqloom.train(out / "config.yaml", f"out={out}")
    assert_same_run(out, finished)
    assert metrics(out) == metrics(finished)


def test_a_different_experiment_is_refused_and_left_untouched(out, settings, pairs, tmp_path):
    before = snapshot(out)
    other_text = files("train", *write_corpus(tmp_path / "other", pairs[1:601]))
    with pytest.raises(SeqloomError) as refusal:
        train(out, *settings, *other_text, "train.lr=0.1", "model.d_ff=64", "train.steps=7", "train.log_every=2")
    named = re.findall(r"^  ([\w.]+):", str(refusal.value), re.MULTILINE)
    assert sorted(named) == ["data.train", "model.d_ff", "train.lr"]
    assert snapshot(out) == before


@pytest.mark.parametrize("record", [None, '{"status": "done"}', '{"format": 1, "config": {}}', "[]", "not JSON"])
def test_a_folder_of_the_users_own_is_refused(tmp_path, settings, record):
    (tmp_path / "config.yaml").write_text("mine")
    if record:
        (tmp_path / "run.json").write_text(record)
    before = snapshot(tmp_path)
    with pytest.raises(SeqloomError, match=r"not a run folder|run\.json (was not written by seqloom|is damaged)"):
        train(tmp_path, *settings)
    assert snapshot(tmp_path) == before


def test_a_copied_or_moved_run_trains_where_it_is(out, finished, tmp_path):
    before = snapshot(finished)
    assert seqloom.train(out / "config.yaml", "train.steps=9") == out
    moved = out.rename(tmp_path / "moved")
    assert seqloom.train(moved / "config.yaml", "train.steps=10") == moved
    assert [row["step"] for row in metrics(moved)] == list(range(1, 11))
    assert snapshot(finished) == before and not out.exists()

    config = moved / "config.yaml"
    config.write_text(config.read_text().replace(str(moved), str(tmp_path / "edited")))
    assert seqloom.train(config, "train.steps=1") == tmp_path / "edited"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: b"\xef\xbb\xbf" + text.replace(b"\n", b"\n\n"),
        lambda text: b"# my notes\n" + text.rstrip(),
    ],
    ids=["CRLF", "a BOM and blank lines", "a note and no last line break"],
)
def test_metrics_that_an_editor_has_saved_keep_their_rows(out, settings, save):
    log = out / "metrics.jsonl"
    log.write_bytes(edited := save(log.read_bytes()))
    train(out, *settings, "train.steps=9")
    steps = [json.loads(row)["step"] for row in log.read_bytes().splitlines() if b"step" in row]
    assert log.read_bytes().startswith(edited) and steps == list(range(1, 10))


@pytest.mark.skipif(not Path("/dev/shm").is_dir(), reason="needs a second file system")
def test_a_run_with_its_checkpoints_on_another_disk_extends(tmp_path, settings):
    out = train(tmp_path, *settings, "train.cooldown=0.4")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as disk:
        (out / "checkpoints").symlink_to(shutil.move(out / "checkpoints", disk))
        (out / "checkpoints/step-000008/model.safetensors").write_bytes(last := b"damaged")
        assert metrics(train(out, *settings, "train.cooldown=0.4", "train.steps=12"))[-1]["step"] == 12
        assert next(out.glob("earlier/*/step-000008/model.safetensors")).read_bytes() == last


@pytest.mark.processes
@pytest.mark.parametrize("ending", ["the pipe closes", "Ctrl-C ends the reader too", "the terminal closes"])
def test_a_run_whose_output_is_lost_saves(tmp_path, corpus, ending):
    reader, writer = pty.openpty() if "terminal" in ending else os.pipe()
    endless = "train={steps: 100000, save_every: 100000, eval_every: 100000}"
    command = [*SEQLOOM, "train", *train_arguments(tmp_path, *corpus, endless)]
    with subprocess.Popen(command, stdout=writer, stderr=writer) as process:
        os.close(writer)
        try:
            while logged_steps(tmp_path) < 3:
                assert os.read(reader, 2**16)
            os.close(reader)
            if number := {"Ctrl-C ends the reader too": signal.SIGINT, "the terminal closes": signal.SIGHUP}.get(
                ending
            ):
                process.send_signal(number)
            assert process.wait(120) == 128 + (number or signal.SIGPIPE)
        finally:
            process.kill()
    assert saved_steps(tmp_path) == [metrics(tmp_path)[-1]["step"]]


def test_paths_cadence_and_hardware_may_change(finished, settings, pairs, tmp_path):
    out = cut_back(finished, tmp_path / "run", 4)
    shutil.rmtree(out / "cache")
    moved = files("train", *write_corpus(tmp_path / "moved", pairs[:600]))
    train(out, *settings, *moved, "train.save_every=5", "hardware.micro_tokens=5000", "wandb.name=new")
    assert_same_run(out, finished)


def test_raising_the_steps_extends_a_run(out, settings, tmp_path):
    longer = *settings, "train.steps=16", "train.eval_every=8"
    assert_same_run(train(out, *longer), train(tmp_path / "unbroken", *longer))


def test_a_cooled_run_extends_from_its_last_update_and_still_takes_its_old_command(tmp_path, settings):
    cooled = *settings, "train.cooldown=0.4", "train.keep_checkpoints=1"
    out = train(tmp_path / "run", *cooled)
    assert saved_steps(out) == [5, 8]
    before_cooldown = f"train.from={shutil.copytree(out / 'checkpoints/step-000005', tmp_path / 'kept')}"
    rows = metrics(out)
    assert metrics(train(out, *cooled, "train.steps=20"))[:8] == rows
    unbroken = train(tmp_path / "unbroken", *cooled, "train.steps=20")
    assert [row["train/lr"] for row in metrics(out)[8:]] == [row["train/lr"] for row in metrics(unbroken)[8:]]
    assert curve(train(tmp_path / "fork", *cooled, "train.steps=20", before_cooldown)) == curve(unbroken)[5:]

    extended = shutil.copytree(out, tmp_path / "extended")
    assert_same_run(train(out, *cooled), extended)
    assert (out / "config.yaml").read_text().count("steps: 20") == 1


def test_a_fork_keeps_the_optimizer_and_the_data_position(finished, settings, tmp_path):
    fork = train(tmp_path, *settings, f"train.from={finished}/checkpoints/step-000004")
    torch.testing.assert_close(weights(fork), weights(finished), rtol=0, atol=0)
    assert curve(fork) == curve(finished)[4:]


def test_a_fork_may_change_the_recipe_and_outlives_its_origin(out, settings, pairs, tmp_path):
    text = files("train", *write_corpus(tmp_path / "new", pairs[1000:2000]))
    changes = (
        *settings,
        *text,
        "train.optimizer=muon",
        "model.dropout=0.3",
        f"train.from={out}/checkpoints/step-000008",
    )
    fork = train(tmp_path / "fork", *changes, "train.steps=10")
    assert (fork / "model/tokenizer.model").read_bytes() == (out / "model/tokenizer.model").read_bytes()
    assert metrics(fork)[0]["train/epoch"] < 0.2
    shutil.rmtree(out)
    assert [row["step"] for row in metrics(train(fork, *changes, "train.steps=12"))] == [9, 10, 11, 12]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("model.heads=2", "model.heads: was 4, now 2"),
        ("train.steps=4", "must be above"),
        ("train.from=x", "not a"),
        ("data.valid=null", "would be held out"),
    ],
)
def test_an_impossible_fork_is_refused(finished, settings, tmp_path, change, message):
    with pytest.raises(SeqloomError, match=message):
        train(tmp_path, *settings, f"train.from={finished}/checkpoints/step-000004", change)
