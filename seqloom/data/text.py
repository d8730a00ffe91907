"""The one place where bytes become lines."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from seqloom.errors import SeqloomError

MAX_LINE_BYTES = 2**20


def read_lines(path: Path) -> Iterator[str]:
    with path.open("rb") as stream:
        yield from lines_of(stream, str(path))


def lines_of(stream: BinaryIO, name: str) -> Iterator[str]:
    """UTF-8 lines, without white space at their ends.

    Only LF ends a line: real corpora have CR, U+0085 and U+2028 inside sentences.
    """
    for number, raw in enumerate(iter(partial(stream.readline, MAX_LINE_BYTES + 1), b""), 1):
        if number == 1 and not raw.endswith(b"\n") and raw.strip().count(b"\r") > 1:
            raise SeqloomError(f"{name}, line 1: lines end with CR alone; save it with LF or CRLF")
        if len(raw) > MAX_LINE_BYTES:
            raise SeqloomError(f"{name}, line {number}: longer than 1 MB; is it one sentence to a line?")
        try:
            line = raw.decode()
        except UnicodeDecodeError as error:
            raise SeqloomError(f"{name}, line {number}: not UTF-8 ({error.reason}); save it as UTF-8") from None
        if "\0" in line:  # UTF-16 without a BOM often decodes as UTF-8
            raise SeqloomError(f"{name}, line {number}: holds a NUL byte; save it as UTF-8 text")
        yield line.removeprefix("\ufeff").strip()  # on any line, as files joined with `cat` keep their BOMs
