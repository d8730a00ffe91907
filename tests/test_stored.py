"""Runs saved by a released version must open, whole, in every later one. Never regenerate them."""

import json
import shutil

import pytest
from support import ROOT, make_batch, metrics

import seqloom

STORED = sorted((ROOT / "tests/stored").iterdir())


@pytest.mark.parametrize("folder", STORED, ids=lambda folder: folder.name)
def test_a_stored_run_translates_and_resumes(folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(folder, tmp_path / "copy"))
    expected = json.loads((folder / "expected.json").read_text(encoding="utf-8"))
    sides = [(folder / name).read_text(encoding="utf-8").splitlines() for name in ("text.en", "text.zh")]
    for path in ("run/model", "run/checkpoints/step-000060"):
        translator = seqloom.load(path)
        assert translator.translate(sides[0]) == expected["translations"]
        loss = translator.model(
            make_batch(translator.vocabulary.source.encode(sides[0]), translator.vocabulary.target.encode(sides[1]))
        )
        assert loss.total.item() == pytest.approx(expected["loss"], rel=1e-4)
    out = seqloom.train("run/config.yaml", "train.steps=64", "train.log_every=1")
    assert [row["train/loss"] for row in metrics(out)[-4:]] == pytest.approx(expected["next losses"], rel=1e-4)


@pytest.mark.parametrize("run", sorted(ROOT.glob("tests/stored/*/others/*/run.json")), ids=lambda run: run.parent.name)
def test_a_stored_run_of_another_kind_answers_and_resumes(run, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(run.parents[1], tmp_path / "copy"))
    name = run.parent.name
    expected = json.loads((run.parents[1] / "expected.json").read_text(encoding="utf-8"))[name]
    assert seqloom.load(f"{name}/checkpoints/step-000020").predict(expected["inputs"]) == expected["answers"]
    out = seqloom.train(f"{name}/config.yaml", "train.steps=24", "train.log_every=1")
    assert [row["train/loss"] for row in metrics(out)[-4:]] == pytest.approx(expected["next losses"], rel=1e-4)
