"""The start-up trial, on real child processes."""

import json
import os
import re
import subprocess
import sys
import time
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import torch
from planted import WRONG_LAYER
from safetensors.torch import load_file, save_file
from support import ROOT, assert_same_run, cli, cut_back, metrics, torchrun, train, train_arguments

from seqloom import SeqloomError
from seqloom.config import load_config
from seqloom.device import BACKENDS
from seqloom.trainer.trial import micro_batch, search, worker
from seqloom.trainer.trial.agreement import SKETCH_SIZE, Fingerprint, compare, sketch

pytestmark = pytest.mark.usefixtures("trial_cache")
SMALL = "model={d_model: 32, heads: 2, d_ff: 64}", "train={steps: 4, batch_tokens: 256}"
PLANTED = *SMALL, "task=planted", "hardware.trial=true"


def rows_of(log):
    """Each candidate's result."""
    return {cells[1].strip(): cells[4].strip() for line in log.splitlines() if len(cells := line.split("|")) == 6}


def trial_of(out):
    [report] = json.loads((out / "run.json").read_text())["trials"].values()
    return report


def on_a_card(out, *overrides, faults, ranks=1, card="H100"):
    """Trains with the CUDA stand-ins. With several ranks, the faults are on the last."""
    variables = {
        "STAND_INS": card,
        "PLANTED": json.dumps(faults),
        "PLANTED_RANK": str(ranks - 1) if ranks > 1 else "any",
    }
    command = torchrun(ranks, ROOT / "tests/planted.py") if ranks > 1 else [sys.executable, ROOT / "tests/planted.py"]
    arguments = train_arguments(out, *SMALL, "task=planted", "hardware.precision=auto", *overrides)
    return cli(*arguments, command=command, env=os.environ | variables)


@pytest.fixture
def plant(monkeypatch):
    return lambda faults: monkeypatch.setenv("PLANTED", json.dumps(faults))


@pytest.fixture
def children(monkeypatch):
    """Those that are started."""
    started, start = [], worker.Worker._start
    monkeypatch.setattr(
        worker.Worker, "_start", lambda self, *given: start(self, *given) or started.append(self._process)
    )
    return started


@pytest.mark.processes
@pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_faulty_candidate_costs_only_itself(tmp_path, corpus, ranks):
    faults = {"bf16 flash": "raise", "bf16 sdpa": "segfault", "fp16 flash": "hang", "fp16 sdpa": "gradient"}
    result = on_a_card(tmp_path, *corpus, faults=faults | {"fp32 sdpa graphs": "memory"}, ranks=ranks)
    assert result.returncode == 0, result.stderr
    rows, where = rows_of(result.stderr), " (rank 1)" if ranks > 1 else ""
    assert rows["cpu, bf16, flash"] == f"RuntimeError: no kernel image is available{where}"
    assert rows["cpu, bf16, sdpa"] == f"crashed with SIGSEGV{where}"
    assert rows["cpu, fp16, flash"].startswith("no answer within")
    assert re.fullmatch(rf"wrong gradient in {WRONG_LAYER}\.(weight|bias){re.escape(where)}", rows["cpu, fp16, sdpa"])
    assert rows["cpu, fp32, sdpa, CUDA graphs"] == f"out of memory{where}"
    assert rows["cpu, fp32, sdpa"].startswith("chosen") and result.stderr.count("| Candidate") == 1
    assert "Precision: fp32" in result.stderr and metrics(tmp_path)[-1]["run/ranks"] == ranks


@pytest.mark.processes
@pytest.mark.slow
def test_the_fastest_that_agrees_is_kept_though_it_builds_on_a_slower_one(tmp_path, corpus):
    faults = dict.fromkeys(["fp32 sdpa", "bf16 flash"], "slow")  # a replay runs no Python
    result = on_a_card(tmp_path, *corpus, "train.optimizer=muon", "hardware.attention=flash", faults=faults, ranks=2)
    assert result.returncode == 0, result.stderr
    rows = rows_of(result.stderr)
    assert rows["cpu, fp32, sdpa"] == "not what was asked for" and rows["cpu, bf16, flash"] == "slower"
    assert "Strategy: ddp, flash attention, cuda graphs. Precision: bf16" in result.stderr
    written = load_config(tmp_path / "config.yaml").hardware
    assert (written.precision, written.cuda_graphs, written.device) == ("bf16", "auto", "auto")


@pytest.mark.slow
def test_the_triton_kernels_are_checked_like_any_candidate(tmp_path, corpus, monkeypatch):
    """In fp16, as Triton's interpreter has no bf16."""
    monkeypatch.setenv("WITH_TRITON", "1")
    result = on_a_card(tmp_path, *corpus, "hardware.precision=fp16", "train.steps=1", faults={})
    assert result.returncode == 0, result.stderr
    rows = {name: outcome for name, outcome in rows_of(result.stderr).items() if "Triton" in name}
    rows = {name: outcome for name, outcome in rows.items() if "compiled" not in name}  # too short a run to try it
    assert [name.split(", ")[2] for name in rows] == ["triton", "flash"] and set(rows.values()) == {"slower"}


