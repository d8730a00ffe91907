"""Every form of corpus reads as the clean one does, or is refused with the place and the cause."""

import bz2
import csv
import gzip
import io
import json
import lzma
import re
import sys
import tracemalloc

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from support import ROOT, cli

from seqloom import SeqloomError
from seqloom.config import load_config
from seqloom.data import text
from seqloom.data.sources import open_corpora

PAIRS = [
    ('He said "no", twice.', "NA"),
    ('"Open quote', "null"),
    ("007", "1.50"),
    ("a\rb\x85c\u2028d", "</s>，你好？😀"),
    ("# not a comment", "back\\slash\\n"),
]
RECORDS = [{"id": index, "translation": {"en": en, "de": de}} for index, (en, de) in enumerate(PAIRS)]
NESTED = {"source": "translation.en", "target": "translation.de"}
NAMED, INDEXED = {"source": "en", "target": "de"}, {"source": 0, "target": 1}


def as_csv(rows, **options):
    csv.writer(written := io.StringIO(), **options).writerows(rows)
    return written.getvalue().replace("\r\n", "\n")


def as_tsv(rows):
    return "".join("\t".join(row) + "\n" for row in rows)


def zstd(content):
    return pa.compress(content, "zstd", asbytes=True)


FORMS = {
    "plain.tsv": (as_tsv(PAIRS), INDEXED),
    "extra.txt": (as_tsv((b, "credit", a) for a, b in PAIRS), {"source": 2, "target": 0}),
    "named.tsv": (as_tsv([("en", "de"), *PAIRS]), NAMED),
    "named.csv": (as_csv([("en", "de"), *PAIRS]), NAMED),
    "header.csv": (as_csv([("en", "de"), *PAIRS]), INDEXED | {"header": True}),
    "semicolons.csv": (as_csv(PAIRS, delimiter=";"), INDEXED | {"delimiter": ";"}),
    "quoted.tsv": (as_csv(PAIRS, delimiter="\t", quoting=csv.QUOTE_ALL), INDEXED | {"quoted": True}),
    "lines.jsonl": ("".join(json.dumps(record, ensure_ascii=False) + "\n" for record in RECORDS), NESTED),
    "lines.json": ("".join(json.dumps(record) + "\n" for record in RECORDS), NESTED),
    "array.json": (json.dumps(RECORDS, indent=2) + "\n", NESTED),
    "lists.json": (json.dumps(PAIRS) + "\n", INDEXED),
    "indexed.data": (json.dumps(RECORDS) + "\n", {"source": 1, "target": 2, "format": "json"}),
}
SAVINGS = {
    "clean": str.encode,
    "bom": lambda content: content.encode("utf-8-sig"),
    "crlf": lambda content: content.replace("\n", "\r\n").encode(),
    "crcrlf": lambda content: content.replace("\n", "\r\r\n").encode(),
    "no final newline": lambda content: content[:-1].encode(),
    "blank lines": lambda content: ("\n" + content.replace("\n", "\n \n")).encode(),
}
PACKINGS = {".gz": gzip.compress, ".xz": lzma.compress, ".bz2": bz2.compress, ".zst": zstd}


def read(**corpus):
    [opened], _ = open_corpora(load_config({"data": {"train": corpus}}).data)
    return [(source, target) for shard in opened.shards for _, source, target in shard.rows()]


