"""What all tables share: finding a column, and taking a cell as one line of text."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from seqloom.config.data import Table
from seqloom.utils.errors import SeqloomError

Source = Any  # text, or bytes where a task's input is not text
Example = tuple[Source, str]  # a source and its target
Row = tuple[int, Source, str]  # the line or row number, the source and the target
Column = int | str
Columns = tuple[Column, Column]  # the source's and the target's

_LINE_BREAK = re.compile(r"\s*\n\s*")


@dataclass(frozen=True)
class TableRequest:
    """What to read from a table."""

    table: Table  # the corpus's settings
    columns: Columns
    numeric_targets: bool = False  # a target may be a number, as labels often are
    keeps_blank_rows: bool = False  # in a table of one column, where a blank line is an empty cell


def find_column(where: str, column: Column, names: Sequence[str], advice: str = "") -> int:
    """The index of a column that is given by name or by index."""
    if isinstance(column, int):
        matches = [column] if column < len(names) else []
    else:
        matches = [index for index, name in enumerate(names) if name == column]
        matches = matches or [index for index, name in enumerate(names) if name.casefold() == column.casefold()]
    if len(matches) > 1:
        raise SeqloomError(f"{where}: several columns are named {column!r}; give an index instead")
    if matches:
        return matches[0]
    found = ", ".join(repr(name[:40]) for name in names[:20]) + (", …" if len(names) > 20 else "")
    raise SeqloomError(f"{where}: no column {column!r}; found {found or 'none'}{advice}")


def one_line(cell: str) -> str:
    """A cell as one line. A translator works line by line, so a line break becomes a space."""
    return (_LINE_BREAK.sub(" ", cell) if "\n" in cell else cell).strip()
