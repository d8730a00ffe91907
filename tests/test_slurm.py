import shlex
import shutil
import signal
import sys
import time
from pathlib import Path

import pytest
import torch
from cluster import AVAILABLE, Cluster, wait_for
from support import (
    EXACT,
    ROOT,
    SEQLOOM,
    assert_same_experiment,
    cli,
    curve,
    logged_steps,
    metrics,
    saved_steps,
    start_training,
    torchrun,
    train,
    train_arguments,
    weights,
)

from seqloom import SeqloomError
from seqloom.config import load_config
from seqloom.launch.slurm.submit import Resources, Submission

pytestmark = pytest.mark.processes

AWKWARD = """it's a "run" $HOME `touch x` #1 %j"""
ENDLESS = ["train.steps=100000", "train.save_every=100000", "train.eval_every=100000"]


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    if not AVAILABLE:
        pytest.skip("needs root, slurm-wlm, munge and iproute2")
    with Cluster(tmp_path_factory.mktemp("slurm")) as running:
        yield running


@pytest.fixture
def submit(cluster):
    jobs = []

    def submit(*arguments, time="30", **options):
        result = cluster.run(
            *SEQLOOM, "submit", *arguments, "--nodes=2", "--gpus-per-node=0", f"--time={time}", **options
        )
        assert result.returncode == 0, result.stderr
        jobs.append(result.stdout.strip())
        return jobs[-1]

    yield submit
    for job in jobs:
        cluster.run("scancel", job)
        cluster.wait(job)


def log_of(out):
    [log] = out.glob("slurm/*/job.log")
    return log.read_text()


def wait_for_progress(out):
    before = logged_steps(out)
    wait_for(lambda: logged_steps(out) > before + 1)


def test_a_dry_run_prints_the_script_and_writes_nothing(tmp_path):
    options = "--nodes=4", "--gpus-per-node=8", "--time=1-12", "--partition=gpu", "--account=lab", "--dry-run"
    extra = "--sbatch=--mem=64G", "--setup=module load cuda"
    lines = cli("submit", "tiny", *options, *extra, cwd=tmp_path).stdout.splitlines()
    expected = "nodes=4 gpus-per-node=8 ntasks-per-node=8 time=1-12 partition=gpu account=lab mem=64G signal=USR1@300"
    assert {f"#SBATCH --{option}" for option in [*expected.split(), "requeue"]} <= set(lines)
    assert lines[-2] == "module load cuda" and shlex.split(lines[-1])[:5] == ["exec", *SEQLOOM, "job"]
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"time": "soon"}, "not a SLURM time"), ({"partition": "a\nreboot"}, "one line"), ({"sbatch": ["mem"]}, "--mem")],
)
def test_a_bad_request_is_refused(changes, message):
    with pytest.raises(SeqloomError, match=message):
        Submission(load_config("tiny"), Resources(**{"nodes": 1, "gpus_per_node": 1, "time": "5"} | changes)).script()


@pytest.mark.slow
def test_a_zero_job_hits_its_time_limit_requeues_and_matches_the_unbroken_run(cluster, submit, corpus, tmp_path):
    # The unbroken run shows how many updates outlast the job's one minute on this machine.
    settings = [*corpus, *ENDLESS, "hardware.strategy=zero3", "train.optimizer=muon"]
    with start_training(tmp_path / "unbroken", *settings, until_step=1, command=torchrun(2)) as launcher:
        time.sleep(45)
        launcher.send_signal(signal.SIGTERM)
    [steps] = saved_steps(tmp_path / "unbroken")

    (home := tmp_path / AWKWARD).mkdir()
    (config := home / "run.yaml").write_text(f"preset: tiny\ntrain: {{steps: {steps}}}")
    overrides = [each for each in train_arguments(AWKWARD, *settings)[1:] if not each.startswith("train.steps")]
    job = submit(config, *overrides, "--cpus-per-task=1", "--setup=echo set up", time="1", cwd=home)
    config.write_text("changed: after the submission")
    fields, out = cluster.wait(job), home / AWKWARD
    assert (fields["JobState"], fields["ExitCode"]) == ("COMPLETED", "0:0"), log_of(out)
    assert int(fields["Restarts"]) >= 1 and "Saved and stopped" in log_of(out) and "set up" in log_of(out)
    assert cluster.run("squeue", "-h", "-t", "all", "-j", job, "-o", "%j").stdout == f"{AWKWARD}\n"
    assert {path.name for path in home.iterdir()} == {AWKWARD, "run.yaml"}
    torch.testing.assert_close(weights(out), weights(tmp_path / "unbroken"), rtol=0, atol=0)
    assert curve(out)[:-1] == curve(tmp_path / "unbroken")[:-1] and curve(out)[0]["run/ranks"] == 2


