"""Corpora of images. An example's source is the bytes of its resized pixels."""

import io
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from PIL import Image, ImageOps

from seqloom.config.data import AnyCorpus, Table, TextFiles
from seqloom.data.sources.cells import Row, find_column
from seqloom.data.sources.columnar import texts_in
from seqloom.data.sources.corpus import Corpus
from seqloom.utils.errors import SeqloomError

IMAGE_SUFFIXES = {".jpg", ".jpeg", ".png", ".webp", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm", ".pbm"}

_FORMATS = "JPEG", "PNG", "WEBP", "BMP", "GIF", "TIFF", "PPM"  # not EPS, which Pillow would run as a program
_SYSTEM_FILES = {"thumbs.db", "desktop.ini", "__macosx"}


class ImageCorpus(Corpus):
    """A folder with a folder for each label, or a data set with an image column."""

    def __init__(self, key: str, name: str, spec: AnyCorpus | None, size: int, channels: int) -> None:
        if isinstance(spec, TextFiles):
            raise SeqloomError(f"{key}: image reads a `path` with a folder for each label, or a `dataset`")
        super().__init__(key, name, spec)
        self.size = size
        self.channels = channels

    def find(self, path: Path) -> list[tuple[Path, ...]]:
        if not path.is_dir():
            raise SeqloomError(f"{self.key}.path: {path} is not a folder, with a folder of images for each label")
        if stray := [file for file in _entries(path) if file.suffix.lower() in IMAGE_SUFFIXES and file.is_file()]:
            raise SeqloomError(f"{stray[0]} has no label: put it in a folder that is named for one")
        groups = [tuple(files) for folder in _entries(path) if folder.is_dir() and (files := files_under(folder))]
        if not groups:
            raise SeqloomError(f"{self.key}.path: {path} has no folder of images")
        return groups

    def read_files(self, table: Table, *files: Path) -> Iterator[Row]:
        for number, file in enumerate(files, 1):
            label = file.relative_to(table.path).parts[0]
            yield number, read_pixels(file, str(file), self.size, self.channels), label

    def read_tables(self, name: str, tables: Iterable[pa.Table]) -> Iterator[Row]:
        source, target = self.given_sides
        first = 1
        for table in tables:
            images = table.column(find_column(name, "image" if source is None else source, table.column_names))
            labels = texts_in(name, first, table, "label" if target is None else target, allow_numbers=True)
            for number, (cell, label) in enumerate(zip(images.to_pylist(), labels, strict=True), first):
                image = (cell.get("bytes") or cell.get("path")) if isinstance(cell, dict) else cell
                yield number, read_pixels(image, f"{name}, row {number}", self.size, self.channels), label.strip()
            first += len(table)


def read_pixels(image: Any, name: str, size: int, channels: int) -> bytes:
    """An image's pixels: upright, on white where it is transparent, and squeezed to a square.

    `image` is a file's name, its bytes, a Pillow image, or an array of bytes.
    """
    try:
        if isinstance(image, np.ndarray):
            image = Image.fromarray(image)
        if isinstance(image, Image.Image):
            return _resized(image, size, channels)
        with Image.open(io.BytesIO(image) if isinstance(image, bytes) else image, formats=_FORMATS) as opened:
            return _resized(opened, size, channels)
    except (OSError, ValueError, TypeError, AttributeError, SyntaxError, Image.DecompressionBombError) as error:
        raise SeqloomError(f"{name}: not an image that can be read ({error})") from None


def files_under(folder: Path) -> list[Path]:
    return [file for entry in _entries(folder) for file in (files_under(entry) if entry.is_dir() else [entry])]


def _resized(image: Image.Image, size: int, channels: int) -> bytes:
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I;16"):  # Pillow would clip it to white
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.mode in ("I", "F"):
        raise ValueError("its pixels have no known range; give it 8 or 16 bits")
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("L" if channels == 1 else "RGB")
    return image.resize((size, size), Image.Resampling.BICUBIC).tobytes()


def _entries(folder: Path) -> list[Path]:
    """A folder's entries, without hidden ones and those that operating systems leave."""
    return sorted(each for each in folder.iterdir() if each.name[0] != "." and each.name.lower() not in _SYSTEM_FILES)
