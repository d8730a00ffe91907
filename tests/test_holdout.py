"""Validation never sees what training has learned."""

import json
import shutil
from hashlib import sha256

import pytest
from support import files, metrics, prepared, texts_of, train, write_corpus

from seqloom import SeqloomError
from seqloom.config import load_config
from seqloom.data.survey import survey
from seqloom.tasks.base import task_of


def corpus_of(stem, pairs):
    return dict(zip(("source", "target"), write_corpus(stem, pairs), strict=True))


def held_out(folder, data):
    config = load_config({"preset": "tiny", "out": folder, "data": data})
    return survey(config.data, config.cache, task_of(config)).holding_out().held_out


def recorded(out):
    digits = json.loads((out / "run.json").read_text())["held_out"]
    return {digits[start : start + 16] for start in range(0, len(digits), 16)}


def hashes_of(pairs):
    return {sha256(f"{source}\n{target}".encode()).hexdigest()[:16] for source, target in pairs}


def test_frequent_sources_stay_in_training(tmp_path, pairs):
    frequent = [(f"reply {number % 10}", target) for number, (_, target) in enumerate(pairs[1000:1500])]
    data = {"train": corpus_of(tmp_path / "text", [*pairs[:1000], *frequent])}
    assert prepared(tmp_path, data).tallies[0].dropped["held_out"] == len(held_out(tmp_path, data).sources) == 50


def test_a_held_out_pair_is_not_trained_in_reverse(tmp_path, pairs):
    forward = corpus_of(tmp_path / "text", pairs[:400])
    backward = {"source": forward["target"], "target": forward["source"], "prefix": "<en>"}
    data = {"train": [forward | {"prefix": "<zh>"}, backward]}
    found = prepared(tmp_path, data)
    trained = {(a.partition(" ")[2], b) for a, b in texts_of(found.store.pairs, found.vocabulary)}
    held = [pair for each in held_out(tmp_path, data).sets for pair in each]
    assert len(held) > 35 and len(trained) >= 700
    assert not any(pair in trained or pair[::-1] in trained for pair in held)


def test_a_fine_tuning_holds_out_nothing_that_its_origin_learned(tmp_path, pairs):
    def run(name, text, *more):
        corpus = files("train", *write_corpus(tmp_path / f"{name}-text", text))
        return train(tmp_path / name, *corpus, "train.steps=1", *more)

    origin = run("origin", pairs[:400])
    init = f"model.init={origin}/model"
    assert recorded(run("same", pairs[:400], init)) == recorded(origin)

    grown = run("grown", pairs[:800], init)
    chosen, unlearned = recorded(grown), recorded(origin) | hashes_of(pairs[400:800])
    assert len(chosen) == 40 and chosen <= unlearned
    shutil.rmtree(origin)
    assert metrics(run("grown", pairs[:800], init, "train.steps=2"))[-1]["step"] == 2 and recorded(grown) == chosen

    validated = run("validated", pairs[:400], *files("valid", *write_corpus(tmp_path / "valid", pairs[900:910])))
    with pytest.raises(SeqloomError, match=r"would be held out: set data\.valid"):
        run("part", pairs[:200], f"model.init={validated}")


def test_a_pattern_that_takes_in_the_validation_files_is_refused(tmp_path, pairs):
    write_corpus(tmp_path / "train", pairs[:100])
    valid = files("valid", *write_corpus(tmp_path / "dev", pairs[100:110]))
    with pytest.raises(SeqloomError, match=r"takes in .*dev\.en, which is in data\.valid"):
        train(tmp_path / "run", *files("train", tmp_path / "*.en", tmp_path / "*.zh"), *valid)
