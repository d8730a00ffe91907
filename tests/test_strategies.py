"""One experiment on every layout, on real gloo ranks and real DeepSpeed."""

import json
from itertools import product

import pytest
from safetensors.torch import load_file
from support import (
    EXACT,
    ROOT,
    assert_same_experiment,
    assert_same_run,
    cli,
    cut_back,
    files,
    metrics,
    torchrun,
    train,
    train_many,
    write_corpus,
)

pytestmark = pytest.mark.processes

STRATEGIES = ["ddp", "zero1", "zero2", "zero3"]
# No rank count divides these sizes evenly.
RECIPES = {
    "adam": ["model.d_model=44", "model.heads=2", "model.d_ff=50"],
    "muon": [
        "model.d_model=44", "model.heads=2", "model.d_ff=51", "train.optimizer=muon", "train.weight_decay=0.1",
        "model={positions: rotary, norm: sandwich, norm_type: rms, activation: swiglu, tie_embeddings: false}",
    ],
}  # fmt: skip


@pytest.fixture(scope="module")
def settings(corpus):
    common = *corpus, *EXACT, "hardware.micro_tokens=200", "train.save_every=2", "train.keep_checkpoints=9"
    return {name: [*common, *recipe] for name, recipe in RECIPES.items()}


@pytest.fixture(scope="module")
def plain(settings, tmp_path_factory):
    """One process, one pass to an update."""
    return {
        name: train(tmp_path_factory.mktemp(name), *overrides, "hardware.micro_tokens=9000")
        for name, overrides in settings.items()
    }


@pytest.fixture(scope="module")
def grid(settings, tmp_path_factory):
    folder = tmp_path_factory.mktemp("grid")
    for ranks in (1, 2, 3):
        runs = {
            folder / f"{ranks}-{strategy}-{name}": [*settings[name], f"hardware.strategy={strategy}"]
            for strategy, name in product(STRATEGIES, RECIPES)
        }
        train_many(ranks, runs)
    return folder


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("strategy", STRATEGIES)
@pytest.mark.parametrize("ranks", [1, 2, 3])
def test_every_layout_gives_the_same_experiment(grid, plain, ranks, strategy, recipe):
    out = grid / f"{ranks}-{strategy}-{recipe}"
    for row in metrics(out):
        assert (row["run/ranks"], row["run/zero_stage"]) == (ranks, STRATEGIES.index(strategy))
        assert row["run/accumulation"] > 1 and row["train/grad_norm"] > 0.3
    assert_same_experiment(out, plain[recipe])


@pytest.mark.parametrize("strategy", STRATEGIES[1:])
def test_each_rank_holds_and_saves_a_fraction_of_the_optimizer(grid, plain, strategy):
    def sizes(out):
        shares = out.glob("checkpoints/step-000006/optimizer-*")
        return [sum(values.numel() for values in load_file(path).values()) for path in shares]

    [whole], shares = sizes(plain["adam"]), sizes(grid / f"3-{strategy}-adam")
    assert sum(shares) == whole and shares == pytest.approx([whole / 3] * 3, rel=0.01)


@pytest.mark.slow
def test_zero3_holds_a_fraction_of_the_weights_from_the_start():
    result = cli(command=torchrun(3, ROOT / "tests/held_weights.py"))
    assert json.loads(result.stdout) == pytest.approx({"built": 1 / 3, "trained": 1 / 3}, rel=0.02), result.stderr


def test_a_run_continues_on_its_curve_under_another_layout(grid, plain, settings, tmp_path):
    moves = {
        ("3-zero3", "ddp"): 2, ("1-ddp", "zero3"): 2, ("3-zero1", "zero2"): 2, ("3-zero2", "zero1"): 2,
        ("2-zero3", "zero1"): 3, ("2-zero2", "zero3"): 3, ("3-zero1", "ddp"): 1,
    }  # fmt: skip
    for ranks in (1, 2, 3):
        runs = {
            (cut_back(grid / f"{old}-{name}", tmp_path / f"{old}-{new}-{name}", 2), name): new
            for (old, new), name in product(moves, RECIPES)
            if moves[old, new] == ranks
        }
        train_many(ranks, {out: [*settings[name], f"hardware.strategy={new}"] for (out, name), new in runs.items()})
        for (out, name), new in runs.items():
            assert (metrics(out)[2]["run/ranks"], metrics(out)[2]["run/zero_stage"]) == (ranks, STRATEGIES.index(new))
            assert_same_experiment(out, plain[name])


