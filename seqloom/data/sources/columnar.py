"""Parquet files, and the Arrow tables that both they and Hugging Face data sets are read as."""

import json
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from seqloom.data.sources.cells import Column, Columns, Row, TableRequest, find_column
from seqloom.data.text import MAX_LINE_BYTES
from seqloom.utils.errors import SeqloomError

BATCH_ROWS = 1024


def read_parquet(path: Path, request: TableRequest) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    with path.open("rb") as file:
        try:
            batches = ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(BATCH_ROWS, use_threads=False)
            tables = (pa.Table.from_batches([batch]) for batch in batches)
            yield from rows_of(str(path), tables, request.columns, request.numeric_targets)
        except (pa.ArrowException, OSError) as error:
            raise SeqloomError(f"{path} is empty, truncated or not Parquet ({error})") from None


def rows_of(name: str, tables: Iterable[pa.Table], columns: Columns, numeric_targets: bool) -> Iterator[Row]:
    first = 1
    for table in tables:
        while any(pa.types.is_struct(kind) for kind in table.schema.types):
            table = table.flatten()  # names the fields as `translation.de`
        sources = texts_in(name, first, table, columns[0], allow_numbers=False)
        yield from zip(count(first), sources, texts_in(name, first, table, columns[1], numeric_targets))
        first += len(table)


def texts_in(name: str, first: int, table: pa.Table, column: Column, allow_numbers: bool) -> list[str]:
    """One column's cells as text. `first` is the number of the table's first row."""
    index = find_column(name, column, table.column_names)
    cells = table.column(index)
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind) or pa.types.is_string_view(kind)
    is_number = pa.types.is_integer(kind) or pa.types.is_boolean(kind)
    if not (is_text or pa.types.is_null(kind) or (is_number and allow_numbers)):
        raise SeqloomError(f"{name}: column {column!r} holds {kind}, which is not text")
    cells = cells.cast(pa.large_string()).fill_null("")
    if (row := pc.index(pc.greater_equal(pc.binary_length(cells), MAX_LINE_BYTES), True).as_py()) >= 0:
        raise SeqloomError(f"{name}, row {first + row}: longer than 1 MB; is it one sentence to a row?")
    if (row := pc.index(pc.match_substring(cells, "\0"), True).as_py()) >= 0:
        raise SeqloomError(f"{name}, row {first + row}: holds a NUL byte")
    return [cell.removeprefix("\ufeff") for cell in _named(table, index, cells.to_pylist())]


def _named(table: pa.Table, index: int, cells: list[str]) -> list[str]:
    """Replaces Hugging Face class labels, which are numbers, by their names in the schema. -1 is no label."""
    info = json.loads((table.schema.metadata or {}).get(b"huggingface", "{}")).get("info", {})
    feature = info.get("features", {}).get(table.column_names[index])
    if not (isinstance(feature, dict) and feature.get("_type") == "ClassLabel"):
        return cells
    names = {str(number): name for number, name in enumerate(feature["names"])} | {"-1": ""}
    return [names.get(cell, cell) for cell in cells]
