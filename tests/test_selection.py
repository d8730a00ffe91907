"""The best model, early stopping, averages, and a time budget."""

import json
import shutil
import tracemalloc
from itertools import pairwise

import pytest
import torch
import yaml
from sacrebleu.metrics import BLEU, CHRF
from safetensors.torch import load_file
from support import (
    EXACT,
    assert_same_run,
    cli,
    cut_back,
    files,
    metrics,
    saved_steps,
    torchrun,
    train,
    train_arguments,
    weights,
    write_corpus,
)

import seqloom
from seqloom import SeqloomError
from seqloom.config import load_config
from seqloom.metrics import Scorer
from seqloom.metrics.bleu import Bleu, Chrf


def saved(out, step, name="model"):
    return load_file(out / f"checkpoints/step-{step:06d}/{name}.safetensors")


def best_of(out):
    return json.loads((out / f"checkpoints/step-{saved_steps(out)[-1]:06d}/checkpoint.json").read_text())["best"]


def same(one, other, tolerance=0):
    torch.testing.assert_close(one, other, rtol=0, atol=tolerance)


@pytest.fixture(scope="module")
def overfitting(tmp_path_factory, pairs):
    """The validation loss falls and then rises."""
    folder = tmp_path_factory.mktemp("overfitting")
    data = [
        *files("train", *write_corpus(folder / "a", pairs[:12])),
        *files("valid", *write_corpus(folder / "b", pairs[12:20])),
    ]
    every = ["train.eval_every=5", "train.save_every=5", "train.keep_checkpoints=2", "train.best_by=loss"]
    return [*data, *every, "train.batch_tokens=100", "model.dropout=0", "train.warmup=5", "train.label_smoothing=0"]


@pytest.mark.processes
def test_patience_stops_the_run_and_the_best_model_is_kept_across_a_resume(tmp_path, overfitting, capsys):
    out = train(tmp_path / "run", *overfitting, "train.patience=3")
    losses = {row["step"]: row["valid/nll"] for row in metrics(out) if "valid/nll" in row}
    best, last = min(losses, key=losses.get), max(losses)
    assert last == best + 15 < 200 and saved_steps(out) == [best, last - 5, last]
    same(weights(out), saved(out, best))
    assert "3 validations in a row had found no better model" in capsys.readouterr().err

    assert_same_run(train(shutil.copytree(out, tmp_path / "again"), *overfitting, "train.patience=3"), out)
    two = cut_back(out, tmp_path / "two", last - 5)
    assert cli("train", *train_arguments(two, *overfitting, "train.patience=3"), command=torchrun(2)).returncode == 0
    assert metrics(two)[-1]["step"] == last
    same(weights(two), weights(out))

    kept = weights(out)
    shutil.rmtree(out / f"checkpoints/step-{best:06d}")
    assert metrics(train(out, *overfitting, "train.patience=4"))[-1]["step"] == last + 5
    same(weights(out), kept)


@pytest.mark.parametrize("metric", ["bleu", "chrf"])
def test_the_best_is_chosen_by_the_named_score(tmp_path, overfitting, metric):
    out = train(tmp_path, *overfitting, f"train.best_by={metric}", "train.steps=40")
    top = max(
        (row for row in metrics(out) if "valid/nll" in row), key=lambda row: (row[f"valid/{metric}"], -row["valid/nll"])
    )
    same(weights(out), saved(out, top["step"]))


@pytest.mark.parametrize("loss", ["deleted", "damaged", "deleted in format 2"])
def test_the_model_outlives_its_checkpoint(tmp_path, corpus, loss):
    settings = [*corpus, "train.eval_every=2", "train.save_every=2", "train.best_by=loss"]
    out = train(tmp_path, *settings, "train.steps=6")
    finished = weights(out)
    if loss == "damaged":
        (out / "checkpoints/step-000006/model.safetensors").write_text("oops")
    else:
        shutil.rmtree(out / "checkpoints/step-000006")
    if "format 2" in loss:
        (out / "model/scores.json").unlink()
    assert metrics(train(out, *settings, "train.steps=5"))[-1]["step"] == 5
    same(weights(out), finished)
    same(weights(train(out, *settings, "train.steps=8")), saved(out, 8))


