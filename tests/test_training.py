import json

import pytest
import torch
from safetensors.torch import load_file
from support import assert_same_run, cut_back, files, make_batch, metrics, saved_steps, train, weights, write_corpus

import seqloom
from seqloom import SeqloomError
from seqloom.config import load_config
from seqloom.trainer.schedule import dropout_scale, learning_rate


@pytest.mark.parametrize(
    "recipe", [["train.optimizer=adam"], ["train.optimizer=muon", "hardware.precision=auto"]], ids=["adam", "muon"]
)
def test_twenty_sentences_overfit(tmp_path, pairs, recipe):
    paths = write_corpus(tmp_path / "text", pairs[:20])
    data = *files("train", *paths), *files("valid", *paths)
    out = train(tmp_path / "run", *data, *recipe, "train.steps=80", "train.batch_tokens=128", "model.dropout=0")
    sources, targets = zip(*pairs[:20], strict=True)
    assert seqloom.load(out).translate(sources) == list(targets)
    assert metrics(out)[-1]["valid/bleu"] == pytest.approx(100)


def test_the_run_folder_and_its_metrics(tmp_path, corpus):
    cadence = "train.log_every=4", "train.eval_every=6", "train.save_every=2"
    out = train(tmp_path, *corpus, *cadence, "train.steps=13", "hardware.precision=auto")
    rows, config = metrics(out), load_config(out / "config.yaml")
    assert [row["step"] for row in rows] == [4, 6, 8, 12, 13]
    assert [row["step"] for row in rows if "valid/nll" in row and "valid/bleu" in row] == [6, 12, 13]
    for row in rows:
        assert row["train/lr"] == learning_rate(config, row["step"])
        assert 490 < row["train/tokens"] <= 512
        assert min(row["train/loss"], row["train/grad_norm"], row["speed/tokens_per_s"]) > 0
        assert (row["run/ranks"], row["run/zero_stage"], row["run/accumulation"]) == (1, 0, 1)
    left_open = {key for key, value in config.hardware if value == "auto"}
    assert left_open == {"device", "trial", "attention", "triton", "compile", "cuda_graphs"}  # to suit any other card
    assert saved_steps(out)[-3:] == [10, 12, 13] and len(saved_steps(out)) <= 4
    names = {path.name for path in (out / "model").iterdir()}
    assert names == {"model.safetensors", "tokenizer.model", "config.json", "scores.json"}
    assert len({path.stat().st_mode for path in (out / "model").iterdir()}) == 1


def test_the_best_checkpoint_outlives_pruning_and_a_resume(tmp_path, corpus, pairs):
    """Validation is on text that training makes less and less likely."""
    valid = files("valid", *write_corpus(tmp_path / "valid", [(source, "xyzzy" * 9) for source, _ in pairs[:5]]))
    settings = *corpus, *valid, "train.eval_every=5", "train.save_every=7", "train.keep_checkpoints=1"
    out = train(train(tmp_path / "run", *settings, "train.steps=20"), *settings, "train.steps=40")
    rows = [row for row in metrics(out) if "valid/bleu" in row]
    best = max(rows, key=lambda row: (row["valid/bleu"], -row["valid/nll"]))["step"]
    assert best < 20 and saved_steps(out) == [best, 40]


def test_without_a_validation_set_a_sample_is_held_out(tmp_path, corpus, capsys):
    train(tmp_path, *corpus[:2], "train.steps=1")
    assert "validating on 30 pairs held out" in capsys.readouterr().err


def test_clipping_scales_the_gradient_and_the_logged_norm_is_from_before(tmp_path, corpus):
    def first_moment_norm(clip):
        out = train(tmp_path / str(clip), *corpus, "train.steps=1", f"train.clip={clip}")
        state = load_file(out / "checkpoints/step-000001/optimizer-00000.safetensors")
        moments = torch.cat([value.flatten() for name, value in state.items() if "/exp_avg/" in name])
        return float(moments.norm()) / (1 - 0.9), metrics(out)[0]["train/grad_norm"]

    free, logged = first_moment_norm(0)
    assert free == pytest.approx(logged, rel=1e-4) and logged > 0.2
    assert first_moment_norm(0.1) == pytest.approx((0.1, logged), rel=1e-4)


def test_fp16_scales_the_loss_and_follows_fp32(tmp_path, corpus):
    settings = *corpus, "train.steps=8", "model.dropout=0"
    narrow, wide = (train(tmp_path / each, *settings, f"hardware.precision={each}") for each in ("fp16", "fp32"))
    manifest = json.loads((narrow / "checkpoints/step-000008/checkpoint.json").read_text())
    assert manifest["loss_scale"]["scale"] > 1000
    for key in ("train/loss", "train/grad_norm"):
        got, expected = ([row[key] for row in metrics(out)] for out in (narrow, wide))
        assert got == pytest.approx(expected, rel=0.02) and got != expected


@pytest.mark.parametrize("steps", [6, 100])
def test_a_diverged_run_stops_and_saves_nothing_bad(tmp_path, corpus, steps):
    good = train(tmp_path / "good", *corpus, "train.steps=2") / "checkpoints/step-000002"
    out = tmp_path / "wild"
    with pytest.raises(SeqloomError, match="training diverged"):
        train(out, *corpus, f"train.from={good}", "train.lr=1e30", "train.save_every=2", f"train.steps={steps}")
    assert metrics(out)[-1]["train/grad_norm"] is None
    assert not (out / "model").exists() and not (out / "checkpoints").exists()


def test_the_seed_changes_the_run(tmp_path, corpus):
    one, other = (train(tmp_path / str(seed), *corpus, "train.steps=1", f"seed={seed}") for seed in (1, 2))
    assert not torch.allclose(*(weights(out)["embeddings.shared.weight"] for out in (one, other)), atol=0.01)
    assert metrics(one)[0]["train/epoch"] != metrics(other)[0]["train/epoch"]


def test_validation_loss_is_the_plain_log_likelihood_per_token(tmp_path, corpus, pairs):
    out = train(tmp_path, *corpus, "train.steps=5")
    translator = seqloom.load(out)
    batch = make_batch(*(translator.vocabulary.target.encode(side) for side in zip(*pairs[600:611], strict=True)))
    logits = translator.model.hidden_states(batch) @ translator.model.output_weight.T
    expected = torch.nn.functional.cross_entropy(logits, batch.labels).item()
    assert metrics(out)[-1]["valid/nll"] == pytest.approx(expected, rel=1e-5)


def test_dropout_waits_for_the_repeats_and_resumes_exactly(tmp_path, corpus):
    settings = [
        *corpus,
        "train.steps=16",
        "train.save_every=8",
        "model.attention_dropout=0.1",
        "train.dropout_epochs=2",
    ]
    out = train(tmp_path / "rising", *settings)
    plain = train(tmp_path / "plain", *settings, "model.dropout=0", "model.attention_dropout=0")
    for row, other in zip(metrics(out), metrics(plain), strict=True):
        assert (row["train/loss"] == other["train/loss"]) == (row["train/epoch"] < 2 / 6)
    assert_same_run(train(cut_back(out, tmp_path / "resumed", 8), *settings), out)
    config = load_config("tiny", ["train.dropout_epochs=12"])
    assert [dropout_scale(config, epoch) for epoch in (1.9, 6, 12, 99)] == [0, 0.5, 1, 1]
