"""What all tables share: finding a column, and taking a cell as one line of text."""

import re
from collections.abc import Sequence

from seqloom.errors import SeqloomError

Row = tuple[int, str, str]  # the line or row number, the source and the target
Column = int | str

_LINE_BREAK = re.compile(r"\s*\n\s*")


def find_column(where: str, column: Column, names: Sequence[str], advice: str = "") -> int:
    if names.count(str(column)) > 1:
        raise SeqloomError(f"{where}: several columns are named {column!r}; give an index instead")
    if str(column) in names and not isinstance(column, int):
        return names.index(column)
    if isinstance(column, int) and column < len(names):
        return column
    found = ", ".join(repr(name[:40]) for name in names[:20]) + ", …" * (len(names) > 20)
    raise SeqloomError(f"{where}: no column {column!r}; found {found or 'none'}{advice}")


def one_line(cell: str) -> str:
    """A translator works line by line, so a line break within a cell is a space."""
    return (_LINE_BREAK.sub(" ", cell) if "\n" in cell else cell).strip()
