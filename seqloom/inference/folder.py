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
from seqloom.data.pairs import Lengths
from seqloom.data.vocabulary import TOKENIZER, TOKENIZER_FILES, Vocabulary
from seqloom.errors import SeqloomError
from seqloom.files import atomically, read_json, reading, write_json
from seqloom.inference.predictor import Predictor

WEIGHTS, CONFIG = "model.safetensors", "config.json"
FILES = *TOKENIZER_FILES, WEIGHTS, CONFIG


@dataclass(frozen=True)
class StoredModel:
    """A model folder. Its weights are read when they are asked for."""

    folder: Path
    task: str
    config: ModelConfig
    max_length: int
    vocabulary: Vocabulary
    seen: Lengths
    columns: dict[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self:
        folder = _find(path.expanduser())
        fields = read_json(folder / CONFIG)
        with reading(folder / CONFIG, KeyError, TypeError, ValueError):
            sizes, seen = (fields["vocab_size"], fields.get("source_vocab_size")), Lengths(**fields["seen"])
            model = fields.get("task", "translate"), ModelConfig(**fields["model"]), fields["max_length"]
        vocabulary = Vocabulary.load(folder, fields.get("prefixes", [""]), fields.get("labels", ()))
        if vocabulary.sizes != sizes:
            found, wanted = (" and ".join(str(each) for each in both if each) for both in (vocabulary.sizes, sizes))
            raise SeqloomError(f"{folder / TOKENIZER} has {found or 'no'} pieces, the model {wanted}")
        return cls(folder, *model, vocabulary, seen, fields.get("columns", {}))

    def weight(self, name: str) -> Tensor:
        return read_weight(self.folder, name)

    def load(self, kind: type[Predictor[Any]]) -> Predictor[Any]:
        with reading(self.folder / WEIGHTS, SafetensorError, RuntimeError):
            model = with_weights(
                lambda: kind.build(self.config, self.vocabulary, self.max_length), load_weights(self.folder / WEIGHTS)
            )
        return kind(model.eval(), self.vocabulary, self.seen, self.columns)


def load_weights(path: Path) -> dict[str, Tensor]:
    """Copied into memory. safetensors maps the file, so a model would change when its file is overwritten."""
    return {name: value.clone() for name, value in load_file(path).items()}


def read_weight(folder: Path, name: str) -> Tensor:
    with safe_open(folder / WEIGHTS, "pt") as file:
        return file.get_tensor(name)


def with_weights(build: Callable[[], Any], weights: Mapping[str, Tensor]) -> Any:
    """The model that `build` makes, holding `weights` themselves and never a random set."""
    with torch.device("meta"):
        model = build()
    model.load_state_dict({name: value.float() for name, value in weights.items()}, assign=True)
    return model


def save_model(predictor: Predictor[Any], weights: dict[str, Tensor], folder: Path) -> list[Path]:
    """`weights` stand in for the model's, which may be sharded or still learning."""
    model, vocabulary = predictor.model, predictor.vocabulary
    save_tensors(weights, folder / WEIGHTS)
    for name, content in vocabulary.files.items():
        (folder / name).write_bytes(content)
    fields = {"task": predictor.task, "model": model.config.model_dump(), "max_length": model.max_length}
    fields |= zip(("vocab_size", "source_vocab_size"), vocabulary.sizes, strict=True)
    fields |= {"seen": asdict(predictor.seen), "prefixes": vocabulary.prefixes, "labels": vocabulary.labels}
    write_json(folder / CONFIG, fields | {"columns": predictor.columns})
    return [folder / name for name in (WEIGHTS, *vocabulary.files, CONFIG)]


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
