"""Train Seq2Seq Transformers and translate with them. Heavy libraries load on first use."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from seqloom.errors import SeqloomError

if TYPE_CHECKING:
    from seqloom.config import ConfigSource

__all__ = ["SeqloomError", "export", "load", "train"]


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


def load(path: str | Path | Sequence[str | Path], device: str | None = None, task: str | None = None) -> Any:
    """Open a run folder, a checkpoint, a model folder, a W&B artifact or a Hugging Face model, on the GPU if any.

    It gives a `Translator`, or the `Predictor` of another task. With `task`, any other is refused. A list of
    translators is an ensemble.
    """
    from seqloom import loading

    return loading.load([path] if isinstance(path, str | Path) else path, device, task)


def export(
    model: str | Path, folder: str | Path, format: str, quantization: str = "float32", force: bool = False
) -> float:
    """Write a translator for `hf` or `ctranslate2`. Returns how far its log-probabilities there are from ours."""
    from seqloom.interop.export import export

    target = Path(folder).expanduser().absolute()
    if target.exists() and target.resolve() == Path(model).expanduser().resolve() and force:
        raise SeqloomError(f"{target} is the model that is being exported: export to another folder")
    return export(load(model, "cpu", "translate"), target, format, quantization, force)
