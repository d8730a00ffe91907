"""One checkpoint: a model folder, with the optimizer's state and a manifest. Nothing in it is per rank."""

import hashlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from safetensors.torch import load_file

from seqloom.config import RunConfig, check
from seqloom.console import say
from seqloom.errors import SeqloomError
from seqloom.files import atomically, read_json, reading, write_json
from seqloom.inference.folder import load_weights, save_tensors, save_translator
from seqloom.inference.translator import Translator
from seqloom.trainer.engine import Engine

MANIFEST, OPTIMIZER = "checkpoint.json", "optimizer.safetensors"


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    step: int
    cursor: int  # the data position: pairs read so far
    config: RunConfig
    digests: dict[str, str]  # of the corpora
    loss_scaler: dict[str, Any]
    files: dict[str, str]  # SHA-256 by name

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise SeqloomError(f"{folder} is not a checkpoint, such as RUN/checkpoints/step-000200")
        manifest = read_json(folder / MANIFEST)
        with reading(folder / MANIFEST, KeyError, TypeError):
            return cls(folder, config=check(RunConfig, manifest.pop("config")), **manifest)

    def verify(self) -> None:
        for name, digest in self.files.items():
            path = self.folder / name
            if not path.is_file() or _sha256(path) != digest:
                raise SeqloomError(f"{path} is damaged or missing")

    def restore(self, engine: Engine) -> None:
        load_weights(engine.model, self.folder)
        saved, state = load_file(self.folder / OPTIMIZER), engine.optimizer.named_state()
        for name in state.keys() & saved.keys():
            state[name].copy_(saved[name])
        if state.keys() - saved.keys() and engine.ranks.is_main:
            say("train.optimizer has changed, so the hidden matrices start with fresh moments")
        if self.loss_scaler:
            engine.scaler.load_state_dict(self.loss_scaler)


def save_checkpoint(
    folder: Path, translator: Translator, engine: Engine, step: int, cursor: int, digests: dict[str, str]
) -> None:
    with atomically(folder) as scratch:
        save_translator(translator, scratch)
        save_tensors(engine.optimizer.named_state(), scratch / OPTIMIZER)
        manifest = {
            "step": step,
            "cursor": cursor,
            "config": engine.config.as_dict(),
            "digests": digests,
            "loss_scaler": engine.scaler.state_dict(),
            "files": {path.name: _sha256(path) for path in sorted(scratch.iterdir())},
        }
        write_json(scratch / MANIFEST, manifest)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
