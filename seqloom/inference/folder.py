"""The model folder: `model.safetensors`, `tokenizer.model` and `config.json`. A checkpoint is one too."""

from dataclasses import asdict
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from seqloom.config import ModelConfig
from seqloom.data.store import Lengths
from seqloom.data.tokenizer import Tokenizer
from seqloom.errors import SeqloomError
from seqloom.files import atomically, read_json, reading, write_json
from seqloom.inference.translator import Translator
from seqloom.model.transformer import Transformer

FILES = WEIGHTS, TOKENIZER, CONFIG = "model.safetensors", "tokenizer.model", "config.json"


def save_translator(translator: Translator, weights: dict[str, Tensor], folder: Path) -> list[Path]:
    """`weights` stand in for the model's, which may be sharded or still learning."""
    model = translator.model
    save_tensors(weights, folder / WEIGHTS)
    (folder / TOKENIZER).write_bytes(translator.tokenizer.proto)
    shape = {"model": model.config.model_dump(), "vocab_size": model.vocab_size, "max_length": model.max_length}
    write_json(folder / CONFIG, shape | {"seen": asdict(translator.seen)})
    return [folder / name for name in FILES]


def load_translator(path: Path, device: str | None = None) -> Translator:
    folder = _find(path.expanduser())
    config = read_json(folder / CONFIG)
    with reading(folder / CONFIG, KeyError, TypeError, ValueError):
        model = Transformer(ModelConfig(**config["model"]), config["vocab_size"], config["max_length"])
        seen = read_seen(folder)
    with reading(folder / WEIGHTS, SafetensorError, RuntimeError):
        model.load_state_dict(load_file(folder / WEIGHTS))
    tokenizer = Tokenizer.load(folder / TOKENIZER)
    if len(tokenizer) != model.vocab_size:
        raise SeqloomError(f"{folder / TOKENIZER} has {len(tokenizer)} pieces, the model {model.vocab_size}")
    return Translator(model.to(_device(device)).eval(), tokenizer, seen)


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
