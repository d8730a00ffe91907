"""The model folder: `model.safetensors`, `config.json` and the tokenizer's files. A checkpoint is one too."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Self

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor

from seqloom.config import ModelConfig
from seqloom.data.pairs import LengthStats
from seqloom.data.tokenizers.subword import MODEL_FILE
from seqloom.data.vocabulary import TOKENIZER_FILES, Vocabulary
from seqloom.model.network import Network
from seqloom.tasks import TrainedModel, find_task
from seqloom.utils.errors import NewerFormat, SeqloomError
from seqloom.utils.files import atomically, read_json, reading, write_json

WEIGHTS = "model.safetensors"
CONFIG = "config.json"
FILES = *TOKENIZER_FILES, WEIGHTS, CONFIG


@dataclass(frozen=True)
class StoredModel:
    """An opened model folder. Its weights are read when they are asked for."""

    folder: Path
    task: str
    config: ModelConfig
    max_length: int
    vocabulary: Vocabulary
    length_stats: LengthStats
    columns: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self:
        """`path` is a model folder, or a run folder that has one."""
        folder = _find(path.expanduser())
        fields = read_json(folder / CONFIG)
        vocabulary = Vocabulary.load(folder, fields.get("prefixes", [""]), fields.get("labels", ()))
        with reading(folder / CONFIG, KeyError, TypeError, ValueError):
            _check_sizes(folder, vocabulary, (fields["vocab_size"], fields.get("source_vocab_size")))
            return cls(
                folder=folder,
                task=fields.get("task", "translate"),
                config=ModelConfig(**fields["model"]),
                max_length=fields["max_length"],
                vocabulary=vocabulary,
                length_stats=LengthStats(**fields["seen"]),
                columns=fields.get("columns", {}),
            )

    def weight(self, name: str) -> Tensor:
        return read_weight(self.folder, name)

    def load(self) -> TrainedModel[Any]:
        task = find_task(self.task)(self.config)
        with reading(self.folder / WEIGHTS, SafetensorError, RuntimeError):
            weights = load_weights(self.folder / WEIGHTS)
            model = with_weights(lambda: task.build_model(self.vocabulary, self.max_length), weights)
        return TrainedModel(task, model.eval(), self.vocabulary, self.length_stats, self.columns)


def is_model_folder(folder: Path) -> bool:
    """Whether seqloom wrote the folder's config.json."""
    try:
        read_json(folder / CONFIG)
    except NewerFormat:
        return True
    except (OSError, SeqloomError):
        return False
    return True


def save_model(trained: TrainedModel[Any], weights: dict[str, Tensor], folder: Path) -> list[Path]:
    """Writes a model folder. `weights` stand in for the model's own, which may be sharded or still learning."""
    vocabulary = trained.vocabulary
    save_tensors(weights, folder / WEIGHTS)
    for name, content in vocabulary.files.items():
        (folder / name).write_bytes(content)
    fields = {
        "task": trained.task.name,
        "model": trained.model.config.model_dump(),
        "max_length": trained.model.max_length,
        "vocab_size": vocabulary.size,
        "source_vocab_size": vocabulary.source_size,
        "seen": asdict(trained.length_stats),
        "prefixes": vocabulary.prefixes,
        "labels": vocabulary.labels,
        "columns": trained.columns,
    }
    write_json(folder / CONFIG, fields)
    return [folder / name for name in (WEIGHTS, *vocabulary.files, CONFIG)]


def load_weights(path: Path) -> dict[str, Tensor]:
    """Copies a file's tensors into memory. safetensors maps the file, so a model would change when its file does."""
    return {name: value.clone() for name, value in load_file(path).items()}


def read_weight(folder: Path, name: str) -> Tensor:
    with safe_open(folder / WEIGHTS, "pt") as file:
        return file.get_tensor(name)


def with_weights[N: Network](build: Callable[[], N], weights: Mapping[str, Tensor]) -> N:
    """The model that `build` makes, holding `weights` themselves and never a random set."""
    with torch.device("meta"):
        model = build()
    model.load_state_dict({name: value.float() for name, value in weights.items()}, assign=True)
    return model


def save_tensors(tensors: dict[str, Tensor], path: Path) -> Path:
    with atomically(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            save_file(tensors, scratch, {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from error
        scratch.chmod(mode)  # safetensors ignores the umask, and would lock the user's group out
    return path


def _check_sizes(folder: Path, vocabulary: Vocabulary, expected: tuple[int, int | None]) -> None:
    found = vocabulary.size, vocabulary.source_size
    if found != expected:
        has, needs = (" and ".join(str(size) for size in sizes if size) for sizes in (found, expected))
        raise SeqloomError(f"{folder / MODEL_FILE} has {has or 'no'} tokens, the model {needs}")


def _find(path: Path) -> Path:
    for folder in (path, path / "model"):
        if (folder / CONFIG).is_file() and (folder / WEIGHTS).is_file():
            return folder
    if (path / "model.bin").exists():
        raise SeqloomError(f"{path} is for CTranslate2, and runs there: its README.md shows how")
    cause = "holds no model" if path.exists() else "does not exist"
    raise SeqloomError(
        f"{path} {cause}: name a run folder that has saved, a checkpoint, a model folder, or OWNER/NAME on the hub"
    )
