"""TSV and CSV. Every cell is text, whatever it looks like."""

import csv
import re
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from seqloom.data.sources.cells import Row, TableRequest, find_column
from seqloom.data.text import MAX_LINE_BYTES, read_text, split_lines
from seqloom.utils.errors import SeqloomError

Cells = Iterator[tuple[int, list[str]]]

# How spreadsheets and pandas write a TSV cell that has a quote in it. Sentences are not written so.
_QUOTED_BY_A_WRITER = re.compile(r'"[^"]*(?:""[^"]*)+"')
_ROWS_TO_JUDGE_QUOTING = 20


def read_tsv(path: Path, request: TableRequest) -> Iterator[Row]:
    return _read_delimited(path, request, request.table.delimiter or "\t", bool(request.table.quoted))


def read_csv(path: Path, request: TableRequest) -> Iterator[Row]:
    return _read_delimited(path, request, request.table.delimiter or ",", request.table.quoted is not False)


def _read_delimited(path: Path, request: TableRequest, delimiter: str, quoted: bool) -> Iterator[Row]:
    table = request.table
    columns = request.columns
    lines = split_lines(read_text(path, table.encoding), str(path))
    cells = _quoted_cells(path, lines, delimiter) if quoted else _bare_cells(path, lines, delimiter, table.quoted)
    first = next((row for row in cells if any(map(str.strip, row[1]))), None)
    if first is None:
        return
    number, head = first
    names = [cell.strip() for cell in head]
    advice = f" (split at {delimiter!r}; `delimiter` and `format` change that)" if len(names) == 1 else ""
    source, target = (find_column(f"{path}, line {number}", column, names, advice) for column in columns)
    has_header = any(isinstance(column, str) for column in columns) or table.header
    if has_header and table.header is False:
        raise SeqloomError(f"{path}: columns by name need a header")

    needed = max(source, target) + 1
    least = needed if table.ragged else max(needed, *(index + 1 for index, name in enumerate(names) if name))
    keeps_lines = request.keeps_blank_rows and len(head) == 1
    if keeps_lines and not has_header:
        yield from ((line, "", "") for line in range(1, number))
    for line, row in cells if has_header else chain([first], cells):
        if keeps_lines and not row:
            row = [""]
        if len(row) != len(head):
            if not any(map(str.strip, row)):
                continue
            if len(row) < needed:
                raise SeqloomError(f"{path}, line {line}: a short row, with {len(row)} of {len(head)} columns")
            # Which cell a stray delimiter belongs to cannot be known, and a wrong guess would mangle the pair.
            if len(row) < least or (not table.ragged and any(map(str.strip, row[len(head) :]))):
                raise SeqloomError(
                    f"{path}, line {line}: {len(row)} columns, where line {number} has {len(head)}. Is there a "
                    f"{delimiter!r} inside a sentence? If only columns that you do not use vary, set `ragged: true`"
                )
        if keeps_lines or not (has_header and row == head):  # files joined with `cat` repeat their header
            yield line, row[source], row[target]


def _bare_cells(path: Path, lines: Iterator[str], delimiter: str, quoted: bool | None) -> Cells:
    """Splits lines in which a quote is text, as it is in crawled corpora."""
    head = list(islice(lines, _ROWS_TO_JUDGE_QUOTING))
    filled = [cell.strip() for line in head for cell in line.split(delimiter) if cell.strip()]
    if quoted is None and filled and all(len(cell) > 1 and cell[0] == cell[-1] == '"' for cell in filled):
        raise SeqloomError(f"{path}, line 1: every cell is in quotes; set `quoted: true`, or false if they are text")
    for number, line in enumerate(chain(head, lines), 1):
        row = line.split(delimiter)
        if quoted is None and '""' in line:
            row = [_unquote(cell.strip()) for cell in row]
        yield number, row


def _unquote(cell: str) -> str:
    return cell[1:-1].replace('""', '"') if _QUOTED_BY_A_WRITER.fullmatch(cell) else cell


def _quoted_cells(path: Path, lines: Iterator[str], delimiter: str) -> Cells:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    # `csv` would end a row at a stray CR, so that passes as NUL, which no text holds.
    guarded = (line.rstrip("\r").replace("\r", "\0") + "\n" for line in lines)
    reader = csv.reader(guarded, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for row in reader:
            yield number, [cell.replace("\0", "\r") for cell in row]
            number = reader.line_num + 1
    except csv.Error as error:
        raise SeqloomError(
            f"{path}, line {number}: broken quoting ({error}). Check `delimiter`, or set `quoted: false` "
            "if quotes are text"
        ) from None
