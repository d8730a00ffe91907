"""The training loop."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from math import exp, inf, isfinite

from torch import Tensor

from seqloom.config import RunConfig
from seqloom.console import say
from seqloom.data.loader import Update
from seqloom.data.plan import Position
from seqloom.errors import Interrupted
from seqloom.model.network import Network
from seqloom.tracking.dashboard import Dashboard, open_dashboard
from seqloom.trainer.budget import fit_to_budget
from seqloom.trainer.checkpoint import CheckpointWriter
from seqloom.trainer.engine import Engine, Hardware, Outcome, Ranks, resolve_hardware
from seqloom.trainer.engine.hardware import describe
from seqloom.trainer.engine.trial import run_trial
from seqloom.trainer.health import Health, diverged
from seqloom.trainer.meters import Meters
from seqloom.trainer.progress import show_progress
from seqloom.trainer.run_folder import RunFolder
from seqloom.trainer.run_length import TimeBudget
from seqloom.trainer.schedule import dropout_share
from seqloom.trainer.selection import averaged
from seqloom.trainer.signals import StopRequests, Watchdog
from seqloom.trainer.start import Start, Starter
from seqloom.trainer.summary import summary


def run(config: RunConfig, began: float) -> None:
    """A time budget counts from `began`, on the monotonic clock."""
    ranks, folder = Ranks(config.hardware), RunFolder(config)
    with ranks.together(), ExitStack() as until_done:
        hardware, start = _begin(folder, ranks, until_done)
        step, selection = start.step, start.selection
        if not start.finished:
            step = Trainer(folder, ranks, hardware, start, until_done, began).train()
        ranks.on_main(lambda: say(summary(step, selection, folder.published)))


def _begin(folder: RunFolder, ranks: Ranks, until_done: ExitStack) -> tuple[Hardware, Start]:
    starter = Starter(folder)  # it may hold a whole model, which is let go on return
    config, bf16 = ranks.on_main(starter.settle)
    hardware = resolve_hardware(config, ranks, bf16)
    start = ranks.on_main(lambda: starter.prepare(until_done))
    if hardware.settings.trial and not start.finished:
        hardware, key, report = run_trial(start.workload(), hardware, ranks, start.trials)
        start = replace(start, trials=start.trials | {key: asdict(report)})
        ranks.on_main(lambda: say(str(report)))
    ranks.on_main(lambda: say(describe(hardware, ranks)))
    return hardware, replace(start, selection=ranks.on_main(lambda: starter.commit(start, hardware)))


class Trainer:
    def __init__(
        self, folder: RunFolder, ranks: Ranks, hardware: Hardware, start: Start, until_done: ExitStack, began: float
    ) -> None:
        self.folder, self.ranks, self.start, self.selection = folder, ranks, start, start.selection
        self.watchdog = until_done.enter_context(Watchdog(hardware.settings.hang_minutes))
        weights = start.stored.weight if start.stored else None
        self.engine = engine = Engine(ranks, start.config, hardware, start.build, until_done, weights)
        if start.config.train.minutes:
            engine.config = fit_to_budget(engine, start, began, self.watchdog.beat)
            first_steps = start.budget.first_steps if start.has_results else engine.config.train.steps
            budget = asdict(TimeBudget(start.config.train.minutes, first_steps))
            ranks.on_main(lambda: folder.record_plan(engine.config, hardware.portable_settings, budget))
        if start.checkpoint:
            start.checkpoint.restore_optimizer(engine)
        self.config = engine.config
        self.predictor = start.predictor(engine.model)
        self.writer = CheckpointWriter(engine, self.predictor, start.digests, until_done)
        self.dashboard, self.health = Dashboard(None, self.config), Health(start.skipped, bool(engine.loss_scale))
        self.reporters: list[Callable[[dict[str, float]], None]] = []
        self._best_weights: dict[str, Tensor] | None = None  # of a new best that is not the model itself

    def train(self) -> int:
        """Returns the last update."""
        with StopRequests() as stop:
            updates = self.engine.updates(self.start.data, self.start.position)
            with ExitStack() as reports, closing(updates):
                self.ranks.on_main(partial(self._open_reports, reports))
                if self.start.validates_origin:
                    self._validate_origin()
                last = self._loop(updates, stop)
                self.writer.wait()
                self.watchdog.stop()  # all is saved, and W&B's last upload has a limit of its own
                if last is None:  # W&B's Stop button signals the main rank alone
                    received = next(filter(None, self.ranks.gather(stop.signal_number)), signal.SIGTERM)
                    self.dashboard.interruption = Interrupted(received)
            self.ranks.gather(None)  # a launcher kills the other ranks when the first one exits
        if last is None:
            raise Interrupted(received)
        return last

    def _loop(self, updates: Iterator[Update], stop: StopRequests) -> int | None:
        train, meters, save_due = self.config.train, Meters(self.engine, self.start.step), False
        for step, update in enumerate(meters.watching(updates), self.start.step + 1):
            self.watchdog.beat()
            self.writer.check()
            progress = self.start.data.progress(update.position)
            self.predictor.seen |= self.start.data.seen(update.position)
            self.engine.model.scale_dropout(dropout_share(self.config, progress["train/epoch"]))
            outcome = self.engine.step(step, update, stop=bool(stop))
            if (symptom := self.health.check(step, outcome)) and self.ranks.is_main:
                say(symptom.text)
                if symptom.worrying:
                    self.dashboard.alert("Training may be diverging", symptom.text)

            validate = step == train.steps or step % train.eval_every == 0
            if validate or step % train.log_every == 0:
                row = self._row(step, update, outcome) | progress | meters.read(step)
                row |= self._validate(step) if validate else {}
                self._report(row)
                meters.restart()

            # A routine save waits for a finite update, so that a diverged run replaces nothing good.
            last, save_due = self._is_last(step), save_due or step % train.save_every == 0
            kept = step in (train.cooldown_start, self.selection.best_step)
            if last or outcome.stop or kept or (save_due and not outcome.skipped):
                self._save(step, update.position)
                save_due = False
            if last or outcome.stop:
                break
        return step if last else None

    def _is_last(self, step: int) -> bool:
        return step == self.config.train.steps or self.selection.out_of_patience

    def _open_reports(self, until: ExitStack) -> None:
        say(f"Model: {self.engine.parameters:,} parameters")
        facts = {"parameters": self.engine.parameters, "bleu_signatures": self.start.validation.signatures}
        resolved = self.config.model_copy(update={"hardware": self.engine.hardware.settings})
        self.dashboard = until.enter_context(open_dashboard(resolved, self.start.run_id, facts))
        progress = until.enter_context(show_progress(self.start.step, self.config.train.steps))
        self.reporters = [self.folder.append_metrics, self.dashboard.log, progress]

    def _report(self, row: dict[str, float]) -> None:
        for report in self.reporters:
            report(row)

    def _validate_origin(self) -> None:
        row = self._validate_model(0)
        self.selection.origin = self.selection.best
        self._report({"step": 0} | row)
        self._save(0, self.start.position)

    def _row(self, step: int, update: Update, outcome: Outcome) -> dict[str, float]:
        return {
            "step": step,
            "train/loss": outcome.loss,
            "train/perplexity": exp(outcome.nll) if outcome.nll < 700 else inf,
            "train/accuracy": outcome.accuracy,
            "train/lr": outcome.rate,
            "train/grad_norm": outcome.grad_norm,
            "train/loss_scale": outcome.loss_scale,
            "train/skipped": self.health.skipped,
            "train/tokens": update.tokens,
            "run/ranks": self.ranks.count,
            "run/zero_stage": self.engine.strategy.zero_stage,
            "run/accumulation": len(update.batches),
        }

    def _validate(self, step: int) -> dict[str, float]:
        """Scores the model, its moving average, and at the end the average of its checkpoints.

        Each may be a whole copy of the weights, so each is let go before the next is made.
        """
        engine, selection = self.engine, self.selection
        row = self._validate_model(step)
        if self.config.train.ema:
            row |= self._validate_average(step, "ema", engine.model_with(engine.moving_average()))
        selection.stale = 0 if selection.best_step == step else selection.stale + 1

        if self._is_last(step) and (steps := selection.averaged_steps(step)):
            self.writer.wait()
            earlier = self.ranks.on_main(lambda: self.folder.whole_checkpoints(steps))
            row |= self._validate_average(step, "average", engine.model_with(averaged(engine.copy_weights(), earlier)))
        return row

    def _validate_model(self, step: int) -> dict[str, float]:
        predictor = replace(self.predictor, model=self.engine.whole_model())
        row, samples = self.start.validation(predictor, self.ranks, self.watchdog.beat)
        if not isfinite(row["valid/nll"]):
            raise diverged(f"the validation loss at update {step} is not finite")
        self.selection.consider(step, "model", row)
        predictor.model.eval()
        self.dashboard.show(step, samples, predictor, self._is_last(step))
        predictor.model.train()
        return row

    def _validate_average(self, step: int, kind: str, model: Network) -> dict[str, float]:
        scores, _ = self.start.validation(replace(self.predictor, model=model), self.ranks, self.watchdog.beat)
        if self.selection.consider(step, kind, scores) and self.ranks.is_main:
            self._best_weights = {name: value.cpu() for name, value in model.state_dict().items()}
        return {key.replace("valid", f"valid_{kind}", 1): value for key, value in scores.items()}

    def _save(self, step: int, position: Position) -> None:
        folder, last = self.folder, self._is_last(step)
        selection = replace(self.selection)  # training goes on while the checkpoint is written
        state = {"step": step, **asdict(position), "best": selection.best, "stale": selection.stale}
        state |= {"skipped": self.health.skipped, "run_id": self.start.run_id, "origin": selection.origin}
        state |= {"held_out": self.start.held_out}
        best, to_average = selection.best_step, selection.averaged_steps(step + (not last))

        def once_whole() -> None:
            folder.check_owner()
            if best in (None, step):
                folder.published.offer(folder.checkpoint_path(step), selection)
            folder.prune({best, *to_average, self.config.train.cooldown_start or None})
            paths = folder.checkpoint_path(step), None if best is None else folder.checkpoint_path(best)
            self.dashboard.saved(*paths, folder.model, last)

        self.writer.save(folder.checkpoint_path(step), state, self._best_weights, once_whole)
        self._best_weights = None
