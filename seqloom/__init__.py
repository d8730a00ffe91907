"""Train Seq2Seq Transformers and translate with them. Heavy libraries load on first use."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING

from seqloom.errors import SeqloomError

if TYPE_CHECKING:
    from seqloom.config import ConfigSource
    from seqloom.inference.translator import Translator

__all__ = ["SeqloomError", "load", "train"]


def train(config: ConfigSource, *overrides: str) -> Path:
    """Train or resume a run, and return its folder.

    `config` is a preset's name, a YAML file, a mapping or a `RunConfig`; overrides are `key=value`.
    """
    began = monotonic()

    from seqloom.config import load_config
    from seqloom.tracking.session import sweep_trial

    settings = load_config(config, overrides)
    if (trial := sweep_trial()) and settings.out.name != trial:  # a sweep gives every trial the same command
        settings = settings.model_copy(update={"out": settings.out / trial})

    from seqloom.trainer.loop import run

    run(settings, began)
    return settings.out


def load(path: str | Path | Sequence[str | Path], device: str | None = None) -> Translator:
    """Open a run folder, a checkpoint, a model folder or a W&B artifact, on the GPU if there is one.

    A list of them is an ensemble.
    """
    from seqloom.inference.folder import load_ensemble
    from seqloom.tracking.artifacts import download, is_artifact

    names = [path] if isinstance(path, str | Path) else path
    folders = [download(str(name), Path("artifacts").absolute()) if is_artifact(name) else Path(name) for name in names]
    return load_ensemble(folders, device)
