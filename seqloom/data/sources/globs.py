"""The files that a path names: itself, or the shards that match it."""

import glob
import os
import re
from pathlib import Path

from seqloom.utils.errors import SeqloomError


def find_files(key: str, path: Path) -> list[Path]:
    """The files that `path` names. A name that exists is never taken for a pattern, nor is a folder above it."""
    found = [path]
    if not path.exists():
        root = next(folder for folder in path.parents if folder.exists())
        pattern = str(path.relative_to(root))
        for form in (pattern, pattern.replace("[", "[[]")):
            if found := [root / name for name in glob.glob(form, root_dir=root, recursive=True)]:  # noqa: PTH207
                break
        else:
            raise SeqloomError(f"{key}: {path} {'matches no file' if '*' in pattern else 'does not exist'}")
    for file in found:
        if not file.is_file():  # a pipe will not do either, as a corpus is read more than once
            raise SeqloomError(f"{key}: {file} is not a regular file")
    return sorted(found, key=lambda file: _in_natural_order(str(file)))


def pair_files(key: str, source: Path, target: Path) -> list[tuple[Path, Path]]:
    """Pairs source and target shards, by the part of each name that differs from the other shards'."""
    sources = find_files(f"{key}.source", source)
    targets = find_files(f"{key}.target", target)
    ours = _by_own_part(sources)
    theirs = _by_own_part(targets)
    if len(sources) != len(targets):
        raise SeqloomError(f"{key}: {source} matches {len(sources)} files, and {target} matches {len(targets)}")
    for part, file in ours.items():
        if part not in theirs:
            raise SeqloomError(f"{key}: {file} has no partner among {target}; list such files as separate corpora")
    return [(ours[part], theirs[part]) for part in sorted(ours, key=_in_natural_order)]


def _by_own_part(files: list[Path]) -> dict[str, Path]:
    names = [str(file) for file in files]
    start = len(os.path.commonprefix(names))  # noqa: RUF071
    end = len(os.path.commonprefix([name[start:][::-1] for name in names]))  # noqa: RUF071
    return {name[start : len(name) - end]: file for name, file in zip(names, files, strict=True)}


def _in_natural_order(name: str) -> list[str | int]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", name))]
