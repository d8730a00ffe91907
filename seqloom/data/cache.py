"""The cache's entries: folders named by what they were made from, which runs can share."""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from seqloom.utils.console import say
from seqloom.utils.files import lock, sweep_partials

_VERSION = 4  # raise it when the same text and settings would be prepared differently


def cache_entry(cache: Path, kind: str, *made_from: object) -> Path:
    """The folder for what is made from these inputs."""
    return cache / f"{kind}-{hashlib.sha256(repr((_VERSION, made_from)).encode()).hexdigest()[:20]}"


@contextmanager
def making(last_file: Path) -> Iterator[bool]:
    """Yields whether the caller is to make an entry, which is whole once `last_file` is in it."""
    if last_file.exists():  # so a whole cache may be read-only
        yield False
        return
    folder = last_file.parent
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("a") as file:
        if not lock(file):
            say(f"Waiting for another process to finish {folder}")
            lock(file, wait=True)
        sweep_partials(folder)
        yield not last_file.exists()
