"""Opens a model by any of its names."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from seqloom.config.kinds import is_hub_name
from seqloom.device import inference_device
from seqloom.errors import SeqloomError
from seqloom.inference.folder import StoredModel
from seqloom.inference.predictor import Predictor, wrong_task
from seqloom.inference.translator import Translator
from seqloom.interop import pretrained
from seqloom.tasks import find_task
from seqloom.tracking import artifacts


def load(names: Sequence[str | Path], device: str | None, task: str | None) -> Predictor[Any]:
    """Several are an ensemble."""
    if not names:
        raise SeqloomError("name at least one model")
    place, task = _device(device), "translate" if len(names) > 1 else task
    first, *others = found = [load_one(name, Path("artifacts").absolute()) for name in names]
    for name, each in zip(names, found, strict=True):
        if task and each.task != task:
            raise wrong_task(str(name), each.task, task)
        if each.vocabulary.files != first.vocabulary.files:
            raise SeqloomError(f"an ensemble needs one vocabulary, but {name} has another than {names[0]}")
        each.model.to(place)
    return replace(first, partners=[each.model for each in others]) if isinstance(first, Translator) else first


def load_one(name: str | Path, downloads: Path) -> Predictor[Any]:
    """On the CPU. An artifact is fetched into `downloads`."""
    if artifacts.is_artifact(name):
        folder = artifacts.download(str(name), downloads)
    else:
        folder = pretrained.download(str(name)) if is_hub_name(name) else Path(name).expanduser()
    if pretrained.is_pretrained(folder):
        return pretrained.load_pretrained(folder, str(name))
    stored = StoredModel.open(folder)
    return stored.load(find_task(stored.task))


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or inference_device()).device
    except (AssertionError, RuntimeError) as error:
        raise SeqloomError(f"cannot use the device '{name}': {str(error).splitlines()[0]}") from None
