"""The training loop."""

import signal
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from math import exp, inf, isfinite
from typing import Any

from torch import Tensor

from seqloom.data.loader import Update
from seqloom.data.plan import Position
from seqloom.inference.translator import Translator
from seqloom.model.network import Network
from seqloom.tasks import TrainedModel, TranslationTask
from seqloom.tracking import Row, RunInfo, Sink, open_sinks
from seqloom.trainer.checkpoint.format import Progress
from seqloom.trainer.checkpoint.run_folder import RunFolder
from seqloom.trainer.checkpoint.writer import CheckpointWriter
from seqloom.trainer.engine import Engine, StepResult
from seqloom.trainer.engine.step_queue import StepQueue
from seqloom.trainer.health import Health, diverged
from seqloom.trainer.meters import Meters
from seqloom.trainer.plan.run_plan import RunPlan
from seqloom.trainer.schedule import dropout_scale, learning_rate
from seqloom.trainer.signals import StopRequests, Watchdog
from seqloom.utils.console import say
from seqloom.utils.errors import Interrupted

_MAX_NLL = 700  # above it, exp overflows


class Trainer:
    """Runs a plan's updates, with their logs, validations and checkpoints. Every rank runs it."""

    def __init__(
        self, plan: RunPlan, engine: Engine, folder: RunFolder, watchdog: Watchdog, exit_stack: ExitStack
    ) -> None:
        self.plan = plan
        self.engine = engine
        self.ranks = engine.ranks
        self.folder = folder
        self.watchdog = watchdog
        self.writer = CheckpointWriter(self.ranks, exit_stack)
        self.health = Health(plan.start.skipped, has_loss_scale=engine.loss_scale is not None)
        self.selection = plan.start.selection
        self.length_stats = plan.length_stats  # a stream shows more as it is read
        self.sinks: list[Sink] = []  # only the main rank has any
        self._best_average: dict[str, Tensor] | None = None  # weights that validated best, until they are saved

    def train(self) -> int:
        """Returns the last update. If a signal stops the run, it saves and raises `Interrupted`."""
        plan = self.plan
        with StopRequests() as stop:
            updates = plan.loader(self.ranks).updates(plan.experiment.data, plan.start.position)
            try:
                with ExitStack() as open_until_saved, closing(updates):
                    self.ranks.on_main(partial(self._open_sinks, open_until_saved))
                    if plan.validates_initial_model:
                        self._validate_initial_model()
                    last_step = self._loop(updates, stop)
                    self.writer.wait()
                    self.watchdog.stop()  # all is saved, and W&B's last upload has a limit of its own
                    if not self._is_last(last_step):
                        signals = self.ranks.gather(stop.signal_number)  # W&B's Stop button signals only one rank
                        raise Interrupted(next(filter(None, signals), signal.SIGTERM))
            except Interrupted:
                self.ranks.barrier()  # a launcher kills the other ranks when the first one exits
                raise
            self.ranks.barrier()
        return last_step

    def _loop(self, updates: Iterator[Update], stop: StopRequests) -> int:
        config = self.plan.config
        train = config.train
        data = self.plan.experiment.data
        meters = Meters(self.engine, self.plan.start.step, train.steps)
        queue = StepQueue(self.engine)
        is_save_due = False

        for step, update in enumerate(meters.watching(updates), self.plan.start.step + 1):
            self.watchdog.heartbeat()
            self.writer.raise_if_failed()
            data_metrics = data.progress(update.position)
            self.length_stats = self.length_stats.merge(data.length_stats(update.position))
            is_validation_due = step == train.steps or step % train.eval_every == 0
            is_log_due = is_validation_due or step % train.log_every == 0
            is_save_due = is_save_due or step % train.save_every == 0
            needs_result = is_log_due or is_save_due or step == train.cooldown_start

            lr = learning_rate(config, step)
            self.engine.model.scale_dropout(dropout_scale(config, data_metrics["train/epoch"]))
            results = queue.push(step, update, lr, stop=stop.is_requested, wait=needs_result)
            for finished_step, result in results.items():
                self._check_health(finished_step, result)
            if step not in results:  # a GPU is still working on it
                continue

            if is_log_due:
                row = self._training_metrics(step, update, lr, result) | data_metrics | meters.read(step)
                if is_validation_due:
                    row |= self._validate(step)
                self._log(row)
                meters.restart()

            # A routine save waits for a finite update, so that a diverged run replaces nothing good.
            is_ending = self._is_last(step) or queue.is_stopping
            is_kept = step in (train.cooldown_start, self.selection.best_step)
            if is_ending or is_kept or (is_save_due and not result.skipped):
                self._save(step, update.position)
                is_save_due = False
            if is_ending:
                break
        return step

    def _is_last(self, step: int) -> bool:
        return step == self.plan.config.train.steps or self.selection.is_out_of_patience

    def _check_health(self, step: int, result: StepResult) -> None:
        symptom = self.health.check(step, result)
        if symptom and self.ranks.is_main:
            say(symptom.text)
            if symptom.is_worrying:
                for sink in self.sinks:
                    sink.alert("Training may be diverging", symptom.text)

    def _trained(self, model: Network) -> TrainedModel[Any]:
        return self.plan.experiment.trained(model, self.length_stats)

    # Logging

    def _open_sinks(self, exit_stack: ExitStack) -> None:
        plan = self.plan
        say(f"Model: {self.engine.parameters:,} parameters")
        run = RunInfo(
            config=plan.config.model_copy(update={"hardware": plan.hardware.settings}),
            run_id=plan.record.id,
            first_step=plan.start.step,
            facts={"parameters": self.engine.parameters, "bleu_signatures": plan.validation.signatures},
        )
        self.sinks = open_sinks(run, exit_stack)

    def _log(self, row: Row) -> None:
        if self.ranks.is_main:
            self.folder.check_owner()
        for sink in self.sinks:
            sink.log(row)

    def _training_metrics(self, step: int, update: Update, lr: float, result: StepResult) -> Row:
        return {
            "step": step,
            "train/loss": result.loss,
            "train/perplexity": exp(result.nll) if result.nll < _MAX_NLL else inf,
            "train/accuracy": result.accuracy,
            "train/lr": lr,
            "train/grad_norm": result.grad_norm,
            "train/loss_scale": result.loss_scale,
            "train/skipped": self.health.skipped,
            "train/tokens": update.tokens,
            "run/ranks": self.ranks.count,
            "run/zero_stage": self.engine.strategy.zero_stage,
            "run/accumulation": len(update.batches),
        }

    # Validation

    def _validate_initial_model(self) -> None:
        row = self._validate_model(0)
        self.selection = replace(self.selection, initial=self.selection.best)
        self._log({"step": 0} | row)
        self._save(0, self.plan.start.position)

    def _validate(self, step: int) -> Row:
        """Scores the model, its moving average, and at the end the average of its checkpoints.

        Each may be a whole copy of the weights, so each is freed before the next is made.
        """
        engine = self.engine
        row = self._validate_model(step)
        if self.plan.config.train.ema:
            row |= self._validate_average(step, "ema", engine.model_with(engine.ema_weights()))
        self.selection = self.selection.after_validation(step)

        steps = self.selection.averaged_steps(step)
        if steps and self._is_last(step):
            self.writer.wait()
            checkpoints = self.ranks.on_main(lambda: self.folder.whole_checkpoints(steps))
            weights = engine.copy_weights()
            for name, value in weights.items():
                for checkpoint in checkpoints:
                    value += checkpoint.weight(name).to(value.device)
                value /= len(checkpoints) + 1
            row |= self._validate_average(step, "average", engine.model_with(weights))
        return row

    def _validate_model(self, step: int) -> Row:
        trained = self._trained(self.engine.whole_model().eval())
        row, samples = self.plan.validation.run(trained, self.ranks, self.watchdog.heartbeat)
        if not isfinite(row["valid/nll"]):
            raise diverged(f"the validation loss at update {step} is not finite")
        self.selection = self.selection.considering(step, "model", row)
        attention_of = Translator(trained).attention if isinstance(trained.task, TranslationTask) else None
        for sink in self.sinks:
            sink.log_samples(step, samples, attention_of, is_last=self._is_last(step))
        trained.model.train()
        return row

    def _validate_average(self, step: int, kind: str, model: Network) -> Row:
        scores, _ = self.plan.validation.run(self._trained(model.eval()), self.ranks, self.watchdog.heartbeat)
        if self.selection.is_beaten_by(scores) and self.ranks.is_main:
            self._best_average = {name: value.cpu() for name, value in model.state_dict().items()}
        self.selection = self.selection.considering(step, kind, scores)
        return {key.replace("valid", f"valid_{kind}", 1): value for key, value in scores.items()}

    # Checkpoints

    def _save(self, step: int, position: Position) -> None:
        plan = self.plan
        folder = self.folder
        train = plan.config.train
        selection = self.selection
        is_last = self._is_last(step)
        path = folder.checkpoint_path(step)
        best_step = selection.best_step
        to_average = selection.averaged_steps(step if is_last else step + 1)

        def after_writing() -> None:
            """Runs on the main rank's checkpoint thread."""
            folder.check_owner()
            if best_step in (None, step):
                folder.published.offer(path, selection)
            folder.prune(train.keep_checkpoints, also_keep={best_step, *to_average, train.cooldown_start or None})
            best_path = None if best_step is None else folder.checkpoint_path(best_step)
            for sink in self.sinks:
                sink.checkpoint_saved(path, best_path, folder.model, is_last)

        progress = Progress(
            step=step,
            cursor=position.cursor,
            bookmark=position.bookmark,
            best=selection.best,
            stale=selection.stale,
            origin=selection.initial,
            skipped=self.health.skipped,
            run_id=plan.record.id,
            digests=plan.record.digests,
            held_out=plan.record.held_out,
        )
        self.writer.wait()  # so that the host never holds two copies of the state
        self.writer.save(
            path,
            config=plan.config,
            progress=progress,
            trained=self._trained(self.engine.model),
            state=self.engine.state_dict(),
            best_average=self._best_average,
            after_writing=after_writing,
        )
        self._best_average = None
