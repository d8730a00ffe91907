"""`doctor` names each fault that is planted, and `plot` draws what the model computes."""

import os
import re
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import cli, files, make_batch, random_model, torchrun, write_corpus

from seqloom import SeqloomError
from seqloom.batch import Batch
from seqloom.config import load_config
from seqloom.diagnostics import doctor, machine, model_plots
from seqloom.diagnostics.run_plots import draw_curves, draw_schedule
from seqloom.model.kernels import attention
from seqloom.model.probes import cross_attention_weights
from seqloom.model.transformer import Transformer
from seqloom.utils import figures


@pytest.fixture
def problems(tmp_path, pairs, capsys, monkeypatch):
    """Examines an experiment without the machine, and gives the text of each problem by its topic."""
    monkeypatch.setattr(doctor, "check_machine", lambda *_: ())

    def examine(*overrides, text=pairs[:600]):
        corpus = files("train", *write_corpus(tmp_path / "text", text))
        well = doctor.examine(load_config("tiny", [f"out={tmp_path}", *corpus, *overrides]))
        found = dict(re.findall(r"^PROBLEM ([\w-]+): (.*)\n +To mend it: \w", capsys.readouterr().out, re.MULTILINE))
        assert well == (not found)
        return found

    return examine


@pytest.mark.processes
@pytest.mark.parametrize("launch", [None, 2])
def test_a_sound_machine_and_experiment_pass(tmp_path, corpus, launch):
    options = {"command": torchrun(launch)} if launch else {}
    result = cli("doctor", "tiny", *corpus, cwd=tmp_path, **options)
    assert result.returncode == 0 and result.stdout.count("No problems found") == 1, result.stdout + result.stderr
    topics = ["torch", "driver", "GPUs", "bf16", "ranks", "DeepSpeed", "W&B", "disk", "warm-up", "data", "hardware"]
    assert re.findall(r"^(?:ok|note) +([^:]+):", result.stdout, re.MULTILINE) == [
        *topics,
        "size",
        "labels",
        "masks",
        "overfit",
    ]
    assert "2 cpu ranks summed a tensor rightly" in result.stdout and "20 of 20 sentences" in result.stdout
    inputs, labels = (
        re.search(rf"^  {name} +(.*)", result.stdout, re.MULTILINE)[1].split() for name in ("decoder input", "label")
    )
    assert [*inputs, "</s>"] == ["<s>", *labels]
    assert re.search(r"decoder\.layers\.1\.cross_attention +\[\d+, 64\] +16,576", result.stdout)


def test_identical_sides(problems, pairs):
    assert "the sides are identical" in problems(text=[(source, source) for source, _ in pairs[:600]])["data"]


def test_lines_shifted_by_one(problems, pairs):
    found = problems(text=[(pairs[line][0], pairs[line + 1][1]) for line in range(600)])
    assert found.keys() == {"data"} and "source line n matches target line n-1" in found["data"]


def test_an_unshifted_label(problems, monkeypatch):
    pack = Batch.of.__func__

    def unshifted(*sides, **options):
        batch = pack(Batch, *sides, **options)
        return replace(batch, labels=batch.target.ids)

    monkeypatch.setattr(Batch, "of", unshifted)
    found = problems()
    assert found.keys() == {"labels", "overfit"} and "not shifted" in found["labels"]


def test_a_leaking_causal_mask(problems, monkeypatch):
    within = attention.within_sentences
    monkeypatch.setattr(
        "seqloom.model.network.within_sentences",
        lambda *sides, **options: within(*sides, **options | {"causal": False}),
    )
    assert "the causal mask leaks" in problems()["masks"]


def test_a_leak_between_sentences(problems, monkeypatch):
    monkeypatch.setattr("seqloom.model.transformer.Transformer.encode", leaking_encode(Transformer.encode))
    assert "between sentences" in problems()["masks"]


def leaking_encode(encode):
    return lambda model, source: [
        type(each)(each.key, each.value + each.value.mean(0)) for each in encode(model, source)
    ]


