"""`image`: a label for a picture, from a Vision Transformer (Dosovitskiy et al. 2021).

A picture is read as text, its resized pixels in Base64, so it is fingerprinted, held out and cached as text is.
"""

import io
from base64 import b64decode, b64encode
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from PIL import Image, ImageOps
from torch import Tensor

from seqloom.batch import UNK, Batch, Fill, round_tokens
from seqloom.config import ModelConfig, RunConfig, SearchConfig
from seqloom.config.data import AnyCorpus, Table, TextFiles
from seqloom.data.pairs import Pairs
from seqloom.data.reader import LabelReader
from seqloom.data.sources import Corpus
from seqloom.data.sources.cells import Row, find_column
from seqloom.data.sources.columnar import texts_in
from seqloom.data.vocabulary import Vocabulary
from seqloom.errors import SeqloomError
from seqloom.inference.predictor import chunked
from seqloom.model.linear import Linear
from seqloom.tasks.classify import Classifier, PooledEncoder

_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"  # not EPS, which Pillow would run as a program
_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm"}
_PICTURES_AT_ONCE = 256
_LEFT_BY_SYSTEMS = {"thumbs.db", "desktop.ini", "__macosx"}


class ImageCorpus(Corpus):
    """A folder with a folder for each label, or a data set with an image column."""

    def __init__(self, key: str, name: str, spec: AnyCorpus | None, model: ModelConfig) -> None:
        if isinstance(spec, TextFiles):
            raise SeqloomError(f"{key}: image reads a `path` with a folder for each label, or a `dataset`")
        super().__init__(key, name, spec)
        self.model = model

    def find(self, path: Path) -> list[tuple[Path, ...]]:
        if not path.is_dir():
            raise SeqloomError(f"{self.key}.path: {path} is not a folder, with a folder of images for each label")
        if stray := [file for file in _listed(path) if file.suffix.lower() in _SUFFIXES and file.is_file()]:
            raise SeqloomError(f"{stray[0]} has no label: put it in a folder that is named for one")
        groups = [tuple(files) for folder in _listed(path) if folder.is_dir() and (files := _files_under(folder))]
        if not groups:
            raise SeqloomError(f"{self.key}.path: {path} has no folder of images")
        return groups

    def read_files(self, table: Table, *files: Path) -> Iterator[Row]:
        for number, file in enumerate(files, 1):
            yield number, pixels_of(file, str(file), self.model), file.relative_to(table.path).parts[0]

    def read_tables(self, name: str, tables: Iterable[pa.Table]) -> Iterator[Row]:
        first, (source, target) = 1, (getattr(self.spec, side) for side in ("source", "target"))
        for table in tables:
            column = table.column(find_column(name, "image" if source is None else source, table.column_names))
            labels = texts_in(name, first, table, "label" if target is None else target, numbers=True)
            for number, (cell, label) in enumerate(zip(column.to_pylist(), labels, strict=True), first):
                picture = cell.get("bytes") or cell.get("path") if isinstance(cell, dict) else cell
                yield number, pixels_of(picture, f"{name}, row {number}", self.model), label.strip()
            first += len(table)


class ImageReader(LabelReader):
    text_sides = ()

    @property
    def shape(self) -> ModelConfig:
        assert self.model
        return self.model

    @property
    def identity(self) -> object:
        return super().identity, self.shape.image_size, self.shape.patch_size, self.shape.channels

    def open(self, key: str, name: str, spec: AnyCorpus | None) -> Corpus:
        return ImageCorpus(key, name, spec, self.shape)

    def token_type(self, vocabulary: Vocabulary) -> str:
        return f"u2,({_patch_values(self.shape)},)u1"

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs:
        """A picture's tokens are its patches, row by row, and then its label."""
        size, across = self.shape.patch_size, self.shape.image_size // self.shape.patch_size
        pixels = np.frombuffer(b"".join(map(b64decode, sources.to_pylist())), np.uint8)
        patches = pixels.reshape(len(sources), across, size, across, size * self.shape.channels).swapaxes(2, 3)
        tokens = np.zeros((len(sources), across**2 + 1), self.token_type(vocabulary))
        tokens["f0"], tokens["f1"][:, :-1] = UNK, patches.reshape(tokens["f1"][:, :-1].shape)
        tokens["f0"][:, -1] = [ids[0] if ids else 0 for ids in self.label_ids(vocabulary, targets).to_pylist()]
        return Pairs.of(tokens.ravel(), np.tile([across**2, 1], len(sources)))


