"""One checkpoint: a model folder, the optimizer's state and a manifest. Any layout can resume from it."""

import hashlib
import json
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open
from torch import Tensor

from seqloom.config import RunConfig, stored_config
from seqloom.console import say
from seqloom.errors import SeqloomError
from seqloom.files import commit, delete, read_json, reading, scratch_for, write_json
from seqloom.inference.folder import save_model, save_tensors
from seqloom.inference.predictor import Predictor
from seqloom.trainer.engine import Engine
from seqloom.trainer.engine.update import LossScale

MANIFEST = "checkpoint.json"
BEST_WEIGHTS = "best.safetensors"  # an average that validated better than the weights themselves


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    cursor: int  # pairs read so far
    best: dict[str, Any] | None  # the step and scores of the best validation so far
    config: RunConfig
    digests: dict[str, str]  # of the corpora
    adam_steps: dict[str, int]
    loss_scale: dict[str, Any] | None
    files: dict[str, str]  # SHA-256 by name
    bookmark: dict[str, Any] | None = None  # of a stream
    stale: int = 0  # validations since the best
    skipped: int = 0  # updates
    run_id: str | None = None
    origin: dict[str, Any] | None = None  # the scores of `model.init`
    held_out: str | None = None  # `HeldOut.record`

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise SeqloomError(f"{folder} is not a checkpoint, such as RUN/checkpoints/step-000200")
        manifest = read_json(folder / MANIFEST)
        with reading(folder / MANIFEST, KeyError, TypeError):
            if manifest.pop("digest") != _manifest_digest(manifest):
                raise SeqloomError(f"{folder / MANIFEST} is damaged")
            return cls(folder, config=stored_config(manifest.pop("config")), **manifest)

    def verify(self) -> None:
        for name, digest in self.files.items():
            path = self.folder / name
            if not path.is_file() or _sha256(path) != digest:
                raise SeqloomError(f"{path} is damaged or missing")

    def restore_optimizer(self, engine: Engine) -> None:
        """Each rank reads just the stretches that overlap its shards, however the saving ranks cut them."""
        optimizer = engine.optimizer
        wanted: dict[str, tuple[int, Tensor]] = {}
        for shard, moments in optimizer.state.items():
            wanted |= {f"{shard.name}/{moment}": (shard.start, values.view(-1)) for moment, values in moments.items()}
        for name in filter(lambda name: name.startswith("optimizer-"), self.files):
            with safe_open(self.folder / name, "pt") as file:
                for key in file.keys():  # noqa: SIM118
                    moment, _, saved_start = key.rpartition("/")
                    if moment in wanted:
                        _copy_overlap(file.get_slice(key), int(saved_start), *wanted[moment])
        for name, steps in optimizer.steps.items():
            steps.fill_(self.adam_steps.get(name, 0))
        if engine.loss_scale and self.loss_scale:
            engine.loss_scale = LossScale(**self.loss_scale)
        if engine.config.train.optimizer != self.config.train.optimizer and engine.ranks.is_main:
            say("train.optimizer has changed, so the hidden matrices start with fresh moments")


class CheckpointWriter:
    """Copies the state to the host, and writes it on another thread while training goes on."""

    def __init__(
        self, engine: Engine, predictor: Predictor[Any], digests: dict[str, str], until_done: ExitStack
    ) -> None:
        self.engine, self.predictor, self.digests = engine, predictor, digests
        self._channel = engine.ranks.new_channel()
        self._thread = until_done.enter_context(ThreadPoolExecutor(1, thread_name_prefix="checkpoint"))
        self._writing: Future[None] | None = None

    def save(
        self, folder: Path, position: dict[str, Any], best: dict[str, Tensor] | None, then: Callable[[], None]
    ) -> None:
        """All ranks call this. The main one gives `best`, on the host, and runs `then` once the checkpoint is whole."""
        self.wait()
        engine, is_main = self.engine, self._channel.is_main
        weights = {name: _to_host(value) for name, value in engine.strategy.weights() if is_main}
        moments = {
            f"{shard.name}/{moment}/{shard.start}": _to_host(values).view(-1)
            for shard, state in engine.optimizer.state.items()
            for moment, values in state.items()
            if shard.size and (is_main or engine.strategy.zero_stage)
        }
        others = {f"optimizer-{self._channel.rank:05d}.safetensors": moments}
        others[BEST_WEIGHTS] = best or {}
        manifest = position | {
            "config": engine.config.as_dict(),
            "digests": self.digests,
            "adam_steps": {name: int(steps) for name, steps in engine.optimizer.steps.items()},
            "loss_scale": asdict(engine.loss_scale) if engine.loss_scale else None,
        }
        self._writing = self._thread.submit(
            self._write, folder, replace(self.predictor), weights, others, manifest, then
        )

    def check(self) -> None:
        """Raise the error of a write that has failed."""
        if self._writing and self._writing.done():
            self.wait()

    def wait(self) -> None:
        if self._writing:
            writing, self._writing = self._writing, None
            writing.result()

    def _write(
        self,
        folder: Path,
        predictor: Predictor[Any],
        weights: dict[str, Tensor],
        others: dict[str, dict[str, Tensor]],
        manifest: dict[str, Any],
        then: Callable[[], None],
    ) -> None:
        channel = self._channel
        scratch = channel.on_main(partial(scratch_for, folder))

        def write_share() -> dict[str, str]:
            paths = save_model(predictor, weights, scratch) if channel.is_main else []
            paths += [save_tensors(tensors, scratch / name) for name, tensors in others.items() if tensors]
            return {path.name: _sha256(path) for path in paths}

        def finish(shares: list[dict[str, str]]) -> None:
            manifest["files"] = {name: digest for share in shares for name, digest in share.items()}
            write_json(scratch / MANIFEST, manifest | {"digest": _manifest_digest(manifest)})
            commit(scratch, folder)
            then()

        try:
            channel.on_main(partial(finish, channel.on_each(write_share)))
        finally:
            if channel.is_main:
                delete(scratch)


def _copy_overlap(saved: Any, saved_start: int, start: int, values: Tensor) -> None:
    first, last = max(saved_start, start), min(saved_start + saved.get_shape()[0], start + len(values))
    if first < last:
        values[first - start : last - start] = saved[first - saved_start : last - saved_start]


def _to_host(tensor: Tensor) -> Tensor:
    return tensor.to("cpu", copy=True)


def _manifest_digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