def test_a_long_warm_up_and_a_wild_rate(problems):
    assert problems("train.warmup=4000", "train.lr=1e30").keys() == {"warm-up", "overfit"}


@pytest.mark.processes
def test_faults_of_the_machine(tmp_path, monkeypatch):
    (smi := tmp_path / "nvidia-smi").touch(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    smi.write_text("#!/bin/sh\necho 580.1")
    assert [each.topic for each in machine._devices() if each.level == "problem"] == [
        "GPUs" if torch.version.cuda else "torch"
    ]
    smi.write_text("#!/bin/sh\necho Driver/library version mismatch; exit 18")
    assert [each.text for each in machine._devices() if each.level == "problem"] == ["Driver/library version mismatch"]
    assert machine._disk(load_config("big", [f"out={tmp_path}", "train.keep_checkpoints=1e6"])).level == "problem"
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "missing0")
    assert "missing0" in machine._trial_of_ranks().text


def test_each_picture_is_written(tmp_path, trained):
    from typer.testing import CliRunner

    from seqloom.launch.cli import app

    for kind, *arguments in [
        ("curves", trained),
        ("schedule", "base"),
        ("positions", "small"),
        ("positions", trained),
        ("masks",),
        ("attention", trained, r"$\frac$ ten cats", "--layer=2"),
    ]:
        path = tmp_path / f"{kind}.png"
        result = CliRunner().invoke(app, ["plot", kind, *map(str, arguments), "-o", str(path)], catch_exceptions=False)
        assert result.stdout == f"{path}\n" and path.read_bytes().startswith(b"\x89PNG")
        path.unlink()


def test_curves_and_the_schedule_show_the_runs_own_values(tmp_path, trained):
    (other := tmp_path / "_$other$").mkdir()
    (other / "metrics.jsonl").write_text('{"step": 1, "train/lr": null}\n{"step": 2, "train/lr": 0.5}\n{"ste')
    figure = draw_curves([trained, other], ["train/lr"])
    logged, odd = figure.axes[0].lines
    np.testing.assert_equal(odd.get_ydata(), [np.nan, 0.5])
    assert figure.legends[0].get_texts()[1].get_text().endswith("_$other$")
    [planned] = draw_schedule(load_config(trained / "config.yaml")).axes[0].lines
    np.testing.assert_equal(planned.get_xydata(), logged.get_xydata())
    with pytest.raises(SeqloomError, match="no run has bleu; there are"):
        draw_curves([trained], ["bleu"])


def test_the_masks_are_the_real_ones():
    encoder, decoder, cross = (axes.images[0].get_array().astype(bool) for axes in model_plots.draw_masks().axes)
    sources, targets = np.repeat([0, 1, 2], [3, 5, 4]), np.repeat([0, 1, 2], [4, 3, 5])
    assert (encoder == (sources[:, None] == sources)).all() and (cross == (targets[:, None] == sources)).all()
    assert (decoder == np.tril(targets[:, None] == targets)).all()


def test_attention_weights_are_those_that_the_model_uses():
    model, pair = random_model().eval(), make_batch([[5, 6, 7, 2]], [[8, 9, 2]])
    attended = []
    model.decoder.layers[1].cross_attention.output.register_forward_pre_hook(lambda _, x: attended.append(x[0]))
    model.hidden_states(pair)
    values = model.encode(pair.source)[1].value
    torch.testing.assert_close(
        torch.einsum("hts,shd->thd", cross_attention_weights(model, pair)[1], values).flatten(1), attended[0]
    )


def test_a_character_that_no_font_has_is_shown_as_its_code():
    assert figures._drawable(["a\U000f1234"])[0] == ["a\\U000f1234"]


def test_a_picture_of_long_sentences_has_a_bounded_size():
    labels = [f"piece{number}" for number in range(1024)]
    figure = figures.heatmaps({"all": (torch.eye(1024), labels, labels)}, "translation", "source")
    assert max(figure.get_size_inches()) < 20 and len(figure.axes[0].get_xticklabels()) <= 60
