"""Train Seq2Seq Transformers and translate with them. Heavy libraries load on first use."""

from __future__ import annotations

from pathlib import Path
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
    from seqloom.config import load_config

    settings = load_config(config, overrides)

    from seqloom.trainer.loop import run

    run(settings)
    return settings.out


def load(path: str | Path, device: str | None = None) -> Translator:
    """Open a run folder, a checkpoint or a model folder, on the GPU if there is one."""
    from seqloom.inference.folder import load_translator

    return load_translator(Path(path), device)
