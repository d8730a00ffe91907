"""JSON and JSON Lines, a record at a time."""

import json
import re
from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import Any

from seqloom.data.sources.cells import Column, Row, TableRequest, find_column
from seqloom.data.text import MAX_LINE_BYTES, read_text, split_lines
from seqloom.utils.errors import SeqloomError

Records = Iterator[tuple[int, Any]]  # each with its line, or in a JSON array with its number

_DECODER = json.JSONDecoder(parse_int=str, parse_float=str, strict=False)  # numbers stay as they were written
_NOT_TEXT = re.compile("[\0\ud800-\udfff]")


def read_json_lines(path: Path, request: TableRequest) -> Iterator[Row]:
    return _rows(path, "line", _parse_lines(path, read_text(path, request.table.encoding)), request)


def read_json_values(path: Path, request: TableRequest) -> Iterator[Row]:
    """Reads an array of records, which may be larger than memory, or records one after another."""
    return _rows(path, "record", _parse_values(path, read_text(path, request.table.encoding)), request)


def _rows(path: Path, unit: str, records: Records, request: TableRequest) -> Iterator[Row]:
    keys: list[list[Column]] = []
    for number, record in records:
        try:
            # An index counts in the first record, as the order of keys may vary.
            keys = keys or [_find(record, column) for column in request.columns]
            yield number, _cell(record, keys[0]), _cell(record, keys[1])
        except SeqloomError as error:
            raise SeqloomError(f"{path}, {unit} {number}{error}") from None


def _parse_lines(path: Path, blocks: Iterator[str]) -> Records:
    for number, line in enumerate(split_lines(blocks, str(path)), 1):
        if line.strip():
            try:
                yield number, _DECODER.decode(line)
            except (json.JSONDecodeError, RecursionError) as error:
                cause = getattr(error, "msg", error)
                raise SeqloomError(f"{path}, line {number}: not a JSON record ({cause})") from None


def _parse_values(path: Path, blocks: Iterator[str]) -> Records:
    import ijson

    # Files that are joined with `cat` keep their BOMs.
    blocks = (block.replace("\n\ufeff", "\n").removeprefix("\ufeff") for block in blocks)
    first = next((block for block in blocks if block.strip()), None)
    if first is None:
        return
    parsed = ijson.sendable_list()
    parser = ijson.items_coro(parsed, "item" if first.lstrip().startswith("[") else "", multiple_values=True)
    count = 0
    pending_bytes = 0
    try:
        for block in filter(None, chain([first], blocks)):
            raw = block.encode()
            parser.send(raw)
            pending_bytes = 0 if parsed else pending_bytes + len(raw)
            if pending_bytes > MAX_LINE_BYTES:
                raise SeqloomError(f"{path}, record {count + 1}: longer than 1 MB; is it one sentence to a record?")
            yield from enumerate(parsed, count + 1)
            count += len(parsed)
            parsed.clear()
        parser.close()
    except (ijson.JSONError, UnicodeError) as error:
        cause = str(error).partition("\n")[0]
        raise SeqloomError(f"{path}, record {count + len(parsed) + 1}: not JSON, or truncated ({cause})") from None
    yield from enumerate(parsed, count + 1)


def _find(record: Any, column: Column) -> list[Column]:
    """The keys that lead to a column. Errors begin with a colon, for the caller to put the place before."""
    paths = list(_paths(record))
    return paths[find_column("", column, [".".join(map(str, path)) for path in paths])]


def _paths(value: Any) -> Iterator[list[Column]]:
    for key in _keys_of(value):
        if isinstance(value[key], dict | list):
            yield from ([key, *path] for path in _paths(value[key]))
        else:
            yield [key]


def _keys_of(value: Any) -> Any:
    if isinstance(value, dict):
        return value.keys()
    return range(len(value)) if isinstance(value, list) else ()


def _cell(record: Any, keys: list[Column]) -> str:
    value = record
    for key in keys:
        if key not in _keys_of(value):
            return _cell(record, _find(record, ".".join(map(str, keys))))
        value = value[key]
    if value is None:
        return ""
    if isinstance(value, bool | dict | list) or _NOT_TEXT.search(str(value)):
        raise SeqloomError(f": column {'.'.join(map(str, keys))!r} holds {value!r:.60}, which is not text")
    return str(value)
