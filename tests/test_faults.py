"""What a cluster does to the ranks of a run."""

import shlex
import signal
import subprocess
import time
from contextlib import suppress
from random import Random

import psutil
import pytest
from support import (
    SEQLOOM,
    assert_same_run,
    cli,
    logged_steps,
    metrics,
    saved_steps,
    start_training,
    torchrun,
    train_arguments,
)

import seqloom

pytestmark = pytest.mark.processes


def workers(launcher):
    children = psutil.Process(launcher.pid).children()
    return sorted(children, key=lambda child: child.environ()["RANK"])


def ended(processes):
    """Orphans may stay as zombies where nothing reaps them."""
    deadline = time.monotonic() + 120
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            while process.status() != psutil.STATUS_ZOMBIE:
                assert time.monotonic() < deadline
                time.sleep(0.01)


@pytest.fixture
def endless(corpus):
    return [*corpus, "train.steps=100000", "train.save_every=100000", "train.eval_every=100000"]


@pytest.mark.parametrize(
    ("target", "number"),
    [("launcher", signal.SIGINT), ("launcher", signal.SIGUSR1), ("one rank", signal.SIGTERM)],
    ids=["Ctrl-C", "the launcher dies", "one rank is told"],
)
def test_all_ranks_save_at_the_same_update_and_exit(tmp_path, endless, target, number):
    with start_training(tmp_path, *endless, "hardware.strategy=zero2", until_step=2, command=torchrun(2)) as launcher:
        ranks = workers(launcher)
        (launcher if target == "launcher" else ranks[1]).send_signal(number)
        ended(ranks)
    assert saved_steps(tmp_path) == [metrics(tmp_path)[-1]["step"]]
    assert len(list(tmp_path.glob("checkpoints/*/optimizer-*"))) == 2


def test_a_dead_rank_ends_the_job(tmp_path, endless):
    with start_training(tmp_path, *endless, until_step=2, command=torchrun(2), stderr=subprocess.PIPE) as launcher:
        workers(launcher)[1].kill()
        log = launcher.communicate(timeout=120)[1].decode()
    assert launcher.returncode != 0 and "rank 0 lost contact with another rank" in log and "SIGKILL" in log


def test_a_rank_that_runs_out_of_memory_ends_the_job_with_its_error(tmp_path, endless):
    limited = f'[ "$RANK" = 1 ] && ulimit -d 1300000; exec {shlex.join(SEQLOOM)} "$@"'
    command = torchrun(2, "--no-python", "bash", "-c", limited, "bash")
    hungry = (
        "model={d_model: 8, d_ff: 40000}",
        "train.batch_tokens=6000",
        "hardware={strategy: ddp, micro_tokens: 100000}",
    )
    result = cli("train", *train_arguments(tmp_path, *endless, *hungry), command=command)
    assert result.returncode != 0 and "error: rank 1 ran out of memory" in result.stderr


def test_a_run_that_stops_making_progress_dumps_its_stacks_and_exits(tmp_path, endless):
    settings = *endless, "hardware.hang_minutes=0.3"  # the start must fit in it on a busy machine
    with start_training(tmp_path, *settings, until_step=2, command=torchrun(2), stderr=subprocess.PIPE) as launcher:
        waiting, stuck = workers(launcher)
        stuck.suspend()
        ended([waiting])
        stuck.kill()
        log = launcher.communicate(timeout=120)[1].decode()
    assert launcher.returncode != 0 and "no progress for 0.3 minutes" in log and 'loop.py", line' in log


@pytest.mark.slow
def test_a_hundred_kills_at_random_moments_lose_nothing(tmp_path, corpus):
    """Every update saves, so that many kills land in a save."""
    settings = *corpus, "train.optimizer=muon", "train.cooldown=0.5", "hardware.strategy=zero2", "train.eval_every=10"
    settings += "train.steps=700", "train.batch_tokens=128"
    out, random, newest, torn = tmp_path / "killed", Random(0), 0, 0
    command = [*torchrun(2), "train", *train_arguments(out, *settings, "train.save_every=1")]
    for _ in range(100):
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as launcher:
            while len(psutil.Process(launcher.pid).children()) < 2:
                time.sleep(0.01)
            if random.random() < 0.2:  # somewhere in its start
                time.sleep(random.uniform(0, 2.5))
            else:
                before = logged_steps(out)
                while logged_steps(out) <= before:
                    assert launcher.poll() is None
                    time.sleep(0.005)
                time.sleep(random.uniform(0, 0.15))
            victims = [*psutil.Process(launcher.pid).children(), psutil.Process(launcher.pid)]
            for victim in random.sample(victims, len(victims)):
                with suppress(psutil.NoSuchProcess):
                    victim.kill()
            ended(victims)
        torn += any(out.glob("*/.*.partial"))
        assert max(saved_steps(out), default=0) >= newest
        newest = max(saved_steps(out), default=0)
        if (out / "model/config.json").exists():
            seqloom.load(out)
    print(f"{torn} kills interrupted a write; the run had reached update {newest}")
    assert torn >= 5 and 50 < newest < 700
    for folder in (out, tmp_path / "unbroken"):
        assert cli("train", *train_arguments(folder, *settings), command=torchrun(2)).returncode == 0
    assert_same_run(out, tmp_path / "unbroken")
    assert not (out / "earlier").exists(), "a damaged checkpoint was visible"