class VisionTransformer(PooledEncoder):
    def add_parts(self, vocabulary: Vocabulary) -> None:
        self.patches = Linear(_patch_values(self.config), self.config.d_model)

    def filler(self, fill: Fill = round_tokens) -> Batch:
        batch = super().filler(fill)
        return replace(batch, features=torch.zeros(len(batch.source.ids), self.patches.in_features, dtype=torch.uint8))

    def embed(self, batch: Batch) -> Tensor:
        """[patches, values] in bytes -> [patches, d_model]."""
        assert batch.features is not None
        return self.patches(batch.features / 127.5 - 1).float() / self.encoder.scale


class ImageClassifier(Classifier):
    task = "image"
    reader = ImageReader
    network = VisionTransformer

    @classmethod
    def settle(cls, config: RunConfig) -> RunConfig:
        model = config.model
        if model.image_size % model.patch_size:
            raise SeqloomError(f"model.patch_size ({model.patch_size}) must divide image_size ({model.image_size})")
        if model.channels not in (1, 3):
            raise SeqloomError(f"model.channels: 1 is grey and 3 is colour, not {model.channels}")
        patches = (model.image_size // model.patch_size) ** 2
        return super().settle(config).with_settings("data", max_length=max(2, patches))

    def as_source(self, given: Any) -> str:
        """A file's name, its bytes, a Pillow image, or an array of bytes."""
        name = str(given) if isinstance(given, str | Path) else "an input"
        return "" if name == "" else pixels_of(given, name, self.model.config)

    def inputs_in(self, path: Path) -> Iterable[Any]:
        """The images under a folder, one image, or a list of their names."""
        if path.is_dir():
            return _files_under(path)
        return [path] if path.suffix.lower() in _SUFFIXES else super().inputs_in(path)

    def stream_answers(self, chunks: Iterable[Sequence[Any]], options: SearchConfig) -> Iterator[list[str]]:
        """A chunk's pixels may not fit in memory together."""
        for chunk in chunks:
            yield list(chain.from_iterable(super().stream_answers(chunked(chunk, _PICTURES_AT_ONCE), options)))

    def answers(self, sources: Sequence[str], options: SearchConfig) -> list[str]:
        pictures = pa.array(filter(None, sources), pa.string())
        pairs = ImageReader(self.model.config).encode(self.vocabulary, pictures, pa.repeat("", len(pictures)))
        found = iter(self.label_log_probs(pairs, options.batch_tokens))
        return [source and self.best_labels(next(found))[0] for source in sources]


def pixels_of(picture: Any, name: str, model: ModelConfig) -> str:
    """Upright, on white where it is transparent, and squeezed to a square."""
    try:
        if isinstance(picture, np.ndarray):
            picture = Image.fromarray(picture)
        if isinstance(picture, Image.Image):
            return _resized(picture, model)
        with Image.open(io.BytesIO(picture) if isinstance(picture, bytes) else picture, formats=_FORMATS) as opened:
            return _resized(opened, model)
    except (OSError, ValueError, TypeError, AttributeError, SyntaxError, Image.DecompressionBombError) as error:
        raise SeqloomError(f"{name}: not an image that can be read ({error})") from None


def _resized(image: Image.Image, model: ModelConfig) -> str:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have no known range; give it 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if model.channels == 1 else "RGB")
    return b64encode(image.resize((model.image_size,) * 2, Image.Resampling.BICUBIC).tobytes()).decode()


def _patch_values(model: ModelConfig) -> int:
    return model.patch_size**2 * model.channels


def _listed(folder: Path) -> list[Path]:
    return sorted(
        each for each in folder.iterdir() if each.name[0] != "." and each.name.lower() not in _LEFT_BY_SYSTEMS
    )


def _files_under(folder: Path) -> list[Path]:
    return [file for each in _listed(folder) for file in (_files_under(each) if each.is_dir() else [each])]
