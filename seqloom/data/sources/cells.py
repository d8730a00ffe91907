"""What all tables share: finding a column, and taking a cell as one line of text."""

import re
from collections.abc import Sequence

from seqloom.errors import SeqloomError

Row = tuple[int, str, str]  # the line or row number, the source and the target
Column = int | str
Columns = tuple[Column, Column]  # the source's and the target's

_LINE_BREAK = re.compile(r"\s*\n\s*")


def find_column(where: str, column: Column, names: Sequence[str], advice: str = "") -> int:
    if isinstance(column, int):
        matches = [column] if column < len(names) else []
    else:
        matches = [index for index, name in enumerate(names) if name == column]
        matches = matches or [index for index, name in enumerate(names) if name.casefold() == column.casefold()]
    if len(matches) > 1:
        raise SeqloomError(f"{where}: several columns are named {column!r}; give an index instead")
    if matches:
        return matches[0]
    found = ", ".join(repr(name[:40]) for name in names[:20]) + ", …" * (len(names) > 20)
    raise SeqloomError(f"{where}: no column {column!r}; found {found or 'none'}{advice}")


def one_line(cell: str) -> str:
    """A translator works line by line, so a line break within a cell is a space."""
    return (_LINE_BREAK.sub(" ", cell) if "\n" in cell else cell).strip()