@pytest.fixture(scope="module")
def overflowing(trained, tmp_path_factory):
    """The same function as `trained`, with activations beyond fp16 inside one feed-forward block, as Flan-T5 has."""
    folder = tmp_path_factory.mktemp("overflowing")
    for path in (trained / "model").iterdir():
        (folder / path.name).write_bytes(path.read_bytes())
    weights, block = load_file(trained / "model/model.safetensors"), "encoder.layers.1.feed_forward"
    for name, factor in {"up.weight": 3e4, "up.bias": 3e4, "down.weight": 1 / 3e4}.items():
        weights[f"{block}.{name}"] *= factor
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.mark.processes
def test_a_model_that_overflows_fp16_trains_in_fp32_on_a_card_without_bf16(tmp_path, corpus, overflowing):
    arguments = train_arguments(
        tmp_path, *corpus, f"model.init={overflowing}", "train.steps=2", "hardware.precision=auto"
    )
    result = cli(*arguments, command=[sys.executable, ROOT / "tests/planted.py"], env=os.environ | {"STAND_INS": "T4"})
    assert result.returncode == 0, result.stderr
    assert re.fullmatch(r"activations reach [\d,]+, and fp16 ends at 65,504", rows_of(result.stderr)["cpu, fp16, sdpa"])
    assert "Precision: fp32" in result.stderr and metrics(tmp_path)[-1]["train/skipped"] == 0


@pytest.mark.processes
def test_naming_fp16_for_such_a_model_is_an_error_with_or_without_the_trial(tmp_path, corpus, overflowing):
    settings = *corpus, f"model.init={overflowing}", "hardware.precision=fp16"
    with pytest.raises(SeqloomError, match=r"hardware\.precision=fp16 fails here: activations reach"):
        train(tmp_path / "tried", *settings, "hardware.trial=true")
    with pytest.raises(SeqloomError, match=r"activations overflowed fp16 .* Resume with hardware\.precision=bf16"):
        train(tmp_path / "untried", *settings)
    _, first, *later = metrics(tmp_path / "untried")
    assert {row["train/loss_scale"] for row in later if row["train/loss"] is None} == {first["train/loss_scale"]}


@pytest.mark.processes
def test_a_named_path_that_fails_is_an_error_and_changes_nothing(tmp_path, corpus, plant, children):
    out = train(tmp_path, *corpus, *SMALL, "task=planted")
    before = (out / "run.json").read_bytes()
    plant({"bf16 sdpa": "killed"})
    with pytest.raises(SeqloomError, match=r"hardware\.precision=bf16 fails here: killed, probably for lack of memory"):
        train(out, *corpus, *PLANTED, "train.steps=8", "hardware.precision=bf16")
    assert (out / "run.json").read_bytes() == before and all(child.poll() is not None for child in children)


@pytest.mark.processes
def test_the_probe_finds_the_largest_micro_batch_that_fits(tmp_path, corpus, plant, monkeypatch):
    plant({"fp32 sdpa": 1400})
    monkeypatch.setattr(micro_batch, "backend_of", lambda _: BACKENDS["cuda"])  # a CPU never exceeds the calculation
    for name, calculated in {"falling": 10**6, "climbing": 600}.items():
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / f"{name}-cache"))
        monkeypatch.setattr(micro_batch, "calculated_micro_tokens", lambda *_, size=calculated: size)
        out = train(tmp_path / name, *corpus, *PLANTED, "train.batch_tokens=1500")
        assert 900 < trial_of(out)["chosen"]["micro_tokens"] <= 1400 and metrics(out)[0]["run/accumulation"] > 1


@pytest.mark.processes
def test_the_probe_includes_validation(tmp_path, corpus, plant):
    plant({"validation": "memory"})
    with pytest.raises(SeqloomError, match=r"no candidate of the trial can train \(out of memory\)"):
        train(tmp_path, *corpus, *PLANTED, "hardware.micro_tokens=512")


@pytest.mark.processes
def test_a_resume_and_a_new_run_reuse_the_result(tmp_path, corpus, children, trial_cache, monkeypatch):
    settings = *corpus, *SMALL, "hardware={trial: true, precision: auto}", "train.save_every=2"
    first = train(tmp_path / "first", *settings)
    assert len(children) == 1
    assert trial_of(train(tmp_path / "second", *settings, "seed=1"))["chosen"] == trial_of(first)["chosen"]

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine's"))
    assert_same_run(train(cut_back(first, tmp_path / "resumed", 2), *settings), first)
    copy = cut_back(first, tmp_path / "by its own config", 2)
    assert cli("train", copy / "config.yaml", f"out={copy}").stderr.count("Trying") == 0
    assert len(children) == 1 and trial_of(copy) == trial_of(first)

    train(tmp_path / "wider", *settings, "model.d_ff=96")
    assert len(children) == 2


