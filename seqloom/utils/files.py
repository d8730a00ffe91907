"""Writes that a crash cannot leave half done, and versioned JSON."""

import errno
import fcntl
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any
from uuid import uuid4

from seqloom.utils.errors import NewerFormat, SeqloomError

FORMAT = 2


@contextmanager
def atomically(path: Path) -> Iterator[Path]:
    """Yield a scratch path for a file or folder, which becomes `path` once it is whole and on disk."""
    scratch = scratch_for(path)
    try:
        yield scratch
        commit(scratch, path)
    finally:
        delete(scratch)


def scratch_for(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path.with_name(f".{path.name}.{uuid4().hex[:8]}.partial")


def commit(scratch: Path, path: Path) -> None:
    for written in (*scratch.rglob("*"), scratch):
        _flush(written)
    scratch.replace(path)
    _flush(path.parent)


def discard(path: Path) -> None:
    """Delete a folder so that it is never seen half deleted under its own name."""
    delete(path.replace(scratch_for(path)))


def move_folder(folder: Path, to: Path) -> None:
    """Moves a folder. Even between disks, it is whole in one of the two places at every moment."""
    try:
        folder.rename(to)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        with atomically(to) as scratch:
            shutil.copytree(folder, scratch)
        discard(folder)


def lock(file: IO[Any], wait: bool = False) -> bool:
    """Tries to lock `file`, and returns whether it did. Closing the file or ending the process frees the lock."""
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    except OSError as error:
        # Some Lustre and NFS mounts have no locks. A run folder also records its owner, which serves there.
        if error.errno not in (errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP):
            raise SeqloomError(f"cannot lock {file.name}: {error.strerror}") from None
    return True


def sweep_partials(folder: Path) -> None:
    """Delete what killed writers left behind. Only the folder's sole writer may call this."""
    for leftover in list(folder.glob(".*.partial")):
        delete(leftover)


def write_text(path: Path, text: str) -> None:
    with atomically(path) as scratch:
        scratch.write_text(text, encoding="utf-8")


def write_json(path: Path, fields: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": FORMAT, **fields}, indent=2, ensure_ascii=False) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    with reading(path, ValueError):
        fields = json.loads(path.read_bytes())
    version = fields.pop("format", None) if isinstance(fields, dict) else None
    if not isinstance(version, int):
        raise SeqloomError(f"{path} was not written by seqloom")
    if version > FORMAT:
        raise NewerFormat(f"{path} has format {version}, and this release reads {FORMAT}: upgrade seqloom")
    return fields


@contextmanager
def reading(path: Path, *failures: type[Exception]) -> Iterator[None]:
    """Report a parser's `failures` as damage to `path`."""
    try:
        yield
    except failures as error:
        raise SeqloomError(f"{path} is damaged: {error}") from error


def _flush(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def delete(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)
