"""Opens a model by any of its names: a folder, a W&B artifact, or a name on the Hugging Face hub."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from seqloom.config.types import is_hub_name
from seqloom.device import inference_device
from seqloom.inference.model_folder import StoredModel
from seqloom.inference.predictor import Predictor, wrong_task
from seqloom.inference.translator import Translator
from seqloom.interop import pretrained
from seqloom.tasks import TrainedModel, TranslationTask
from seqloom.tracking.wandb import artifacts
from seqloom.utils.errors import SeqloomError


def load(names: Sequence[str | Path], device: str | None, task: str | None) -> Predictor[Any]:
    """Loads one model, or several translation models as an ensemble."""
    if not names:
        raise SeqloomError("name at least one model")
    if len(names) > 1:
        task = TranslationTask.name
    on_device = _device(device)
    members = [load_trained(name, Path("artifacts").absolute()) for name in names]
    first = members[0]
    for name, member in zip(names, members, strict=True):
        if task and member.task.name != task:
            raise wrong_task(str(name), member.task.name, task)
        if member.vocabulary.files != first.vocabulary.files:
            raise SeqloomError(f"an ensemble needs one vocabulary, but {name} has another than {names[0]}")
        member.model.to(on_device)
    if isinstance(first.task, TranslationTask):
        return Translator(replace(first, ensemble=[member.model for member in members[1:]]))
    return Predictor(first)


def load_trained(name: str | Path, downloads: Path) -> TrainedModel[Any]:
    """Loads one model on the CPU. An artifact is fetched into `downloads`."""
    if artifacts.is_artifact(name):
        folder = artifacts.download(str(name), downloads)
    elif is_hub_name(name):
        folder = pretrained.download(str(name))
    else:
        folder = Path(name).expanduser()
    if pretrained.is_pretrained(folder):
        return pretrained.load_pretrained(folder, str(name))
    return StoredModel.open(folder).load()


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or inference_device()).device
    except (AssertionError, RuntimeError) as error:
        raise SeqloomError(f"cannot use the device '{name}': {str(error).splitlines()[0]}") from None
