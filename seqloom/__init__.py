"""Train Seq2Seq Transformers and translate with them. Heavy libraries load on first use."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from time import monotonic
from typing import TYPE_CHECKING, Any

from seqloom.utils.errors import SeqloomError

if TYPE_CHECKING:
    from seqloom.config import ConfigSource

__version__ = "0.1.0"
__all__ = ["SeqloomError", "export", "load", "train", "tune_allocator"]


def train(config: ConfigSource, *overrides: str) -> Path:
    """Train or resume a run, and return its folder.

    `config` is a preset's name, a YAML file, a mapping or a `RunConfig`. Overrides are `key=value`.
    """
    start_time = monotonic()

    from seqloom.config import load_config
    from seqloom.tracking.wandb.session import sweep_run_id

    settings = load_config(config, overrides)
    run_id = sweep_run_id()
    if run_id and settings.out.name != run_id:  # a sweep gives every run the same command
        settings = settings.model_copy(update={"out": settings.out / run_id})

    from seqloom.trainer.run import run

    run(settings, start_time)
    return settings.out


def load(path: str | Path | Sequence[str | Path], device: str | None = None, task: str | None = None) -> Any:
    """Open a run folder, a checkpoint, a model folder, a W&B artifact or a Hugging Face model, on the GPU if any.

    It returns a `Translator`, or a `Predictor` for another task. With `task`, a model of any other is refused.
    A list of translation models is an ensemble.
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
    return export(load(model, "cpu", "translate").trained, target, format, quantization, force)


def tune_allocator() -> None:
    """Make this process keep freed memory for reuse, as the `seqloom` command does. It speeds up work on a CPU."""
    from seqloom.utils.allocator import enable_tuning

    enable_tuning()
