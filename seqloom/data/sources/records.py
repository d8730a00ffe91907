"""JSON and JSON Lines, a record at a time."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from seqloom.config.data import Table
from seqloom.data.sources.cells import Column, Columns, Row, find_column
from seqloom.data.text import MAX_LINE_BYTES, read_text, split_lines
from seqloom.errors import SeqloomError

Records = Iterator[tuple[int, Any]]

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)  # numbers stay as they were written
_BETWEEN_RECORDS = re.compile(r"[\s,\ufeff]*")
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_records(path: Path, table: Table, columns: Columns, one_to_a_line: bool) -> Iterator[Row]:
    keys: list[list[Column]] = []
    for line, record in (_lines if one_to_a_line else _values)(path, read_text(path, table.encoding)):
        try:
            # An index counts in the first record, as the order of keys may vary.
            keys = keys or [_find(record, column) for column in columns]
            yield line, _cell(record, keys[0]), _cell(record, keys[1])
        except SeqloomError as error:
            raise SeqloomError(f"{path}, line {line}{error}") from None


def _lines(path: Path, blocks: Iterator[str]) -> Records:
    for number, line in enumerate(split_lines(blocks, str(path)), 1):
        if line.strip():
            try:
                yield number, _DECODER.decode(line)
            except (json.JSONDecodeError, RecursionError) as error:
                raise SeqloomError(
                    f"{path}, line {number}: not a JSON record ({getattr(error, 'msg', error)})"
                ) from None


def _values(path: Path, blocks: Iterator[str]) -> Records:
    """The items of one array, which may be larger than memory, or objects one after another."""
    text, place, line, ended, in_array = "", 0, 1, False, False
    while True:
        while not ended and len(text) - place < MAX_LINE_BYTES:  # so a record within the limit is all there
            block = next(blocks, None)
            text, place, ended = text[place:] + (block or ""), 0, block is None
        end = _BETWEEN_RECORDS.match(text, place).end()  # type: ignore[union-attr]
        if end > place:
            pass
        elif place == len(text):
            if in_array:
                raise SeqloomError(f"{path}, line {line}: the array is not closed; is the file truncated?")
            return
        elif text[place] == "[]"[in_array]:
            end, in_array = place + 1, not in_array
        else:
            try:
                record, end = _DECODER.raw_decode(text, place)
            except (json.JSONDecodeError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise SeqloomError(f"{path}, line {line}: not a JSON record of under 1 MB ({cause})") from None
            yield line, record
        line, place = line + text.count("\n", place, end), end


def _find(record: Any, column: Column) -> list[Column]:
    """The keys that lead to a column. Errors begin with a colon, for the caller to put the place before."""
    paths = list(_paths(record))
    return paths[find_column("", column, [".".join(map(str, path)) for path in paths])]


def _paths(value: Any) -> Iterator[list[Column]]:
    items = value.items() if isinstance(value, dict) else enumerate(value) if isinstance(value, list) else ()
    for key, inner in items:
        yield from ([key, *path] for path in _paths(inner)) if isinstance(inner, dict | list) else [[key]]


def _cell(record: Any, keys: list[Column]) -> str:
    value = record
    for key in keys:
        if key not in (value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()):
            return _cell(record, _find(record, ".".join(map(str, keys))))
        value = value[key]
    if value is not None and (not isinstance(value, str) or _NOT_TEXT.search(value)):
        raise SeqloomError(f": column {'.'.join(map(str, keys))!r} holds {value!r:.60}, which is not text")
    return value or ""
