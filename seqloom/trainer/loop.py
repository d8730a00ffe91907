"""The training loop."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from dataclasses import asdict, replace
from functools import partial
from math import isfinite
from time import perf_counter

from seqloom.config import RunConfig
from seqloom.console import say
from seqloom.data.loader import Update
from seqloom.data.plan import Position
from seqloom.errors import Interrupted, SeqloomError
from seqloom.inference.translator import Translator
from seqloom.trainer.checkpoint import CheckpointWriter
from seqloom.trainer.engine import Engine, Hardware, Outcome, Ranks, resolve_hardware
from seqloom.trainer.progress import show_progress
from seqloom.trainer.run_folder import RunFolder
from seqloom.trainer.signals import StopRequests, Watchdog
from seqloom.trainer.start import Start, start_run
from seqloom.trainer.tracking import wandb_log

_MOST_SKIPS_IN_A_ROW = 20  # enough for fp16's loss scale to fall from 65,536 to below 1


def run(config: RunConfig) -> None:
    ranks, folder = Ranks(config.hardware.hang_minutes), RunFolder(config)
    with ranks.together(), ExitStack() as until_done:
        hardware = resolve_hardware(config, ranks)
        start = ranks.on_main(lambda: start_run(folder, hardware, ranks, until_done))
        if start.step < config.train.steps:
            Trainer(folder, ranks, hardware, start, until_done).train()
        ranks.on_main(lambda: say(f"Trained for {config.train.steps:,} updates. The model is in {folder.model}"))


class Trainer:
    def __init__(
        self, folder: RunFolder, ranks: Ranks, hardware: Hardware, start: Start, until_done: ExitStack
    ) -> None:
        self.config, self.folder, self.ranks, self.start = start.config, folder, ranks, start
        self.watchdog = until_done.enter_context(Watchdog(hardware.settings.hang_minutes))
        weights = start.checkpoint.weight if start.checkpoint else None
        self.engine = Engine(ranks, self.config, hardware, start.vocabulary.sizes, until_done, weights)
        if start.checkpoint:
            start.checkpoint.restore_optimizer(self.engine)
        self.translator = Translator(self.engine.model, start.vocabulary, start.seen)
        self.writer = CheckpointWriter(self.engine, self.translator, start.digests, until_done)
        self.reporters: list[Callable[[dict[str, float]], None]] = []
        self.best, self.skips = start.best, 0

    def train(self) -> None:
        with StopRequests() as stop:
            with ExitStack() as reports, closing(self.engine.updates(self.start.data, self.start.position)) as updates:
                self.ranks.on_main(partial(self._open_reports, reports))
                finished = self._loop(updates, stop)
                self.writer.wait()
            self.ranks.gather(None)  # a launcher kills the other ranks when the first one exits
        if not finished:
            raise Interrupted(stop.signal_number)

    def _loop(self, updates: Iterator[Update], stop: StopRequests) -> bool:
        train = self.config.train
        tokens, since, save_due = 0, perf_counter(), False
        for step, update in zip(range(self.start.step + 1, train.steps + 1), updates, strict=False):
            self.watchdog.beat()
            self.writer.check()
            outcome = self.engine.step(step, update, stop=bool(stop))
            self._count_skips(step, outcome)
            tokens += update.tokens

            last = step == train.steps
            validate = last or step % train.eval_every == 0
            if validate or step % train.log_every == 0:
                self._report(step, update, outcome, tokens / (perf_counter() - since), validate)
                tokens, since = 0, perf_counter()

            # A routine save waits for a finite update, so that a diverged run replaces nothing good.
            save_due |= step % train.save_every == 0
            if last or outcome.stop or step in self._kept_steps() or (save_due and not outcome.skipped):
                self._save(step, update.position)
                save_due = False
            if outcome.stop and not last:
                return False
        return True

    def _open_reports(self, until: ExitStack) -> None:
        say(f"Model: {sum(shard.shape.numel() for shard in self.engine.strategy.shards):,} parameters")
        self.reporters = [
            self.folder.append_metrics,
            until.enter_context(wandb_log(self.config, self.start.run_id)),
            until.enter_context(show_progress(self.start.step, self.config.train.steps)),
        ]

    def _report(self, step: int, update: Update, outcome: Outcome, speed: float, validate: bool) -> None:
        row = {
            "step": step,
            "train/loss": outcome.loss,
            "train/lr": outcome.rate,
            "train/grad_norm": outcome.grad_norm,
            "train/tokens": update.tokens,
            **self.start.data.progress(update.position),
            "speed/tokens_per_s": speed,
            "run/ranks": self.ranks.count,
            "run/zero_stage": self.engine.strategy.zero_stage,
            "run/accumulation": len(update.batches),
        }
        scores = self._validate(step) if validate else {}
        for report in self.reporters:
            report(row | scores)

    def _validate(self, step: int) -> dict[str, float]:
        translator = replace(self.translator, model=self.engine.whole_model())
        scores = self.start.validation(translator, self.ranks, self.watchdog.beat)
        if not isfinite(scores["valid/nll"]):
            raise _diverged(f"the validation loss at update {step} is not finite")
        if not self.best or _merit(scores) > _merit(self.best):
            self.best = {"step": step, **scores}
        return scores

    def _count_skips(self, step: int, outcome: Outcome) -> None:
        self.skips = self.skips + 1 if outcome.skipped else 0
        if self.skips == _MOST_SKIPS_IN_A_ROW:
            raise _diverged(f"{self.skips} updates in a row, up to {step}, had no finite gradient")
        if self.skips and self.ranks.is_main:
            say(f"Skipped update {step}: its gradient is not finite")

    def _kept_steps(self) -> set[float]:
        """The best, and the last before the cool-down, from which a longer run goes on."""
        return {self.config.train.cooldown_start, self.best["step"] if self.best else 0}

    def _save(self, step: int, position: Position) -> None:
        state = {"step": step, **asdict(position), "best": self.best}
        then = partial(self.folder.publish, step, self._kept_steps())
        self.writer.save(self.folder.checkpoint_path(step), state, then)


def _merit(scores: dict[str, float]) -> tuple[float, float]:
    return scores["valid/bleu"], -scores["valid/nll"]


def _diverged(symptom: str) -> SeqloomError:
    return SeqloomError(
        f"training diverged: {symptom}. "
        "Try a lower train.lr in another `out`, with train.from=CHECKPOINT if there is one"
    )
