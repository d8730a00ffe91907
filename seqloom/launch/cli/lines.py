"""The input and output of commands that answer line by line, for input of any size."""

import select
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from time import monotonic

from seqloom.data.text import decode, line_blocks, open_bytes
from seqloom.inference.predictor import CHUNK_LINES, in_chunks
from seqloom.utils.console import counting
from seqloom.utils.errors import SeqloomError

_PAUSE_SECONDS = 0.1
_LONGEST_WAIT_SECONDS = 0.5  # for input that never pauses


def standard_input(output: Path | None) -> Iterator[list[str]]:
    """Chunks that end where the input pauses, so that a person or a program gets an answer to each line."""
    _check_apart([Path("/dev/stdin")], output)
    waiting: list[str] = []
    for lines in line_blocks(decode(sys.stdin.buffer, "standard input"), "standard input"):
        if not waiting:
            deadline = monotonic() + _LONGEST_WAIT_SECONDS
        waiting += lines
        if len(waiting) >= CHUNK_LINES or monotonic() > deadline or _input_pauses():
            yield from in_chunks(waiting)
            waiting = []
    yield from in_chunks(waiting)


def _input_pauses() -> bool:
    readable, _, _ = select.select([sys.stdin], [], [], _PAUSE_SECONDS)
    return not readable


def count_ahead(lines: Iterable[object], inputs: list[Path], output: Path | None) -> int | None:
    """Reads files through once, so that a bad line is found before any work is done. A pipe cannot be."""
    _check_apart(inputs, output)
    if any(path.exists() and not path.is_file() for path in inputs):
        return None
    return sum(1 for _ in lines)


def _check_apart(inputs: list[Path], output: Path | None) -> None:
    if output and output.is_file() and any(map(output.samefile, inputs)):
        raise SeqloomError(f"{output} is both the input and the output")


def write_outputs(what: str, chunks: Iterator[list[str]], total: int | None, output: Path | None) -> None:
    """Writes each chunk as it comes. A chunk has one or more lines of output for each line of input."""
    with ExitStack() as stack:
        shows_already = output is None and sys.stdout.isatty()
        advance = (lambda _: None) if shows_already else stack.enter_context(counting(what, "lines", total))
        first = list(islice(chunks, 1))  # a mistake in the options must not cost the file that is there
        file = stack.enter_context(open_bytes(output, "wb")) if output else sys.stdout.buffer
        for chunk in chain(first, chunks):
            file.write("".join(f"{text}\n" for text in chunk).encode())
            file.flush()
            advance(len(chunk))
