"""Filters, the report, and the cache."""

import json
import os
import re
import subprocess
from random import Random

import pytest
from support import SEQLOOM, cli, files, metrics, prepared, report_on, snapshot, texts_of, train, write_corpus

from seqloom import SeqloomError
from seqloom.config import ModelConfig, load_config
from seqloom.data import duplicates, prepare, scan, survey
from seqloom.data.encode import Encoder
from seqloom.data.sources import corpus as sources
from seqloom.tasks import TranslationTask

TASK = TranslationTask(ModelConfig())


def corpus_of(folder, pairs, stem="text"):
    return dict(zip(("source", "target"), write_corpus(folder / stem, pairs), strict=True))


def reported(folder, pairs, *overrides):
    return report_on(
        load_config({"preset": "tiny", "out": folder, "data": {"train": corpus_of(folder, pairs)}}, overrides)
    )


@pytest.fixture
def settled(monkeypatch):
    """Files count as old enough for their survey to be kept."""
    monkeypatch.setattr(survey, "_SETTLED_NS", -(10**9))


def test_every_pair_is_stored_or_counted(tmp_path, pairs, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_PAIRS", 64)
    monkeypatch.setattr(duplicates, "BUCKET_PAIRS", 100)
    good = pairs[:200]
    bad = [("long " * 300, "一 " * 300), ("lone", ""), ("", ""), ("ten", "十" * 40)]
    text = [("", "空"), *good, *bad, *good, good[-1]]
    facts = reported(tmp_path, text, "data.deduplicate=true")
    data = prepared(tmp_path, {"train": corpus_of(tmp_path, text)}, "data.deduplicate=true")
    stored = texts_of(data.store.pairs, data.vocabulary)
    assert stored == [pair for pair in good if pair in stored] and (facts["read"], facts["kept"]) == (406, 190)
    assert facts["dropped"] == {"empty": 3, "too_long": 1, "ratio": 1, "held_out": 20, "duplicate": 191}
    lines = {why: [int(place.split()[-1]) for place in found] for why, found in facts["corpora"][0]["examples"].items()}
    assert (lines["empty"], lines["too_long"], lines["ratio"]) == ([1, 203, 204], [202], [205])
    assert all(line > 205 for line in lines["duplicate"])
    assert facts["tokens_per_epoch"] == sum(map(len, data.vocabulary.target.encode([b for _, b in stored])))
    assert facts["valid"] == {"1": {"pairs": 10, "sources_in_training": 0, "pairs_in_training": 0}}


def test_duplicates_are_found_across_corpora_with_the_same_prefix(tmp_path, pairs):
    one, other = corpus_of(tmp_path, pairs[:50]), corpus_of(tmp_path, pairs[40:90], "other")
    data = {"train": [one, other, one | {"prefix": "<again>"}], "valid": one, "deduplicate": True}
    assert [tally.kept for tally in prepared(tmp_path, data).tallies] == [50, 40, 50]


def test_the_ratio_is_judged_against_the_corpus_own(tmp_path, pairs):
    summaries = [(" ".join([source] * 12), target) for source, target in pairs[:300] if len(source) > 15]
    assert reported(tmp_path, summaries)["dropped"].keys() == {"held_out"}


@pytest.mark.parametrize("streamed", [False, True])
def test_a_corpus_that_would_mostly_be_dropped_is_refused(tmp_path, pairs, streamed):
    one_sided = [(source, target * (index % 3 == 0)) for index, (source, target) in enumerate(pairs[:100])]
    for text, more, cause in [
        (pairs[:100], "data.max_length=3", "longer than data.max_length"),
        (pairs[:100], "data.max_ratio=1.01", "raise data.max_ratio"),
        (one_sided, "seed=1", "have an empty side"),
    ]:
        data = {"train": [corpus_of(tmp_path, text), corpus_of(tmp_path, pairs[:900], "fine")], "stream": streamed}
        with pytest.raises(SeqloomError, match=rf"data\.train\.1: .* pairs are left.*{re.escape(cause)}"):
            prepared(tmp_path, data, more)


@pytest.mark.processes
def test_the_command_reports_lengths_and_overlap(tmp_path, pairs):
    valid = [*pairs[:3], (pairs[3][0], "别的"), *pairs[200:210]]
    overrides = [
        *files("train", *write_corpus(tmp_path / "a", pairs[:100])),
        *files("valid", *write_corpus(tmp_path / "b", valid)),
    ]
    overrides += [f"data.cache={tmp_path}/shared"]
    first, second = (cli("data", "tiny", *overrides, *flags, cwd=tmp_path) for flags in ([], ["--json"]))
    assert "100 read, 100 kept" in first.stdout and "4 of its sources and 3 of its pairs" in first.stdout
    facts = json.loads(second.stdout)
    assert (facts["read"], facts["kept"], facts["dropped"], facts["warnings"], second.stderr) == (100, 100, {}, [], "")
    assert not (tmp_path / "runs").exists()
    data = prepared(tmp_path, {}, *overrides)
    lengths = sorted(map(len, data.vocabulary.source.encode([source for source, _ in pairs[:100]])))
    expected = {"tokens": sum(lengths), "mean": sum(lengths) / 100, "median": lengths[49], "p99": lengths[98]}
    assert facts["lengths"]["source"] == expected | {"max": lengths[-1]}


def test_sides_that_do_not_belong_together_are_named(tmp_path, pairs):
    def warnings(sources, targets):
        return " ".join(reported(tmp_path, list(zip(sources, targets, strict=True)))["warnings"])

    a, b = zip(*pairs[:2048], strict=True)
    assert warnings(a, b) == warnings(*zip(*sorted(pairs, key=lambda pair: len(pair[0])), strict=True)) == ""
    assert "identical in 2,048 of 2,048 pairs" in warnings(a, a)
    assert "unrelated" in warnings(a, Random(0).sample(b, len(b)))
    assert "matches target line n-1" in warnings(a[:200], b[1:201])
    b = [f"{target} {source[::2]}" for source, target in pairs[:2048]]  # lengths as related as in real text
    from_1025 = warnings(a, [*b[:1024], "多", "出", *b[1024:-2]])
    assert "shifted against each other in about 1,024" in from_1025
    assert "line 1025, where source line n matches target line n+2" in from_1025


def test_distant_shifts_and_sorted_sides_are_refused_and_summaries_are_not(tmp_path, pairs):
    def refusal(sources, targets):
        config = load_config({"data": {"train": corpus_of(tmp_path, list(zip(sources, targets, strict=False)))}})
        surveyed = survey.survey(config.data, tmp_path, TASK)
        return surveyed.stats[0].alignment.badly_shifted or " ".join(surveyed.warnings)

    random = Random(0)
    words = [[random.randrange(5000) for _ in range(random.randint(4, 40))] for _ in range(2000)]
    a, b = ([" ".join(f"{letter}{word}" for word in line) for line in words] for letter in "ab")
    assert refusal(a, b) == ""
    for count in (200, 2000):  # sorted by length, every small shift matches as well as none
        assert refusal(*zip(*sorted(zip(a[:count], b, strict=False), key=lambda pair: len(pair[0])), strict=True)) == ""
    assert "matches target line n-50" in refusal(a, b[50:])
    assert "matches target line n+700" in refusal(a[700:], b)
    assert refusal(a, [" ".join(random.choices(line.split(), k=random.randint(4, 9))) for line in a]) == ""
    with pytest.raises(SeqloomError, match=r"look unrelated.*Mend the files"):
        train(tmp_path / "run", *files("train", *write_corpus(tmp_path / "a", list(zip(a, sorted(b), strict=True)))))


def test_training_refuses_shifted_sides_unless_told(tmp_path, pairs):
    shifted = [(pairs[line][0], pairs[line + 1][1]) for line in range(600)]
    settings = *files("train", *write_corpus(tmp_path / "shifted", shifted)), "train.steps=1"
    with pytest.raises(SeqloomError, match=r"source line n matches target line n-1\. Mend the files"):
        train(tmp_path / "run", *settings)
    assert not (tmp_path / "run").exists()
    train(tmp_path / "run", *settings, "data.allow_shifted=true")
    assert metrics(train(tmp_path / "run", *settings, "train.steps=2"))[-1]["step"] == 2


def test_the_tokenizer_sees_every_part_of_sorted_and_small_corpora(tmp_path, pairs, monkeypatch):
    monkeypatch.setattr(scan, "_SAMPLE_BYTES", 20_000)
    large = corpus_of(tmp_path, [*pairs[:2000], *((f"zebra {a}", b) for a, b in pairs[2000:])])
    little = corpus_of(tmp_path, [(f"quokka {a}", b) for a, b in pairs[:3]], "little") | {"weight": 1}
    source = prepared(tmp_path, {"train": [large, little], "valid": large, "vocab_size": 600}).vocabulary.source
    assert source.tokens_of(source.encode(["zebra quokka"])[0]) == ["▁zebra", "▁quokka", "</s>"]


def test_the_cache_follows_content_and_settings(tmp_path, pairs, settled):
    def folder(text, *overrides):
        return prepared(tmp_path, {"train": corpus_of(tmp_path, text)}, *overrides).store.folder

    first = folder(pairs[:100])
    assert folder([(f"{source} \r", target) for source, target in pairs[:100]]) == first
    settings = ["max_length=9", "vocab_size=300", "max_ratio=3", "deduplicate=true", "vocabulary=separate"]
    others = [folder(pairs[:100], f"data.{each}") for each in [*settings, "symbols=[<x>]", "train.prefix=say"]]
    others += [folder(pairs[1:101]), folder([("", ""), *pairs[:100]])]
    assert len({first, *others}) == 10


def test_unchanged_files_are_not_read_again_and_a_disguised_change_is_seen(tmp_path, pairs, settled, monkeypatch):
    data = {"train": corpus_of(tmp_path, pairs[:100])}
    first, before = prepared(tmp_path, data).store.folder, snapshot(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(sources.Shard, "rows", None)
        assert prepared(tmp_path, data).store.folder == first and snapshot(tmp_path) == before
    path = data["train"]["source"]
    stat = path.stat()
    path.write_bytes(path.read_bytes().replace(b"e", b"E"))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert prepared(tmp_path, data).store.folder != first


def test_interrupted_preparation_goes_on_where_it_stopped(tmp_path, pairs, monkeypatch):
    monkeypatch.setattr(sources, "CHUNK_PAIRS", 50)
    monkeypatch.setattr(prepare, "COMMIT_SECONDS", 0)
    monkeypatch.setattr(prepare, "_WORK_PER_CHECK", 0)  # or a slow check, on a busy machine, would put off a commit
    for number in range(3):
        write_corpus(tmp_path / f"part-{number}", [("", "空"), *pairs[number * 150 :][:199]])
    data = {"train": {"source": tmp_path / "part-*.en", "target": tmp_path / "part-*.zh"}, "deduplicate": True}
    unbroken = prepared(tmp_path / "unbroken", data).store
    encode, encoded = Encoder.__call__, []

    def until_line(last):
        def call(self, source, *rest):
            if source[-1] == last:
                raise KeyboardInterrupt
            encoded.extend(source)
            return encode(self, source, *rest)

        monkeypatch.setattr(Encoder, "__call__", call)

    until_line(pairs[150 + 148][0])
    with pytest.raises(KeyboardInterrupt):
        prepared(tmp_path, data)
    with next(tmp_path.glob("cache/store-*/tokens.bin")).open("ab") as file:
        file.write(b"half a chunk")
    encoded.clear()
    until_line(None)
    resumed = prepared(tmp_path, data).store
    assert len(encoded) == 300
    for name in ("tokens.bin", "starts.bin", "lengths.bin", "store.json"):
        assert (resumed.folder / name).read_bytes() == (unbroken.folder / name).read_bytes()


def test_a_file_that_changes_between_the_passes_is_refused(tmp_path, pairs):
    config = load_config("tiny", files("train", *write_corpus(tmp_path / "text", pairs[:100]))).data
    surveyed = survey.survey(config, tmp_path, TASK).holding_out()
    write_corpus(tmp_path / "text", pairs[1:101])
    with pytest.raises(SeqloomError, match="changed while it was being read"):
        prepare.prepare(surveyed, config, tmp_path)
    write_corpus(tmp_path / "text", pairs[:100])
    data = prepare.prepare(survey.survey(config, tmp_path, TASK).holding_out(), config, tmp_path)
    assert set(texts_of(data.store.pairs, data.vocabulary)) < set(pairs[:100])


@pytest.mark.processes
def test_runs_that_start_together_share_one_preparation(tmp_path):
    command = [*SEQLOOM, "data", "tiny", f"data.cache={tmp_path}", "--json"]
    both = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(2)]
    (one, said), (other, also_said) = (process.communicate() for process in both)
    assert json.loads(one) == json.loads(other) and (said + also_said).count("Training the") == 1


@pytest.mark.parametrize("name", ["tokens.bin", "starts.bin", "lengths.bin"])
@pytest.mark.parametrize("commit_seconds", [0, 1000])
def test_a_truncated_store_is_made_again(tmp_path, pairs, name, commit_seconds, monkeypatch):
    monkeypatch.setattr(prepare, "COMMIT_SECONDS", commit_seconds)
    source, target = write_corpus(tmp_path / "text", pairs[:300])
    data = {"train": {"source": source, "target": target}}
    path = prepared(tmp_path, data).store.folder / name
    whole = path.read_bytes()
    path.write_bytes(whole[:800])
    store = prepared(tmp_path, data).store
    assert path.read_bytes() == whole and len(store) == store.tallies[0].kept
