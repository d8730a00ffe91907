"""Whatever a user does with run folders, in whatever order, no model gets worse and no run is lost."""

import multiprocessing
import os
import shutil
import signal
import sys
from dataclasses import dataclass, replace
from math import inf
from pathlib import Path
from random import Random

import pytest
from support import files, metrics, saved_steps, snapshot, train, write_corpus

import seqloom

ACTIONS = 6
# At this learning rate the loss goes up as well as down.
RECIPE = [
    "model={d_model: 16, heads: 2, d_ff: 16, encoder_layers: 1, decoder_layers: 1}",
    "data={vocab_size: 330, max_length: 24}",
    "train={batch_tokens: 60, lr: 0.4, warmup: 1, cooldown: 0.5, best_by: loss}",
    "train={eval_every: 2, save_every: 3, keep_checkpoints: 2}",
]


@dataclass
class Run:
    out: Path
    settings: list
    steps: int  # of the last accepted command
    loss: float = inf  # of `model/`, once it has been validated

    def train(self):
        train(self.out, *self.settings, f"train.steps={self.steps}")


def train_until_killed(run, renames):
    """Every change of a run folder ends in a rename."""
    left = iter(range(renames, -1, -1))
    sys.addaudithook(lambda event, _: event == "os.rename" and not next(left) and os.kill(os.getpid(), signal.SIGKILL))
    run.train()


class User:
    def __init__(self, seed, folder, settings, valid):
        self.random, self.folder, self.valid = Random(seed), folder, valid
        self.runs = [Run(folder / "first", settings, self.random.randint(2, 7))]
        self.names = (folder / f"folder-{number}" for number in range(100))

    def train(self, run):
        run.train()

    def kill(self, run):
        run.steps += self.random.randint(0, 5)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["seqloom.trainer.run", "torch._dynamo", "pytest"])
        process = context.Process(target=train_until_killed, args=(run, self.random.randint(0, 30)))
        process.start()
        process.join()
        assert process.exitcode in (0, -signal.SIGKILL)

    def extend(self, run):
        run.steps += self.random.randint(1, 4)
        run.train()

    def repeat_a_shorter_command(self, run):
        run.steps = max(1, run.steps - 2, self.fork_step(run) + 1)
        run.train()

    def copy(self, run):
        copy = replace(run, out=shutil.copytree(run.out, next(self.names)), steps=run.steps + 1)
        self.runs.append(copy)
        if (copy.out / "config.yaml").exists():
            seqloom.train(copy.out / "config.yaml", f"train.steps={copy.steps}")
        return copy

    def move(self, run):
        run.out = run.out.rename(next(self.names))

    def delete_checkpoints(self, run):
        """One stays, or there would be nothing to resume from."""
        steps = saved_steps(run.out)
        for step in self.random.sample(steps, self.random.randrange(len(steps) or 1)):
            shutil.rmtree(run.out / f"checkpoints/step-{step:06d}")

    def delete_cache(self, run):
        shutil.rmtree(run.out / "cache", ignore_errors=True)

    def fork(self, run):
        if steps := saved_steps(run.out):
            step = self.random.choice(steps)
            origin = f"train.from={run.out}/checkpoints/step-{step:06d}"
            self.runs.append(fork := Run(next(self.names), [*run.settings, origin], step + 2))
            fork.train()
            return fork

    def export(self, run):
        if (run.out / "model/config.json").exists():
            seqloom.export(run.out, next(self.names), "hf")
        return "elsewhere"

    def fork_step(self, run):
        return int(run.settings[-1][-6:]) if run.settings[-1].startswith("train.from") else 0

    def act(self, actions):
        run, action = self.random.choice(self.runs), self.random.choice(actions)
        print(action.__name__, run.out.name)
        before = {each.out: snapshot(each.out) for each in self.runs}
        was_at = run.out
        changed = action(run) or run
        if changed is run:
            del before[was_at]
        assert {out: snapshot(out) for out in before} == before
        self.check(changed if isinstance(changed, Run) else run)

    def check(self, run):
        if run.loss < inf or any("valid/nll" in row for row in self.published_rows(run)):
            loss = -sum(seqloom.load(run.out / "model").score(*self.valid))
            assert loss <= run.loss * (1 + 1e-5)
            run.loss = loss
        elif (run.out / "model/config.json").exists():
            seqloom.load(run.out / "model")
        resumed = replace(run, out=shutil.copytree(run.out, self.folder / "resumed"))
        resumed.train()
        assert metrics(resumed.out)[-1]["step"] >= run.steps
        assert -sum(seqloom.load(resumed.out).score(*self.valid)) <= run.loss * (1 + 1e-5)
        shutil.rmtree(resumed.out)

    def published_rows(self, run):
        """A kill may come between a validation and its weights' arrival in `model/`."""
        is_settled = (run.out / "model/config.json").exists() and not list(run.out.rglob("*.partial"))
        return [row for row in metrics(run.out) if row["step"] < max(saved_steps(run.out))] if is_settled else []


@pytest.fixture(scope="module")
def text(pairs, tmp_path_factory):
    folder, short = tmp_path_factory.mktemp("text"), [pair for pair in pairs if len(pair[0]) < 14]
    sets = {"train": short[:60], "valid": short[60:64]}
    settings = [each for name, some in sets.items() for each in files(name, *write_corpus(folder / name, some))]
    return [*settings, *RECIPE], list(zip(*sets["valid"], strict=True))


@pytest.mark.parametrize("seed", [0, 1, 2, *(pytest.param(seed, marks=pytest.mark.slow) for seed in range(3, 503))])
def test_no_sequence_of_actions_spoils_a_run(seed, text, tmp_path):
    user = User(seed, tmp_path, *text)
    user.act([user.train, user.kill])
    changes = [user.train, user.kill, user.kill, user.extend, user.repeat_a_shorter_command, user.delete_checkpoints]
    for _ in range(ACTIONS - 1):
        user.act([*changes, user.delete_checkpoints, user.delete_cache, user.copy, user.move, user.fork, user.export])
