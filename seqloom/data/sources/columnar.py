"""Parquet files, and the Arrow tables that both they and Hugging Face data sets are read as."""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from seqloom.data.sources.cells import Column, Columns, Row, find_column
from seqloom.data.text import MAX_LINE_BYTES
from seqloom.errors import SeqloomError

BATCH_ROWS = 1024


def read_parquet(path: Path, columns: Columns, numbers: bool) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    with path.open("rb") as file:
        try:
            batches = ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(BATCH_ROWS, use_threads=False)
            yield from rows_of(str(path), (pa.Table.from_batches([batch]) for batch in batches), columns, numbers)
        except (pa.ArrowException, OSError) as error:
            raise SeqloomError(f"{path} is empty, truncated or not Parquet ({error})") from None


def rows_of(name: str, tables: Iterable[pa.Table], columns: Columns, numbers: bool) -> Iterator[Row]:
    """With `numbers`, the target may be one, as labels often are."""
    first = 1
    for table in tables:
        while any(pa.types.is_struct(kind) for kind in table.schema.types):
            table = table.flatten()  # names the fields as `translation.de`
        sources = texts_in(name, first, table, columns[0], numbers=False)
        yield from zip(count(first), sources, texts_in(name, first, table, columns[1], numbers))
        first += len(table)


def texts_in(name: str, first: int, table: pa.Table, column: Column, numbers: bool) -> list[str]:
    cells = table.column(index := find_column(name, column, table.column_names))
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if not any(word in str(kind) for word in ("string", "null", *("int", "bool") * numbers)) or pa.types.is_nested(
        kind
    ):
        raise SeqloomError(f"{name}: column {column!r} holds {kind}, which is not text")
    cells = cells.cast(pa.large_string()).fill_null("")
    if (row := pc.index(pc.greater_equal(pc.binary_length(cells), MAX_LINE_BYTES), True).as_py()) >= 0:
        raise SeqloomError(f"{name}, row {first + row}: longer than 1 MB; is it one sentence to a row?")
    if (row := pc.index(pc.match_substring(cells, "\0"), True).as_py()) >= 0:
        raise SeqloomError(f"{name}, row {first + row}: holds a NUL byte")
    return [cell.removeprefix("\ufeff") for cell in _named(table, index, cells.to_pylist())]


def _named(table: pa.Table, index: int, cells: list[str]) -> list[str]:
    """A Hugging Face class label is a number, with the names in the schema. -1 is no label."""
    info = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    feature = info.get("features", {}).get(table.column_names[index])
    if not (isinstance(feature, dict) and feature.get("_type") == "ClassLabel"):
        return cells
    names = {str(number): name for number, name in enumerate(feature["names"])} | {"-1": ""}
    return [names.get(cell, cell) for cell in cells]
