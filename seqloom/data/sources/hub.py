"""Hugging Face data sets: on the hub, in a folder of the hub's layout, or written by `save_to_disk`."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import pyarrow as pa

from seqloom.config.data import Dataset
from seqloom.data.sources.columnar import BATCH_ROWS
from seqloom.utils.errors import SeqloomError, service_error


def local_folder(spec: Dataset) -> Path | None:
    folder = Path(spec.dataset)
    if folder.is_absolute() and not folder.is_dir():
        raise SeqloomError(f"{folder} is not a folder")
    return folder if folder.is_absolute() else None


def find_commit(spec: Dataset) -> str:
    """The commit that the revision names. A full id needs no network, so a prepared corpus trains without one."""
    if spec.revision and re.fullmatch(r"[0-9a-f]{40}", spec.revision):
        return spec.revision
    from huggingface_hub import HfApi

    with _explaining(f"{spec.dataset} is not a folder here, and the hub did not serve it"):
        return str(HfApi().dataset_info(spec.dataset, revision=spec.revision, timeout=30).sha)


def open_shards(spec: Dataset, split: str, commit: str | None) -> list[Any]:
    import datasets

    datasets.disable_progress_bars()
    folder = local_folder(spec)
    with _explaining(f"cannot open {spec.dataset}"):
        if folder and any((folder / name).exists() for name in ("dataset_dict.json", "state.json")):
            whole = datasets.load_from_disk(str(folder))
        else:
            whole = _stream(spec, commit, is_local=bool(folder))
    if isinstance(whole, dict):
        if split not in whole:
            raise SeqloomError(f"{spec.dataset} has no split {split!r}; found {', '.join(map(str, whole))}")
        whole = whole[split]
    count = len(whole.cache_files) if isinstance(whole, datasets.Dataset) else whole.num_shards
    return [whole.shard(count, index) for index in range(count)]


def read_tables(name: str, shard: Any) -> Iterator[pa.Table]:
    schema = shard.features and shard.features.arrow_schema
    with _explaining(f"cannot read {name}"):
        for table in shard.with_format("arrow").iter(BATCH_ROWS):
            yield table.replace_schema_metadata(schema and schema.metadata)  # which has the names of class labels


def _stream(spec: Dataset, commit: str | None, is_local: bool) -> Any:
    import datasets

    counted = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counted and not is_local  # it would report local files too
    try:
        with TemporaryDirectory() as locks:
            options: dict[str, Any] = {"revision": commit, "cache_dir": locks}
            builder = datasets.load_dataset_builder(spec.dataset, spec.subset, **options)
            if builder.name == "csv":  # pandas would take the cells NA and null for missing
                builder = datasets.load_dataset_builder(spec.dataset, spec.subset, na_filter=False, **options)
            return builder.as_streaming_dataset()
    finally:
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = counted


@contextmanager
def _explaining(problem: str) -> Iterator[None]:
    try:
        yield
    except SeqloomError:
        raise
    except Exception as error:  # the library passes on those of pandas, Arrow, fsspec and HTTP as they are
        raise service_error(f"{problem}: {error}", error) from error