@pytest.mark.slow
def test_offload_and_activation_checkpointing_change_nothing(plain, settings, tmp_path):
    options = [
        "{strategy: zero1, offload_optimizer: true}",
        "{strategy: zero2, offload_optimizer: true, checkpoint_activations: true}",
        "{strategy: zero3, offload_optimizer: true, offload_parameters: true}",
        "{strategy: zero3, offload_parameters: true, checkpoint_activations: true}",
        "{strategy: ddp, checkpoint_activations: true}",
    ]
    runs = {(tmp_path / f"{index}-{name}", name): each for index, each in enumerate(options) for name in RECIPES}
    train_many(2, {out: [*settings[name], f"hardware={each}"] for (out, name), each in runs.items()})
    for out, name in runs:
        assert_same_experiment(out, plain[name])


def test_16_bits_train_under_every_strategy(plain, settings, tmp_path):
    runs = {
        tmp_path / f"{strategy}-{precision}": [*settings["muon"], f"hardware={{{layout}}}"]
        for strategy, precision in product(STRATEGIES, ["bf16", "fp16"])
        for layout in [f"strategy: {strategy}, precision: {precision}"]
    }
    train_many(2, runs)
    for out, key in product(runs, ["train/loss", "train/grad_norm"]):
        got, expected = ([row[key] for row in metrics(each)] for each in (out, plain["muon"]))
        assert got == pytest.approx(expected, rel=0.03) and got != pytest.approx(expected, rel=1e-6), out


@pytest.mark.slow
def test_three_ranks_resume_bit_for_bit_under_every_strategy(settings, tmp_path):
    """With more than two ranks, the order in which gradients are summed shows."""
    noisy = *settings["muon"], "model.dropout=0.1", "hardware.precision=bf16"
    runs = {strategy: [*noisy, f"hardware.strategy={strategy}"] for strategy in STRATEGIES}
    train_many(3, {tmp_path / name: overrides for name, overrides in runs.items()})
    train_many(3, {cut_back(tmp_path / name, tmp_path / f"{name}-resumed", 2): runs[name] for name in runs})
    for name in runs:
        assert_same_run(tmp_path / f"{name}-resumed", tmp_path / name)


@pytest.mark.slow
def test_ranks_may_outnumber_the_sentences_of_an_update_and_of_validation(settings, pairs, tmp_path):
    few = *settings["adam"], "train.batch_tokens=8", *files("valid", *write_corpus(tmp_path / "valid", pairs[:2]))
    train_many(3, {tmp_path / name: [*few, f"hardware.strategy={name}"] for name in ("ddp", "zero3")})
    alone = train(tmp_path / "alone", *few)
    for name in ("ddp", "zero3"):
        assert_same_experiment(tmp_path / name, alone)


def test_every_rank_skips_an_update_that_overflows(settings, tmp_path):
    """One sentence to an update makes the scaled gradient large, and on one rank only."""
    tight = *settings["muon"], "train.batch_tokens=1", "hardware.precision=fp16", "train.steps=12"
    train_many(2, {tmp_path / name: [*tight, f"hardware.strategy={name}"] for name in STRATEGIES})
    train(tmp_path / "alone", *tight)
    norms = {out.name: [row["train/grad_norm"] or 0 for row in metrics(out)] for out in tmp_path.iterdir()}
    assert norms["alone"][0] == 0 < norms["alone"][-1]
    for name in STRATEGIES:
        assert norms[name] == pytest.approx(norms["alone"], rel=0.01), name
