"""One checkpoint: a model folder, the optimizer's tensors and a manifest. Any number of ranks can resume from it."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, fields
from pathlib import Path
from typing import Any, Self

from safetensors import safe_open
from torch import Tensor

from seqloom.config import RunConfig, stored_config
from seqloom.inference.model_folder import read_weight
from seqloom.utils.errors import SeqloomError
from seqloom.utils.files import read_json, reading, write_json

MANIFEST = "checkpoint.json"
BEST_WEIGHTS = "best.safetensors"  # an average that validated better than the weights themselves
OPTIMIZER_FILES = "optimizer-"  # begins the name of each rank's file


@dataclass(frozen=True, kw_only=True)
class Progress:
    """Where a run stands. The names are keys of the manifest, and those with a default are not in every format."""

    step: int
    cursor: int  # pairs read so far
    best: dict[str, Any] | None  # the step and scores of the best validation so far
    digests: dict[str, str]  # of the corpora
    bookmark: dict[str, Any] | None = None  # of a stream
    stale: int = 0  # validations since the best
    skipped: int = 0  # updates
    run_id: str | None = None
    origin: dict[str, Any] | None = None  # the scores of `model.init`
    held_out: str | None = None  # `HeldOut.record`


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    folder: Path
    config: RunConfig
    progress: Progress
    engine_scalars: dict[str, Any]  # `EngineState.scalars`
    files: dict[str, str]  # SHA-256 by name

    @classmethod
    def open(cls, folder: Path) -> Self:
        if not (folder / MANIFEST).is_file():
            raise SeqloomError(f"{folder} is not a checkpoint, such as RUN/checkpoints/step-000200")
        manifest = read_json(folder / MANIFEST)
        with reading(folder / MANIFEST, KeyError, TypeError):
            if manifest.pop("digest") != _manifest_digest(manifest):
                raise SeqloomError(f"{folder / MANIFEST} is damaged")
            config = stored_config(manifest.pop("config"))
            files = manifest.pop("files")
            progress = {each.name: manifest.pop(each.name) for each in fields(Progress) if each.name in manifest}
            return cls(
                folder=folder, config=config, progress=Progress(**progress), engine_scalars=manifest, files=files
            )

    def write_manifest(self) -> None:
        manifest = asdict(self.progress) | self.engine_scalars | {"config": self.config.as_dict(), "files": self.files}
        write_json(self.folder / MANIFEST, manifest | {"digest": _manifest_digest(manifest)})

    @property
    def step(self) -> int:
        return self.progress.step

    def verify(self) -> None:
        for name, digest in self.files.items():
            path = self.folder / name
            if not path.is_file() or sha256_of(path) != digest:
                raise SeqloomError(f"{path} is damaged or missing")

    def weight(self, name: str) -> Tensor:
        return read_weight(self.folder, name)

    def optimizer_tensors(self) -> Iterator[tuple[str, "_TensorOnDisk"]]:
        """The tensors of all the ranks that saved. Each is valid until the next."""
        for name in self.files:
            if name.startswith(OPTIMIZER_FILES):
                with safe_open(self.folder / name, "pt") as file:
                    for key in file.keys():  # noqa: SIM118
                        yield key, _TensorOnDisk(file.get_slice(key))


@dataclass(frozen=True)
class _TensorOnDisk:
    """A flat tensor of which only the slices that are asked for are read."""

    stored: Any

    def __len__(self) -> int:
        return self.stored.get_shape()[0]

    def __getitem__(self, part: slice) -> Tensor:
        return self.stored[part]


def sha256_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _manifest_digest(manifest: dict[str, Any]) -> str:
    return hashlib.sha256(json.dumps(manifest, sort_keys=True).encode()).hexdigest()
