"""The input and output of commands that answer line by line, for input of any size."""

import select
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from itertools import chain, islice
from pathlib import Path
from time import monotonic

from seqloom.console import counting
from seqloom.data.text import decode, line_blocks, open_bytes
from seqloom.errors import SeqloomError
from seqloom.inference.predictor import CHUNK_LINES, chunked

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
        if (
            len(waiting) >= CHUNK_LINES
            or monotonic() > deadline
            or not select.select([sys.stdin], [], [], _PAUSE_SECONDS)[0]
        ):
            yield from chunked(waiting)
            waiting = []
    yield from chunked(waiting)


def count_ahead(lines: Iterable[object], inputs: list[Path], output: Path | None) -> int | None:
    """Reads files through once, so that a bad line is found before any work is done. A pipe cannot be."""
    _check_apart(inputs, output)
    return None if any(path.exists() and not path.is_file() for path in inputs) else sum(1 for _ in lines)


def _check_apart(inputs: list[Path], output: Path | None) -> None:
    if output and output.is_file() and any(map(output.samefile, inputs)):
        raise SeqloomError(f"{output} is both the input and the output")


def write_answers(what: str, chunks: Iterator[list[str]], total: int | None, output: Path | None) -> None:
    """Each chunk has an answer, of one or more lines, for each line of input."""
    with ExitStack() as stack:
        shows_already = output is None and sys.stdout.isatty()
        advance = (lambda _: None) if shows_already else stack.enter_context(counting(what, "lines", total))
        first = list(islice(chunks, 1))  # a mistake in the options must not cost the file that is there
        file = stack.enter_context(open_bytes(output, "wb")) if output else sys.stdout.buffer
        for chunk in chain(first, chunks):
            file.write("".join(f"{answer}\n" for answer in chunk).encode())
            file.flush()
            advance(len(chunk))
