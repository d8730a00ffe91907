"""The training loop."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from math import isfinite
from signal import SIGTERM
from time import perf_counter

from seqloom.config import RunConfig
from seqloom.console import say
from seqloom.data.loader import Update
from seqloom.errors import Interrupted, SeqloomError
from seqloom.inference.folder import save_translator
from seqloom.inference.translator import Translator
from seqloom.trainer.checkpoint import save_checkpoint
from seqloom.trainer.engine import Engine, Outcome, Ranks
from seqloom.trainer.hardware import resolve_hardware
from seqloom.trainer.progress import show_progress
from seqloom.trainer.run_folder import RunFolder
from seqloom.trainer.signals import stop_requests
from seqloom.trainer.start import start_run
from seqloom.trainer.tracking import wandb_log

_MOST_SKIPS_IN_A_ROW = 20  # enough for fp16's loss scale to fall from 65,536 to below 1


def run(config: RunConfig) -> None:
    with ExitStack() as until_done:
        trainer = Trainer(config, until_done)
        if trainer.start.step < config.train.steps:
            trainer.train()
        trainer.ranks.on_main(trainer.finish)


class Trainer:
    def __init__(self, config: RunConfig, until_done: ExitStack) -> None:
        self.config, self.until_done = config, until_done
        self.ranks, self.folder = Ranks(), RunFolder(config)
        hardware = resolve_hardware(config, self.ranks.device)
        self.start = start = self.ranks.on_main(lambda: start_run(self.folder, hardware, until_done))
        self.engine = Engine(self.ranks, config, hardware, len(start.tokenizer))
        self.translator = Translator(self.engine.model, start.tokenizer, start.seen)
        self.reporters: list[Callable[[dict[str, float]], None]] = []
        self.skips = 0  # in a row
        if start.checkpoint:
            start.checkpoint.restore(self.engine)

    def train(self) -> None:
        train, start = self.config.train, self.start
        self.ranks.on_main(self._open_reports)
        tokens, since, save_due = 0, perf_counter(), False
        with stop_requests() as signals, closing(self.engine.updates(start.store, start.cursor)) as updates:
            for step, update in zip(range(start.step + 1, train.steps + 1), updates, strict=False):
                outcome = self.engine.step(step, update, stop=bool(signals))
                self._count_skips(step, outcome)
                tokens += update.tokens

                last = step == train.steps
                validate = last or step % train.eval_every == 0
                if validate or step % train.log_every == 0:
                    self._report(step, update, outcome, tokens / (perf_counter() - since), validate)
                    tokens, since = 0, perf_counter()

                # A routine save waits for a finite update, so that a diverged run replaces nothing good.
                save_due |= step % train.save_every == 0
                if last or outcome.stop or step == train.cooldown_start or (save_due and not outcome.skipped):
                    self.ranks.on_main(partial(self._save, step, update.cursor))
                    save_due = False
                if outcome.stop and not last:
                    raise Interrupted(signals[0] if signals else SIGTERM)

    def finish(self) -> None:
        save_translator(self.translator, self.folder.model)  # a kill may have followed the last checkpoint
        say(f"Trained for {self.config.train.steps:,} updates. The model is in {self.folder.model}")

    def _open_reports(self) -> None:
        say(self.engine.describe())
        self.reporters = [
            self.folder.append_metrics,
            self.until_done.enter_context(wandb_log(self.config, self.start.run_id)),
            self.until_done.enter_context(show_progress(self.start.step, self.config.train.steps)),
        ]

    def _report(self, step: int, update: Update, outcome: Outcome, speed: float, validate: bool) -> None:
        row = {
            "step": step,
            "train/loss": outcome.loss,
            "train/lr": outcome.rate,
            "train/grad_norm": outcome.grad_norm,
            "train/tokens": update.tokens,
            "train/epoch": update.cursor / len(self.start.store),
            "speed/tokens_per_s": speed,
            "run/ranks": self.ranks.count,
            "run/zero_stage": 0,
            "run/accumulation": len(update.batches),
        }
        if validate:
            row |= self.start.validation(self.translator, self.ranks)
        for report in self.reporters:
            report(row)
        if validate and not isfinite(row["valid/nll"]):
            raise _diverged(f"the validation loss at update {step} is not finite")

    def _count_skips(self, step: int, outcome: Outcome) -> None:
        self.skips = self.skips + 1 if outcome.skipped else 0
        if self.skips == _MOST_SKIPS_IN_A_ROW:
            raise _diverged(f"{self.skips} updates in a row, up to {step}, had no finite gradient")
        if self.skips and self.ranks.is_main:
            say(f"Skipped update {step}: its gradient is not finite")

    def _save(self, step: int, cursor: int) -> None:
        path = self.folder.checkpoint_path(step)
        save_checkpoint(path, self.translator, self.engine, step, cursor, self.start.digests)
        save_translator(self.translator, self.folder.model)
        self.folder.prune()


def _diverged(symptom: str) -> SeqloomError:
    return SeqloomError(
        f"training diverged: {symptom}. "
        "Try a lower train.lr in another `out`, with train.from=CHECKPOINT if there is one"
    )
