"""The table of corpus file formats."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

from seqloom.data.sources.cells import Row, TableRequest
from seqloom.data.sources.columnar import read_parquet
from seqloom.data.sources.delimited import read_csv, read_tsv
from seqloom.data.sources.records import read_json_lines, read_json_values
from seqloom.data.text import COMPRESSIONS
from seqloom.utils.errors import SeqloomError


@dataclass(frozen=True)
class CorpusFormat:
    read: Callable[[Path, TableRequest], Iterator[Row]]
    suffixes: tuple[str, ...]


FORMATS = {
    "tsv": CorpusFormat(read_tsv, (".tsv",)),
    "csv": CorpusFormat(read_csv, (".csv",)),
    "json": CorpusFormat(read_json_values, (".json",)),
    "jsonl": CorpusFormat(read_json_lines, (".jsonl", ".ndjson")),
    "parquet": CorpusFormat(read_parquet, (".parquet",)),
}


def format_by_suffix(path: Path) -> CorpusFormat | None:
    """The format that a file's name shows, under any compression."""
    if path.suffix.lower() in COMPRESSIONS:
        path = path.with_suffix("")
    return next((each for each in FORMATS.values() if path.suffix.lower() in each.suffixes), None)


def format_by_name(key: str, name: str) -> CorpusFormat:
    if name not in FORMATS:
        raise SeqloomError(f"{key}.format: {name} is none of {', '.join(FORMATS)}")
    return FORMATS[name]