def test_compiling_must_repay_its_time():
    def chosen(steps):
        plain, compiled = search.Candidate("cuda"), search.Candidate("cuda", compile=True)
        finder = object.__new__(search.Search)
        finder._workload = SimpleNamespace(config=load_config("base", [f"train.steps={steps}"]), first_step=0)
        finder._asked, finder._last_seconds = dict.fromkeys(search.DECIDED_KEYS, "auto"), 1
        finder._report = search.Report("", {}, [search.Result(plain, tokens_per_s=250_000)])
        if finder._too_costly(compiled):
            return "not tried"
        finder._report.results.append(search.Result(compiled, tokens_per_s=500_000, compile_seconds=200))
        finder._largest_micro_batch = lambda _: 1
        finder._choose()
        return finder._report.chosen["compile"] or finder._report.results[1].problem

    assert [chosen(steps) for steps in (100, 2000, 100_000)] == [
        "not tried",
        "the run is too short to repay 200 s of compiling",
        True,
    ]


@pytest.mark.processes
@pytest.mark.parametrize("strategy", ["zero2", pytest.param("zero3", marks=pytest.mark.slow)])
def test_it_runs_the_real_strategy_on_the_real_ranks(tmp_path, corpus, strategy):
    settings = *corpus, *SMALL, f"hardware={{trial: true, strategy: {strategy}, precision: bf16}}", "train.ema=0.9"
    result = cli("train", *train_arguments(tmp_path, *settings), command=torchrun(2))
    assert result.returncode == 0, result.stderr
    report = trial_of(tmp_path)
    assert report["chosen"]["precision"] == "bf16" and 0 < report["results"][1]["gradient_error"] < 0.05


@pytest.mark.processes
def test_a_task_from_a_script_without_a_main_guard_reaches_the_child(tmp_path):
    script = re.search(r"```python\n(from pathlib.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)[1]
    (tmp_path / "script.py").write_text(
        script.replace('"wandb.mode=disabled"', '"wandb.mode=disabled", "hardware.trial=true"')
    )
    result = cli(command=[sys.executable, "script.py"], cwd=tmp_path)
    assert result.stdout == "['blue fish']\n" and "chosen" in result.stderr, result.stderr


@pytest.mark.processes
def test_doctor_prints_the_table(tmp_path, corpus):
    result = cli("doctor", "tiny", *corpus, "hardware={trial: true, precision: fp32}", cwd=tmp_path)
    assert result.returncode == 0 and result.stdout.startswith("Trial on 1 x CPU"), result.stdout + result.stderr
    assert f"torch {torch.__version__}" in result.stdout and rows_of(result.stdout)["cpu, fp32, sdpa"].startswith(
        "chosen"
    )


@pytest.mark.processes
def test_the_child_ends_with_its_parent(tmp_path, corpus):
    arguments = train_arguments(tmp_path, *corpus, *PLANTED)
    variables = os.environ | {"PLANTED": json.dumps({"fp32 sdpa": "slow"})}
    with subprocess.Popen([sys.executable, ROOT / "tests/planted.py", *arguments], env=variables) as parent:
        while not (found := [each for each in psutil.Process(parent.pid).children() if "serve" in each.cmdline()[-1]]):
            assert parent.poll() is None
            time.sleep(0.05)
        parent.kill()
    _, alive = psutil.wait_procs(found, 60)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in alive)


def test_a_sketch_keeps_relative_distances():
    torch.manual_seed(0)
    exact = torch.randn(2048, 512)
    one_row_wrong = exact.index_fill(0, torch.tensor([7]), 0)
    for other in (exact + 0.1 * torch.randn_like(exact), 2 * exact, one_row_wrong, exact.roll(1, 0)):
        estimate = (sketch(other) - sketch(exact)).norm() / sketch(exact).norm()
        assert float(estimate) == pytest.approx(float((other - exact).norm() / exact.norm()), rel=0.2)


GRADIENTS = np.random.default_rng(0).normal(size=(3, SKETCH_SIZE)).astype(np.float32)
SOUND = Fingerprint(7.0, ["a", "b", "c"], GRADIENTS, 1.0, 1.0, True, 0.0, 0.0)
ONE_WRONG = GRADIENTS * [[1], [1.5], [1]]


@pytest.mark.parametrize(
    ("change", "problem"),
    [
        ({"gradients": 1.03 * GRADIENTS}, None),
        ({"loss": 7.5}, "its loss is 7.5, not 7"),
        ({"loss": np.nan}, "its loss is nan, not 7"),
        ({"gradients": ONE_WRONG}, "wrong gradient in b"),
        ({"gradients": GRADIENTS * [[1], [np.nan], [1]]}, "its gradient is not finite"),
        ({"grad_norm": 0.5}, "its gradient's norm over all ranks is 0.5, not 1"),
        ({"step_norm": 0.0}, "its optimizer moves the weights by 0, not 1"),
        ({"fresh_dropout": False}, "it repeats its dropout masks"),
        ({"trained": replace(SOUND, gradients=ONE_WRONG)}, None),
        ({"trained": replace(SOUND, gradients=0 * GRADIENTS)}, "wrong gradients, with the run's weights"),
        ({"trained": replace(SOUND, loss=np.inf)}, "its loss is inf, not 7, with the run's weights"),
    ],
)
def test_what_counts_as_disagreement(change, problem):
    assert compare(replace(SOUND, **change), replace(SOUND, trained=SOUND), "bf16").problem == problem
