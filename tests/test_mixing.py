"""Whole runs on several corpora, streams and other vocabularies."""

from dataclasses import replace

import pytest
import yaml
from support import (
    EXACT,
    assert_same_experiment,
    assert_same_run,
    cli,
    cut_back,
    metrics,
    torchrun,
    train,
    train_arguments,
    write_corpus,
)

import seqloom
from seqloom import SeqloomError
from seqloom.data import scan
from seqloom.data.prefixes import resolve_prefixes
from seqloom.data.tokenizers.training import train_bpe
from seqloom.tasks.translation import encode_in_parts


def table(path, pairs, **options):
    path.write_text("".join(f"{source}\t{target}\n" for source, target in pairs), encoding="utf-8")
    return {"path": str(path), "source": 0, "target": 1, **options}


def setting(key, value):
    return f"data.{key}={yaml.safe_dump(value, default_flow_style=True, width=10**6).strip()}"


def parts_of(translator, line, prefix=""):
    return encode_in_parts(translator.trained, resolve_prefixes([line], translator.vocabulary, prefix))[0]


@pytest.mark.processes
def test_one_model_learns_two_targets_by_prefix(tmp_path, pairs):
    tasks = {"zh": pairs[:40], "up": [(source, source.upper()) for source, _ in pairs[:40]]}
    corpora = {name: table(tmp_path / name, text, prefix=f"<2{name}>") for name, text in tasks.items()}
    settings = [setting("train", corpora), setting("valid", corpora), "model.dropout=0", "train.optimizer=muon"]
    out = train(tmp_path / "run", *settings, "train.steps=100", "train.cooldown=0.3")
    last = metrics(out)[-1]
    assert last["valid/zh/bleu"] > 90 and last["valid/bleu"] == (last["valid/zh/bleu"] + last["valid/up/bleu"]) / 2

    translator, (source, target) = seqloom.load(out), pairs[0]
    assert translator.translate([f"<2zh> {source}", f"<2up> {source}", "<2up>"]) == [target, source.upper(), ""]
    assert cli("translate", out, "--prefix", "<2up>", stdin=f"{source}\n\n").stdout == f"{source.upper()}\n\n"
    parts = parts_of(translator, f"<2up> {'. '.join([source] * 20)}")
    assert len(parts) == 20 and all(translator.vocabulary.source.tokens_of(ids)[1] == "<2up>" for ids in parts)
    for use in (translator.translate, lambda lines: translator.score(lines, lines)):
        with pytest.raises(SeqloomError, match="line 3: no prefix, though every line in training had one of <2up>"):
            use([f"<2up> {source}", "", source])
    with pytest.raises(SeqloomError, match="trained with <2up>, <2zh>, not with <2fr>"):
        translator.translate([source], prefix="<2fr>")
    assert translator.evaluate(corpora["zh"], beam=1)["bleu"] == pytest.approx(last["valid/zh/bleu"])
    with pytest.raises(SeqloomError, match="<2up> is asked for, but the corpus has <2zh>"):
        translator.evaluate(corpora["zh"], prefix="<2up>")
    for prefix, problem in (("", "line 1: no prefix"), ("<2fr>", "prefix: the model was trained with <2up>, <2zh>")):
        with pytest.raises(SeqloomError, match=rf"data\.valid: set zh: {problem}"):
            train(
                tmp_path / "other",
                setting("train", corpora),
                setting("valid", {"zh": corpora["zh"] | {"prefix": prefix}}),
            )
    for change, named in (("weight=2", "weights"), ("prefix=<other>", "prefixes")):
        with pytest.raises(SeqloomError, match=f"the corpora's {named}: was"):
            train(out, *settings, "train.steps=100", "train.cooldown=0.3", f"data.train.zh.{change}")


def test_an_unlisted_prefix_reaches_every_part_of_a_long_line(trained):
    translator = seqloom.load(trained)
    vocabulary = replace(translator.vocabulary, accepts_any_prefix=True)
    translator.trained = replace(translator.trained, vocabulary=vocabulary)
    parts = parts_of(translator, "ten cats. " * 20, prefix="say:")
    assert [vocabulary.source.decode(ids) for ids in parts] == ["say: ten cats."] * 20


@pytest.mark.processes
def test_a_sampled_stream_with_separate_vocabularies_resumes_on_any_ranks(tmp_path, pairs):
    for number in range(3):
        write_corpus(tmp_path / f"part-{number}", pairs[number * 70 :][:70])
    shards = {"source": f"{tmp_path}/part-*.en", "target": f"{tmp_path}/part-*.zh", "prefix": "say:"}
    settings = [setting("train", shards), "data.stream=true", "data.subword_sampling=0.1", "data.vocabulary=separate"]
    settings += ["model.dropout=0", "train.steps=8", "train.save_every=4"]
    out = train(tmp_path / "whole", *settings)
    assert_same_run(train(cut_back(out, tmp_path / "again", 4), *settings), out)
    two = cut_back(out, tmp_path / "two", 4)
    assert cli("train", *train_arguments(two, *settings), command=torchrun(2)).returncode == 0
    assert_same_experiment(two, out)

    translator = seqloom.load(out)
    assert translator.vocabulary.source.id_of("一") == 3 != translator.vocabulary.target.id_of("一")
    assert parts_of(translator, "ten") == parts_of(translator, "say: ten")


@pytest.mark.processes
def test_a_data_set_streams_to_two_ranks_and_the_model_knows_its_longest_source(tmp_path, pairs, monkeypatch):
    import datasets

    monkeypatch.setattr(scan, "_HEAD_PAIRS", 20)
    ordered = sorted(pairs[:200], key=lambda pair: len(pair[0]))
    datasets.Dataset.from_list([{"en": a, "zh": b} for a, b in ordered]).to_parquet(tmp_path / "set/train.parquet")
    settings = [
        setting("train", {"dataset": str(tmp_path / "set"), "source": "en", "target": "zh"}),
        "data.stream=true",
    ]
    translator = seqloom.load(train(tmp_path / "one", *settings, *EXACT))
    assert translator.trained.length_stats.longest_source == max(
        map(len, translator.vocabulary.source.encode([a for a, _ in ordered]))
    )
    assert cli("train", *train_arguments(tmp_path / "two", *settings, *EXACT), command=torchrun(2)).returncode == 0
    assert [row["run/ranks"] for row in metrics(tmp_path / "two")] == [2] * 6


def test_a_run_keeps_to_the_users_own_tokenizer(tmp_path, pairs, corpus):
    (own := tmp_path / "own.model").write_bytes(train_bpe([a for a, _ in pairs[:99]], 333).proto)
    settings = [*corpus, f"data.tokenizer={own}", "train.steps=2"]
    out = train(tmp_path / "run", *settings)
    assert (out / "model/tokenizer.model").read_bytes() == own.read_bytes()
    with pytest.raises(SeqloomError, match="does not keep <sep> whole"):
        train(tmp_path / "other", *settings, "data.symbols=[<sep>]")
    own.write_bytes(train_bpe([a for a, _ in pairs[:99]], 334).proto)
    with pytest.raises(SeqloomError, match=r"data\.tokenizer: not the same content"):
        train(out, *settings)
    with pytest.raises(SeqloomError, match="a fork keeps the tokenizer"):
        train(tmp_path / "fork", *settings, "train.steps=4", f"train.from={out}/checkpoints/step-000002")