def test_a_job_that_fails_on_its_own_error_does_not_requeue(cluster, submit, corpus, tmp_path):
    fields = cluster.wait(submit(*train_arguments(tmp_path, *corpus, "train.lr=1e30")))
    assert (fields["JobState"], fields["ExitCode"], fields["Restarts"]) == ("FAILED", "1:0", "0")
    assert "training diverged" in log_of(tmp_path) and "Ranks: 2 (CPU, 1 thread)" in log_of(tmp_path)


def test_a_cancelled_job_saves_and_does_not_requeue(cluster, submit, corpus, tmp_path):
    job = submit(*train_arguments(tmp_path, *corpus, *ENDLESS))
    wait_for_progress(tmp_path)
    cluster.run("scancel", job)
    fields = cluster.wait(job)
    assert (fields["JobState"], fields["Restarts"]) == ("CANCELLED", "0")
    assert saved_steps(tmp_path) == [metrics(tmp_path)[-1]["step"]], log_of(tmp_path)


@pytest.mark.slow
def test_a_job_requeues_while_slurm_is_still_delivering_its_signal(cluster, submit, corpus, tmp_path):
    """That state lasts for a moment, so here the real `squeue` is made to show it for longer."""
    (squeue := tmp_path / "squeue").write_text(f'#!/bin/sh\n{shutil.which("squeue")} "$@" | sed s/RUNNING/SIGNALING/')
    squeue.chmod(0o755)
    job = submit(*train_arguments(out := tmp_path / "run", *corpus, *ENDLESS), f"--setup=PATH={tmp_path}:$PATH")
    wait_for_progress(out)
    cluster.run("scancel", "--signal=USR1", job)
    assert cluster.wait(job, restarts=1)["JobState"] == "RUNNING", log_of(out)


@pytest.mark.slow
def test_a_pre_empted_job_saves_and_comes_back(cluster, submit, corpus, tmp_path):
    job = submit(*train_arguments(tmp_path, *corpus, *ENDLESS))
    wait_for_progress(tmp_path)
    cluster.run("sbatch", "--partition=urgent", "--nodes=2", "--output=/dev/null", "--wrap=true")
    assert cluster.wait(job, restarts=1)["JobState"] == "RUNNING", log_of(tmp_path)
    wait_for_progress(tmp_path)
    assert "Going on from" in log_of(tmp_path)


@pytest.mark.slow
def test_faults_requeue_a_bounded_number_of_times(cluster, submit, corpus, tmp_path):
    def lose_a_node():
        for rank in cluster.ranks():
            rank.kill() if rank.environ()["SLURM_PROCID"] == "1" else None
        cluster.run("scontrol", "update", "NodeName=n2", "State=DOWN", "Reason=test")
        cluster.run("scontrol", "update", "NodeName=n2", "State=RESUME")

    def hang():
        cluster.ranks()[0].suspend()

    def crash():
        cluster.ranks()[0].kill()

    job = submit(*train_arguments(tmp_path, *corpus, *ENDLESS, "train.save_every=5", "hardware.hang_minutes=0.2"))
    for restarts, fault in enumerate([lose_a_node, hang, crash, crash]):
        assert cluster.wait(job, restarts)["JobState"] == "RUNNING", log_of(tmp_path)
        wait_for_progress(tmp_path)
        fault()
    fields = cluster.wait(job)
    assert (fields["JobState"], fields["Restarts"]) == ("FAILED", "3")
    assert "no progress for" in log_of(tmp_path) and "giving up after 4 faults" in log_of(tmp_path)