def saved(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def refused(message, **corpus):
    with pytest.raises(SeqloomError, match=re.escape(message)):
        read(**corpus)


@pytest.mark.parametrize("name", FORMS)
def test_a_table_reads_the_same_however_it_was_saved(tmp_path, monkeypatch, name):
    content, options = FORMS[name]
    path = tmp_path / "数据 [1]" / f"my [2] {name}"
    for block_bytes in (2**18, 3):  # so characters and line ends straddle blocks
        monkeypatch.setattr(text, "_BLOCK_BYTES", block_bytes)
        for saving, save in SAVINGS.items():
            assert read(path=saved(path, save(content)), **options) == PAIRS, saving
        for encoding in ("utf-16", "gb18030"):
            assert read(path=saved(path, content.encode(encoding)), encoding=encoding, **options) == PAIRS


@pytest.mark.parametrize("suffix", PACKINGS)
def test_an_archive_is_read_whole_or_refused(tmp_path, suffix):
    content, options = FORMS["lines.jsonl"]
    packed, path = PACKINGS[suffix](content.encode()), tmp_path / f"pairs.jsonl{suffix}"
    assert read(path=saved(path, packed * 2), **options) == PAIRS * 2
    for damaged in (packed[:-3], packed[: len(packed) // 2], packed + packed[:20], content.encode()):
        with pytest.raises(SeqloomError, match=rf"{re.escape(str(path))}, line \d+: the file is truncated or damaged"):
            read(path=saved(path, damaged), **options)


@pytest.mark.parametrize("saving", [name for name in SAVINGS if name != "blank lines"])
def test_parallel_text_reads_the_same_however_it_was_saved(tmp_path, saving):
    pairs = [*PAIRS, ("", ""), ("tab\tinside", "form\x0cfeed")]
    source, target = ("".join(f"{line}\n" for line in side) for side in zip(*pairs, strict=True))
    files = saved(tmp_path / "x[1].en", SAVINGS[saving](source)), saved(tmp_path / "x[1].de", target + "\n \n")
    assert read(source=files[0], target=files[1]) == pairs


def test_files_joined_with_cat_read_as_one(tmp_path):
    content, options = FORMS["named.csv"]
    assert read(path=saved(tmp_path / "a.csv", content.encode("utf-8-sig") * 2), **options) == PAIRS * 2


def test_cells_are_taken_as_their_writers_meant_them(tmp_path):
    by_pandas = as_csv(PAIRS[:3], delimiter="\t") + '"Hello."\tbare\n'
    assert read(path=saved(tmp_path / "a.tsv", by_pandas), **INDEXED) == [*PAIRS[:3], ('"Hello."', "bare")]
    assert read(path=saved(tmp_path / "a.csv", '"two\r\nlines", "b, c"\n'), **INDEXED) == [("two lines", "b, c")]
    numbers = '{"en": 1.50, "de": null}\n{"de": "b", "en": "a"}'
    assert read(path=saved(tmp_path / "a.jsonl", numbers), **INDEXED) == [("1.50", ""), ("a", "b")]
    ragged = saved(tmp_path / "b.tsv", "a\tb\t\nc\td\ne\tf\tnote\tmore\n")
    assert read(path=ragged, ragged=True, **INDEXED) == [("a", "b"), ("c", "d"), ("e", "f")]


@pytest.mark.parametrize(
    ("name", "content", "options", "message"),
    [
        ("a.tsv", "a\tb\ncafé\tc\n".encode("latin-1"), INDEXED, ", line 2: not UTF-8"),
        ("a.tsv", "a\tb\n".encode("utf-16"), INDEXED, ", line 1: not UTF-8"),
        ("a.tsv", "a\tb\n".encode("utf-16-le"), INDEXED, ", line 1: holds a NUL byte"),
        ("a.tsv", "a\tb\n你".encode()[:-1], INDEXED, ", line 2: not UTF-8"),
        ("a.tsv", "a\tb\rc\td\re\tf\r", INDEXED, ", line 1: lines end with CR alone"),
        ("a.tsv", "a\tb\n\nc\n", INDEXED, ", line 3: a short row"),
        ("a.tsv", "a\tb\nc\td\te\n", INDEXED, ", line 2: 3 columns, where line 1 has 2"),
        ("a.tsv", "a\tb\tc\nd\te\n", INDEXED, ", line 2: 2 columns, where line 1 has 3"),
        ("a.tsv", '"a"\t"b"\n', INDEXED, ", line 1: every cell is in quotes"),
        ("a.tsv", "", INDEXED, ": empty"),
        ("a.csv", "\ufeffen,de\r\n", NAMED, ": empty"),
        ("a.csv", "en,fr\na,b\n", NAMED, ", line 1: no column 'de'; found 'en', 'fr'"),
        ("a.csv", "en;de\na;b\n", NAMED, ", line 1: no column 'en'; found 'en;de' (split at ','"),
        ("a.csv", "en,de,de\na,b,c\n", NAMED, ", line 1: several columns are named 'de'"),
        ("a.csv", 'a,b\n"c,d\ne,f\n', INDEXED, ", line 2: broken quoting"),
        ("a.csv", '"a\na",b\nYes, sir,Ja\n', INDEXED, ", line 3: 3 columns"),
        ("a.jsonl", '{"en": "a", "de": "b"}\n{"en": "c"}', NAMED, ", line 2: no column 'de'; found 'en'"),
        ("a.jsonl", '{"t": {"en": "a", "de": "b"}}', NAMED, ", line 1: no column 'en'; found 't.en', 't.de'"),
        ("a.jsonl", '{"en": "a", "de": true}', NAMED, ", line 1: column 'de' holds True, which is not text"),
        ("a.jsonl", '{"en": "a", "de": "\\ud83d"}', NAMED, ", line 1: column 'de' holds '\\ud83d'"),
        ("a.jsonl", '\n{"en": "a", "de"', NAMED, ", line 2: not a JSON record"),
        ("a.json", '[\n{"en": "a", "de": "b"},\n', NAMED, ", record 2: not JSON, or truncated"),
        ("a.json", '[\n["a", "b"],\n["c"]]', INDEXED, ", record 2: no column '1'"),
        ("a.json", "[]", NAMED, ": empty"),
        ("a.parquet", "", NAMED, " is empty, truncated or not Parquet"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_place(tmp_path, name, content, options, message):
    refused(f"{tmp_path / name}{message}", path=saved(tmp_path / name, content), **options)


@pytest.mark.parametrize(("name", "start"), [("a.tsv", "a\tb\n"), ("a.csv", "a,b\n"), ("a.json", '[["a", "b"],\n["')])
def test_an_endless_line_is_never_loaded_whole(tmp_path, name, start):
    path = saved(tmp_path / f"{name}.gz", gzip.compress(start.encode()) + gzip.compress(b"x" * 2**20) * 200)
    tracemalloc.start()
    with pytest.raises(SeqloomError, match=r"(line|record) 2: .* 1 MB"):
        read(path=path, **INDEXED)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2**24


def test_a_json_array_may_be_one_line_of_any_length(tmp_path):
    assert read(path=saved(tmp_path / "a.json", json.dumps(RECORDS * 8000)), **NESTED) == PAIRS * 8000


def test_parquet(tmp_path):
    schema = pa.schema({"id": pa.int64(), "translation": pa.struct({"en": pa.string(), "de": pa.string()})})
    pq.write_table(pa.Table.from_pylist(RECORDS, schema), path := tmp_path / "a.parquet", row_group_size=2)
    assert read(path=path, **NESTED) == read(path=path, source=1, target=2) == PAIRS
    refused("no column 'en'; found 'id', 'translation.en', 'translation.de'", path=path, **NAMED)
    refused("column 0 holds int64, which is not text", path=path, **INDEXED)
    refused("truncated", path=saved(path, path.read_bytes()[:-9]), **NESTED)


def test_shards_are_paired_by_name_and_read_in_their_numbers_order(tmp_path):
    folder = tmp_path / "corpus [v2]"
    for number in (10, 9, 1):
        saved(folder / f"en/part-{number}.en", f"en {number}")
        saved(folder / f"de/teil-{number}.de.gz", gzip.compress(f"de {number}".encode()))
    globs = {"source": folder / "en/*", "target": folder / "de/teil-*.de.gz"}
    assert read(**globs) == [(f"en {number}", f"de {number}") for number in (1, 9, 10)]
    (folder / "en/part-9.en").rename(folder / "en/part-8.en")
    refused("part-8.en has no partner", **globs)
    (folder / "en/part-8.en").unlink()
    refused("matches 2 files", **globs)
    refused("*.tsv matches no file", path=folder / "*.tsv", **INDEXED)


def hub_layout(folder, subset, records):
    """As the hub holds WMT: a card that names Parquet shards for each subset and split."""
    for name in ("train-00000-of-00002", "train-00001-of-00002", "validation-00000-of-00001"):
        pq.write_table(pa.Table.from_pylist(records), saved(folder / subset / f"{name}.parquet", b""))
    splits = [{"split": split, "path": f"{subset}/{split}-*"} for split in ("train", "validation")]
    saved(folder / "README.md", f"---\n{json.dumps({'configs': [{'config_name': subset, 'data_files': splits}]})}\n---")
    return folder


def test_data_sets(tmp_path):
    import datasets

    folder = hub_layout(tmp_path / "hub", "de-en", RECORDS)
    assert read(dataset=str(folder), subset="de-en", **NESTED) == PAIRS * 2
    refused("has no split 'dev'; found train, validation", dataset=str(folder), split="dev", **NESTED)
    refused("Available: ['de-en']", dataset=str(folder), subset="fr-en", **NESTED)
    whole = datasets.DatasetDict(train=datasets.Dataset.from_list(RECORDS))
    whole.save_to_disk(str(tmp_path / "saved"), num_shards={"train": 2})
    for path in ("saved", "saved/train"):
        assert read(dataset=str(tmp_path / path), **NESTED) == PAIRS
    saved(tmp_path / "table/train.csv", as_csv([("en", "de"), *PAIRS[:3]]))
    assert read(dataset=str(tmp_path / "table"), **NAMED) == PAIRS[:3]


NO_NETWORK = """
import os, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(9))
from seqloom.launch.cli import main
main()
"""


@pytest.mark.processes
@pytest.mark.parametrize("recipe", sorted((ROOT / "configs/recipes").iterdir()), ids=lambda path: path.stem)
def test_a_recipe_runs_on_a_local_copy_of_its_layout_with_no_network(tmp_path, pairs, recipe):
    spec = load_config(recipe).data.train
    source, target = (column.rpartition(".")[2] for column in (spec.source, spec.target))
    records = [{source: a, target: b} for a, b in pairs[:100]]
    if spec.subset:
        hub_layout(tmp_path / "copy", spec.subset, [{"translation": record} for record in records])
    else:
        for split, copies in (("train", 2), ("val", 1)):
            saved(tmp_path / f"copy/{split}.jsonl", "\n".join(map(json.dumps, records * copies)))
    local = ["data.train.dataset=copy", "data.valid.dataset=copy"]
    result = cli("data", recipe, *local, "--json", command=[sys.executable, "-c", NO_NETWORK], cwd=tmp_path)
    assert result.returncode == 0, result.stderr
    report = json.loads(result.stdout)
    assert (report["read"], report["valid"]["1"]["pairs"]) == (200, 100)
