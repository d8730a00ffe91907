"""The model folder: `model.safetensors`, `tokenizer.model` and `config.json`. A checkpoint is one too."""

from collections.abc import Sequence
from dataclasses import asdict, replace
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from seqloom.config import ModelConfig
from seqloom.data.pairs import Lengths
from seqloom.data.tokenizer import SOURCE_TOKENIZER, TOKENIZER, Vocabulary
from seqloom.errors import SeqloomError
from seqloom.files import atomically, read_json, reading, write_json
from seqloom.inference.translator import Translator
from seqloom.model.transformer import Transformer

WEIGHTS, CONFIG = "model.safetensors", "config.json"
FILES = SOURCE_TOKENIZER, TOKENIZER, WEIGHTS, CONFIG


def save_translator(translator: Translator, weights: dict[str, Tensor], folder: Path) -> list[Path]:
    """`weights` stand in for the model's, which may be sharded or still learning."""
    model, vocabulary = translator.model, translator.vocabulary
    save_tensors(weights, folder / WEIGHTS)
    for name, content in vocabulary.files.items():
        (folder / name).write_bytes(content)
    sizes = dict(zip(("vocab_size", "source_vocab_size"), vocabulary.sizes, strict=True))
    text = {"max_length": model.max_length, "seen": asdict(translator.seen), "prefixes": vocabulary.prefixes}
    write_json(folder / CONFIG, {"model": model.config.model_dump(), **sizes, **text})
    return [folder / name for name in (WEIGHTS, *vocabulary.files, CONFIG)]


def load_ensemble(paths: Sequence[Path], device: str | None = None) -> Translator:
    first, *others = (load_translator(path, device) for path in paths)
    for path, other in zip(paths[1:], others, strict=True):
        if other.vocabulary.files != first.vocabulary.files:
            raise SeqloomError(f"an ensemble needs one vocabulary, but {path} has another than {paths[0]}")
    return replace(first, partners=[other.model for other in others])


def load_translator(path: Path, device: str | None = None) -> Translator:
    folder = _find(path.expanduser())
    config = read_json(folder / CONFIG)
    with reading(folder / CONFIG, KeyError, TypeError, ValueError):
        size, source_size = sizes = config["vocab_size"], config.get("source_vocab_size")
        model = Transformer(ModelConfig(**config["model"]), size, config["max_length"], source_vocab_size=source_size)
        seen = read_seen(folder)
    with reading(folder / WEIGHTS, SafetensorError, RuntimeError):
        model.load_state_dict(load_file(folder / WEIGHTS))
    vocabulary = Vocabulary.load(folder, config.get("prefixes", [""]))
    if vocabulary.sizes != sizes:
        found, wanted = (" and ".join(str(each) for each in both if each) for both in (vocabulary.sizes, sizes))
        raise SeqloomError(f"{folder / TOKENIZER} has {found} pieces, the model {wanted}")
    return Translator(model.to(_device(device)).eval(), vocabulary, seen)


def read_seen(folder: Path) -> Lengths:
    return Lengths(**read_json(folder / CONFIG)["seen"])


def save_tensors(tensors: dict[str, Tensor], path: Path) -> Path:
    with atomically(path) as scratch:
        scratch.touch()
        mode = scratch.stat().st_mode
        try:
            save_file(tensors, scratch)
        except SafetensorError as error:
            raise OSError(f"could not write {path}: {error}") from error
        scratch.chmod(mode)  # safetensors ignores the umask, and would lock the user's group out
    return path


def _find(path: Path) -> Path:
    for folder in (path, path / "model"):
        if (folder / CONFIG).is_file() and (folder / WEIGHTS).is_file():
            return folder
    cause = "holds no model" if path.exists() else "does not exist"
    raise SeqloomError(f"{path} {cause}: name a run folder that has saved, a checkpoint or a model folder")


def _device(name: str | None) -> torch.device:
    try:
        return torch.empty(0, device=name or ("cuda" if torch.cuda.is_available() else "cpu")).device
    except (AssertionError, RuntimeError) as error:
        raise SeqloomError(f"cannot use the device '{name}': {str(error).splitlines()[0]}") from None