def test_a_fine_tuning_must_beat_its_origin(trained, corpus, tmp_path, capsys):
    settings = [*corpus, f"model.init={trained}", "train.lr=0.5", "train.warmup=1", "train.steps=3"]
    out = train(tmp_path / "run", *settings)
    first, *_, last = metrics(out)
    assert first["step"] == 0 and first["valid/bleu"] > last["valid/bleu"]
    same(weights(out), weights(trained))
    said = capsys.readouterr().err
    assert f"BLEU {first['valid/bleu']:.2f}" in said.partition("valid before:")[2].partition("valid after:")[0]
    assert "No update validated better" in said
    assert_same_run(train(cut_back(out, tmp_path / "cut", 0), *settings), out)


def test_short_targets_are_judged_by_chrf(tmp_path, pairs, capsys):
    words = [(source, f"n{len(source)}") for source, _ in pairs[:100]]
    out = train(tmp_path / "run", *files("train", *write_corpus(tmp_path / "words", words)), "train.steps=1")
    assert load_config(out / "config.yaml").train.best_by == "chrf"
    assert "chosen by chrf; BLEU's tokenizer is 13a; most references are too short" in capsys.readouterr().err


@pytest.mark.parametrize("line", ["แมวนอนอยู่บนเสื่อ", "ແມວນອນຢູ່ເທິງເສື່ອ", "ឆ្មាដេកលើកន្ទេល", "ကြောင်အိပ်နေသည်"])
def test_a_perfect_translation_without_spaces_scores_100(line):
    scorer = Bleu([line])
    assert scorer.score([line]) == pytest.approx(100) and 0 < scorer.score([line[:-3]]) < 100
    assert "tok:char" in scorer.signature and scorer.is_meaningful


def test_scores_equal_sacrebleus_and_hold_few_references_at_once(pairs):
    references = [f"{source} and {other}" for (source, _), (other, _) in pairwise(pairs)]
    answers = [each.replace("e", "a", 1) for each in references]
    expected = {"bleu": BLEU().corpus_score(answers, [references]), "chrf": CHRF().corpus_score(answers, [references])}
    tracemalloc.start()
    found = Scorer([Bleu, Chrf], references).scores(answers)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == {name: score.score for name, score in expected.items()}
    assert peak < 6000 * len(references)


def test_a_validation_set_weighs_as_much_as_it_has_pairs(tmp_path, corpus, pairs):
    sets = {"one": pairs[700:701], "nine": pairs[701:710]}
    valid = [
        each for name, text in sets.items() for each in files(f"valid.{name}", *write_corpus(tmp_path / name, text))
    ]
    [row] = metrics(train(tmp_path / "run", *corpus[:2], *valid, "train.steps=1"))
    assert row["valid/nll"] == pytest.approx(0.1 * row["valid/one/nll"] + 0.9 * row["valid/nine/nll"])


NOISY = ["train.lr=1", "train.warmup=1", "train.best_by=loss", "train.steps=6"]  # an average beats the last weights


def test_the_moving_average_is_what_its_definition_says_and_can_win(tmp_path, corpus):
    settings = [*corpus, *NOISY, "train.ema=0.3", "train.save_every=1", "train.keep_checkpoints=9"]
    out = train(tmp_path / "run", *settings)
    state = saved(out, 1, "optimizer-00000")
    expected = {name: state[f"{name}/ema/0"].view_as(value) for name, value in saved(out, 1).items()}
    for step in range(2, 7):
        decay = min(0.3, (1 + step) / (10 + step))
        expected = {name: decay * expected[name] + (1 - decay) * value for name, value in saved(out, step).items()}
    assert best_of(out)["weights"] == "ema" and metrics(out)[-1]["valid_ema/nll"] < metrics(out)[-1]["valid/nll"]
    same(weights(out), expected, 1e-5)
    assert_same_run(train(cut_back(out, tmp_path / "resumed", 3), *settings), out)


