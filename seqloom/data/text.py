"""The one place where bytes become text and lines."""

import bz2
import codecs
import gzip
import lzma
import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import chain, zip_longest
from pathlib import Path
from typing import Any

from seqloom.utils.errors import SeqloomError

MAX_LINE_BYTES = 2**20
_BLOCK_BYTES = 2**18


def _open_zstd(path: Path, mode: str = "rb") -> Any:
    import pyarrow

    return (pyarrow.input_stream if mode == "rb" else pyarrow.output_stream)(path, compression="zstd")


COMPRESSIONS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".xz": lzma.open,
    ".bz2": bz2.open,
    ".zst": _open_zstd,
    ".zstd": _open_zstd,
}


def read_lines(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """Lines without white space at their ends."""
    return map(str.strip, split_lines(read_text(path, encoding), str(path)))


def read_parallel(source: Path, target: Path, encoding: str = "utf-8") -> Iterator[tuple[int, str, str]]:
    """Each line's number and its text in both files."""
    lines = enumerate(zip_longest(read_lines(source, encoding), read_lines(target, encoding)), 1)
    extra_lines = [0, 0]  # that each file has after the other's end
    uneven = False
    number = 0
    for last, (one, other) in lines:
        if one is not None and other is not None:
            number = last
            yield number, one, other
        else:
            extra_lines[1 if one is None else 0] += 1
            uneven |= bool(one or other)  # blank lines at one file's end misalign nothing
    if uneven:
        sources, targets = (number + more for more in extra_lines)
        raise SeqloomError(f"the line counts differ: {source} has {sources} and {target} has {targets}")
    if not number:
        raise SeqloomError(f"{source} and {target} are empty")


def read_text(path: Path, encoding: str = "utf-8") -> Iterator[str]:
    """A file's text, in blocks."""
    with open_bytes(path, "rb") as stream:
        yield from decode(stream, str(path), encoding)


def open_bytes(path: Path, mode: str) -> Any:
    """Opens a file, through the compression that its name shows."""
    return COMPRESSIONS.get(path.suffix.lower(), open)(path, mode)


def decode(stream: Any, name: str, encoding: str = "utf-8") -> Iterator[str]:
    """Blocks of text, as soon as their bytes arrive."""
    decoder = codecs.getincrementaldecoder(encoding)()
    line = 1
    while True:
        try:
            raw = stream.read1(_BLOCK_BYTES)
            text = decoder.decode(raw, final=not raw)
        except UnicodeError as error:
            if isinstance(error, UnicodeDecodeError):
                line += error.object[: error.start].decode(encoding, "replace").count("\n")
            raise SeqloomError(
                f"{name}, line {line}: not {encoding.upper()} ({getattr(error, 'reason', error)}); "
                "save it as UTF-8, or set a corpus's `encoding`"
            ) from None
        except (EOFError, OSError, lzma.LZMAError, zlib.error) as error:
            raise SeqloomError(f"{name}, line {line}: the file is truncated or damaged ({error})") from None
        if (nul := text.find("\0")) >= 0:  # UTF-16 without a BOM often decodes as UTF-8
            line += text.count("\n", 0, nul)
            raise SeqloomError(f"{name}, line {line}: holds a NUL byte; save it as UTF-8, or set a corpus's `encoding`")
        line += text.count("\n")
        yield text
        if not raw:
            return


def split_lines(blocks: Iterable[str], name: str) -> Iterator[str]:
    """Splits text into lines. Only LF ends one: real corpora have CR, U+0085 and U+2028 inside sentences."""
    return chain.from_iterable(line_blocks(blocks, name))


def line_blocks(blocks: Iterable[str], name: str) -> Iterator[list[str]]:
    """The whole lines of each block."""
    rest = ""
    number = 1
    for block in chain(blocks, [None]):
        text = rest + (block or "")
        *lines, rest = text.split("\n")
        first = lines[0] if lines else rest  # only a line that spans blocks can be too long
        too_long = len(first) > MAX_LINE_BYTES // 4 and len(first.encode()) >= MAX_LINE_BYTES
        if number == 1 and not lines and (too_long or block is None) and rest.strip().count("\r") > 1:
            raise SeqloomError(f"{name}, line 1: lines end with CR alone; save it with LF or CRLF")
        if too_long:
            raise SeqloomError(f"{name}, line {number}: longer than 1 MB; is it one sentence to a line?")
        if block is None and rest:
            lines.append(rest)
        number += len(lines)
        # On any line, as files joined with `cat` keep their BOMs.
        yield [line.removeprefix("\ufeff") for line in lines] if "\ufeff" in text else lines
