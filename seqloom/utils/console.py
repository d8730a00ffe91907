"""Messages and progress on standard error, which leaves standard output to results."""

import errno
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import monotonic

_SECONDS_BETWEEN_LINES = 10

output_lost = threading.Event()  # nobody reads standard error any more


def say(message: str) -> None:
    """Prints to standard error. A closed pipe or terminal does not raise, since the caller may be about to save."""
    try:
        print(message, file=sys.stderr, flush=True)
    except OSError as error:
        if error.errno not in (errno.EPIPE, errno.EIO):
            raise
        _discard_output()


def check_terminal() -> None:
    """Discards standard error if a hang-up has closed it. Other libraries write there too, and would fail."""
    try:
        os.write(2, b"")
    except OSError:
        _discard_output()


def _discard_output() -> None:
    with Path(os.devnull).open("w") as nowhere:
        os.dup2(nowhere.fileno(), 2)
    output_lost.set()


@contextmanager
def counting(what: str, unit: str, total: int | None = None, done: int = 0) -> Iterator[Callable[[int], None]]:
    """Shows progress: a bar on a terminal, or a line now and then in a log. Yields the function that advances it."""
    from rich.console import Console
    from rich.progress import BarColumn, Progress, TextColumn, TimeRemainingColumn

    count = "{task.completed:,.0f}" + (f" of {total:,}" if total else "") + f" {unit}"
    columns = TextColumn(what), BarColumn(), TextColumn(count), TimeRemainingColumn()
    bar = Progress(
        *columns, console=Console(stderr=True), disable=not sys.stderr.isatty(), transient=True, redirect_stdout=False
    )
    task = bar.add_task(what, total=total, completed=done)
    said = monotonic()

    def advance(more: int) -> None:
        nonlocal said
        bar.advance(task, more)
        if bar.disable and monotonic() - said > _SECONDS_BETWEEN_LINES:
            say(f"{what}: {count.format(task=bar.tasks[0])}")
            said = monotonic()

    if bar.disable:  # stopping a disabled bar would print a blank line
        yield advance
    else:
        with bar:
            yield advance