@pytest.mark.slow
def test_an_array_task_requeues_itself_alone_though_squeue_times_out_once(cluster, submit, corpus, tmp_path):
    """The last task of an array has the array's own job id."""
    failed = tmp_path / "failed"
    fails_once = f"[ -e {failed} ] || {{ touch {failed}; echo Socket timed out >&2; exit 1; }}"
    (squeue := tmp_path / "squeue").write_text(f'#!/bin/sh\n{fails_once}\nexec {shutil.which("squeue")} "$@"')
    squeue.chmod(0o755)
    setup = f"--setup=PATH={tmp_path}:$PATH", "--setup=[ $SLURM_ARRAY_TASK_ID = 1 ] || exec sleep 600"
    arguments = train_arguments(out := tmp_path / "run", *corpus, *ENDLESS)
    job = submit(*arguments, *setup, "--sbatch=--array=0-1", "--sbatch=--nodes=1")
    wait_for_progress(out)
    cluster.run("scancel", "--signal=USR1", f"{job}_1")
    assert cluster.wait(f"{job}_1", restarts=1)["JobState"] == "RUNNING", log_of(out)
    assert failed.exists() and cluster.show(f"{job}_0")["Restarts"] == "0"


def test_an_option_beats_the_environment(cluster, submit, tmp_path, monkeypatch):
    monkeypatch.setitem(cluster.environment, "SBATCH_PARTITION", "urgent")
    job = submit(*train_arguments(tmp_path), "--partition=main", "--sbatch=--hold")
    assert cluster.show(job)["Partition"] == "main"


@pytest.mark.slow
def test_sigint_to_one_rank_ends_the_job_for_good(cluster, submit, corpus, tmp_path):
    """As W&B's Stop button sends it."""
    job = submit(*train_arguments(tmp_path, *corpus, *ENDLESS))
    wait_for_progress(tmp_path)
    cluster.ranks()[0].send_signal(signal.SIGINT)
    fields = cluster.wait(job, restarts=1)
    assert (fields["ExitCode"], fields["Restarts"]) == ("130:0", "0") and saved_steps(tmp_path)


@pytest.mark.slow
def test_a_start_that_ends_while_preparing_is_no_fault(cluster, submit, tmp_path):
    job = submit(*train_arguments(tmp_path, *ENDLESS))
    wait_for(lambda: list(tmp_path.glob("cache/survey-*/survey.json")))
    for rank in cluster.ranks():
        rank.send_signal(signal.SIGUSR1)
    wait_for(lambda: "Requeueing" in log_of(tmp_path))
    assert not saved_steps(tmp_path) and (tmp_path / "slurm" / job / "faults").read_text() == "0"


def test_a_shell_under_srun_trains_one_rank(cluster, corpus, tmp_path):
    typed = shlex.join([*SEQLOOM, "train", *train_arguments(tmp_path, *corpus, "train.steps=2")])
    terminal = "import pty, sys; pty.spawn(sys.argv[1:])"
    result = cluster.run(
        sys.executable, "-c", terminal, "srun", "-n2", "--pty", "bash", "--norc", input=f"{typed}; exit\n"
    )
    assert "so one rank runs" in result.stdout and metrics(tmp_path)[-1]["run/ranks"] == 1


def test_ranks_with_a_master_addr_need_no_scontrol(cluster, corpus, tmp_path):
    in_a_container = shutil.which("env"), "PATH=/nowhere", "MASTER_ADDR=127.0.0.1", *SEQLOOM
    result = cluster.run("srun", "--nodes=2", *in_a_container, "train", *train_arguments(tmp_path, *corpus, *EXACT))
    assert result.returncode == 0 and metrics(tmp_path)[0]["run/ranks"] == 2, result.stderr


@pytest.mark.parametrize(("script", "nodes"), [(None, 2), ("single-node.sh", 1), ("multi-node.sh", 2)])
def test_plain_srun_and_the_shipped_scripts_train(cluster, corpus, tmp_path, script, nodes):
    arguments = train_arguments(tmp_path / "run", *corpus, *EXACT)
    if script:
        smaller = f"--nodes={nodes}", "--gpus-per-node=0", "--ntasks-per-node=1", "--cpus-per-task=1"
        path = f"--export=ALL,PATH={Path(sys.executable).parent}:{cluster.environment['PATH']}"
        sent = cluster.run("sbatch", "--parsable", path, *smaller, ROOT / "slurm" / script, *arguments, cwd=tmp_path)
        assert cluster.wait(sent.stdout.strip())["JobState"] == "COMPLETED"
    else:
        assert cluster.run("srun", "--nodes=2", *SEQLOOM, "train", *arguments).returncode == 0
    assert metrics(tmp_path / "run")[0]["run/ranks"] == nodes
    assert_same_experiment(tmp_path / "run", train(tmp_path / "alone", *corpus, *EXACT))