def test_checkpoints_are_averaged_and_kept_for_it(tmp_path, corpus):
    out = train(tmp_path, *corpus, *NOISY, "train.average=3", "train.save_every=2", "train.keep_checkpoints=1")
    parts = [saved(out, step) for step in (2, 4, 6)]
    assert best_of(out)["weights"] == "average" and metrics(out)[-1]["valid_average/nll"] == best_of(out)["valid/nll"]
    same(weights(out), {name: sum(part[name] for part in parts) / 3 for name in parts[0]}, 1e-6)


@pytest.mark.processes
def test_averages_and_a_time_budget_are_the_same_under_zero(tmp_path, corpus):
    settings = [*corpus, *EXACT, "train.ema=0.9", "train.average=2", "train.save_every=4", "train.eval_every=1000"]
    sharded = train_arguments(tmp_path / "sharded", *settings, "hardware.strategy=zero3", "train.minutes=1")
    script = "import seqloom.trainer.plan.time_budget as b, seqloom.launch.cli as c; f = b.with_steps; "
    (program := tmp_path / "six.py").write_text(
        script + "b._TIMING_SHARE = 0; b.with_steps = lambda config, _: f(config, 6); c.main()"
    )
    result = cli("train", *sharded, command=torchrun(2, program))
    assert result.returncode == 0, result.stderr
    plain = train(tmp_path / "plain", *settings, "train.warmup=1")
    same(weights(tmp_path / "sharded"), weights(plain), 1e-4)
    for key in ("valid_ema/nll", "valid_average/nll"):
        assert metrics(tmp_path / "sharded")[-1][key] == pytest.approx(metrics(plain)[-1][key], rel=1e-5)


def test_a_time_budget_is_fixed_once_and_gives_the_run_of_its_steps(tmp_path, corpus):
    settings = [*corpus, "train.optimizer=muon", "train.cooldown=0.5", "train.warmup=4000", "train.lr_factor=1"]
    out = train(tmp_path / "timed", *settings, "train.minutes=0.08")
    resolved = yaml.safe_load((out / "config.yaml").read_text())["train"]
    steps = metrics(out)[-1]["step"]
    assert (resolved["steps"], resolved["minutes"], resolved["warmup"]) == (steps, None, max(1, round(steps / 5)))
    assert max(row["train/lr"] for row in metrics(out)) == pytest.approx((64 * 4000) ** -0.5)
    assert_same_run(
        train(cut_back(out, tmp_path / "resumed", saved_steps(out)[0]), *settings, "train.minutes=0.08"), out
    )
    assert_same_run(seqloom.train(out / "config.yaml", f"out={tmp_path / 'counted'}"), out)
    rows = metrics(out)
    longer = metrics(train(out, *settings, "train.minutes=0.14"))
    assert longer[:steps] == rows and len(longer) > steps
    for minutes in (0.14, 0.08):
        assert metrics(train(out, *settings, f"train.minutes={minutes}")) == longer
    assert len(metrics(train(out, *settings, f"train.steps={len(longer) + 2}"))) == len(longer) + 2
    with pytest.raises(SeqloomError, match=r"train\.minutes: starting, one update and validating take"):
        train(tmp_path / "hurried", *settings, "train.minutes=0.001")


def test_of_steps_and_minutes_the_later_holds():
    assert load_config("small", ["train.steps=5", "train.minutes=2"]).train.minutes == 2
    assert load_config("small", ["train.minutes=2", "train.steps=5"]).train.minutes is None
    assert load_config({"train": {"minutes": 2, "steps": 5}}).train.minutes is None
    assert load_config(load_config("small", ["train.minutes=2"])).train.minutes == 2
