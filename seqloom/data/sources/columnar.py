"""Parquet files, and the Arrow tables that both they and Hugging Face data sets are read as."""

from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from seqloom.config.data import Columns
from seqloom.data.sources.cells import Column, Row, find_column, one_line
from seqloom.data.text import MAX_LINE_BYTES
from seqloom.errors import SeqloomError

BATCH_ROWS = 1024


def read_parquet(path: Path, columns: Columns) -> Iterator[Row]:
    from pyarrow.parquet import ParquetFile

    with path.open("rb") as file:
        try:
            batches = ParquetFile(file, buffer_size=2**20, pre_buffer=False).iter_batches(BATCH_ROWS, use_threads=False)
            yield from rows_of(str(path), (pa.Table.from_batches([batch]) for batch in batches), columns)
        except (pa.ArrowException, OSError) as error:
            raise SeqloomError(f"{path} is empty, truncated or not Parquet ({error})") from None


def rows_of(name: str, tables: Iterable[pa.Table], columns: Columns) -> Iterator[Row]:
    first = 1
    for table in tables:
        while any(pa.types.is_struct(kind) for kind in table.schema.types):
            table = table.flatten()  # names the fields as `translation.de`
        yield from zip(count(first), *(_texts(name, first, table, side) for side in (columns.source, columns.target)))
        first += len(table)


def _texts(name: str, first: int, table: pa.Table, column: Column) -> list[str]:
    cells = table.column(find_column(name, column, table.column_names))
    kind = cells.type.value_type if pa.types.is_dictionary(cells.type) else cells.type
    if not any(word in str(kind) for word in ("string", "null")) or pa.types.is_nested(kind):
        raise SeqloomError(f"{name}: column {column!r} holds {kind}, which is not text")
    cells = cells.cast(pa.large_string()).fill_null("")
    if (row := pc.index(pc.greater_equal(pc.binary_length(cells), MAX_LINE_BYTES), True).as_py()) >= 0:
        raise SeqloomError(f"{name}, row {first + row}: longer than 1 MB; is it one sentence to a row?")
    if (row := pc.index(pc.match_substring(cells, "\0"), True).as_py()) >= 0:
        raise SeqloomError(f"{name}, row {first + row}: holds a NUL byte")
    return [one_line(cell.removeprefix("\ufeff")) for cell in cells.to_pylist()]
