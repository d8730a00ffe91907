"""Hugging Face models in our own, and fine-tuning."""

import json
import os
import shutil
import socket

import pytest
import torch
from safetensors.torch import load_file, save_file
from stock import open_stock, save_marian, save_t5, stock_scores
from support import (
    EXACT,
    UNK,
    assert_same_experiment,
    assert_same_run,
    cli,
    cut_back,
    files,
    make_batch,
    metrics,
    snapshot,
    train,
    train_many,
    weights,
    write_corpus,
)

import seqloom
from seqloom import SeqloomError
from seqloom.batch import Packed
from seqloom.config import SearchConfig, dump_config, load_config
from seqloom.generation.search import search
from seqloom.model.positions import sinusoids
from seqloom.tasks.translation import longest_target

KINDS = {
    "marian": (save_marian, {}),
    "marian-unscaled": (save_marian, {"scale_embedding": False, "activation_function": "gelu"}),
    "t5": (save_t5, {}),
    "t5-gated": (save_t5, {"untied": True, "feed_forward_proj": "gated-gelu", "num_decoder_layers": 1}),
}


@pytest.fixture(scope="module")
def stock(pairs, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stock")
    return {name: save(folder / name, pairs[:300], **changes) for name, (save, changes) in KINDS.items()}


@pytest.fixture(scope="module")
def sides(pairs):
    odd = [(">>zh<< ten cats", "十只猫"), ("Ünknown § signs, and 十", "ten 龘"), ("one two " * 30, "一二" * 30)]
    return [[text.strip() for text in side] for side in zip(*pairs[300:320], *odd, strict=True)]


@pytest.mark.parametrize("kind", KINDS)
def test_scores_equal_transformers(stock, sides, kind):
    assert seqloom.load(stock[kind]).score(*sides) == pytest.approx(stock_scores(stock[kind], *sides), rel=1e-5)


@pytest.mark.parametrize("kind", KINDS)
def test_greedy_search_equals_generate(stock, sides, kind):
    ours, (tokenizer, model) = seqloom.load(stock[kind]), open_stock(stock[kind])
    source = Packed.from_lists(ours.vocabulary.source.encode(sides[0]))
    limits, special = torch.full((len(sides[0]),), 30), ours.vocabulary.target.special
    found = search([ours.model], source, limits, SearchConfig(beam=1), special, allow_unknown=True)
    limits = {"max_new_tokens": 30, "min_new_tokens": 1, "forced_eos_token_id": tokenizer.eos_token_id}
    inputs = tokenizer(sides[0], padding=True, return_tensors="pt")
    outputs = model.generate(**inputs, **limits, suppress_tokens=[tokenizer.pad_token_id])
    for [best], theirs in zip(found, outputs.tolist(), strict=True):
        expected = tokenizer.convert_ids_to_tokens(theirs[1 : theirs.index(tokenizer.eos_token_id, 1)])
        assert ours.vocabulary.target.tokens_of(best.ids) == [
            piece or f"<unused_{at}>" for piece, at in zip(expected, theirs[1:], strict=False)
        ]


@pytest.mark.processes
def test_the_commands_take_a_pretrained_model(stock, pairs, tmp_path):
    source, target = write_corpus(tmp_path / "test", pairs[:4])
    translated = cli("translate", stock["marian"], "-i", source, "--beam=1", "--prefix=>>zh<<")
    assert len(translated.stdout.splitlines()) == 4, translated.stderr
    scores = cli("score", stock["t5"], "--source", source, "--target", target).stdout.split()
    assert list(map(float, scores)) == pytest.approx(stock_scores(stock["t5"], *zip(*pairs[:4], strict=True)), rel=1e-5)
    assert "bleu" in seqloom.load(stock["t5"]).evaluate(source, target, beam=1, prefix="any task:")


class RunsCode:
    def __init__(self, mark):
        self.mark = mark

    def __reduce__(self):
        return os.mkdir, (str(self.mark),)


def test_an_old_bin_file_loads_but_never_runs_code(stock, sides, tmp_path):
    folder = shutil.copytree(stock["marian"], tmp_path / "old", ignore=shutil.ignore_patterns("*.safetensors"))
    state = open_stock(stock["marian"])[1].state_dict()  # with the tied tables and the positions
    torch.save(state, folder / "pytorch_model.bin")
    assert seqloom.load(folder).score(*sides) == seqloom.load(stock["marian"]).score(*sides)
    torch.save(state | {"extra": RunsCode(tmp_path / "ran")}, folder / "pytorch_model.bin")
    with pytest.raises(SeqloomError, match="could run code"):
        seqloom.load(folder)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("kind", "change", "message"),
    [
        ("marian", {"model_type": "bart"}, "model_type is bart"),
        ("marian", {"activation_function": "tanh"}, "activation_function=tanh"),
        ("marian", {"encoder_attention_heads": 2}, "encoder_attention_heads=2"),
        ("marian", {"decoder_start_token_id": 0}, "start"),
        ("marian", {"encoder_layers": 1}, "weight model.encoder.layers.1"),
        ("marian", {"encoder_layers": 3}, "model.encoder.layers.2"),
        ("t5", {"layer_norm_epsilon": 1e-3}, "layer_norm_epsilon=0.001"),
        ("t5", {"d_ff": 50}, "damaged"),
    ],
)
def test_what_cannot_be_loaded_exactly_is_refused(stock, tmp_path, kind, change, message):
    config = shutil.copytree(stock[kind], tmp_path / "copy") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | change))
    with pytest.raises(SeqloomError, match=message):
        seqloom.load(config.parent)


def test_another_position_table_is_refused(stock, tmp_path):
    path = shutil.copytree(stock["marian"], tmp_path / "copy") / "model.safetensors"
    save_file(load_file(path) | {"model.encoder.embed_positions.weight": torch.ones(512, 32)}, path)
    with pytest.raises(SeqloomError, match="embed_positions"):
        seqloom.load(path.parent)


@pytest.mark.parametrize("form", ["a stale head", "only a head", "bf16 positions"])
def test_older_marian_files_load_as_they_were_trained(stock, sides, tmp_path, form):
    folder = shutil.copytree(stock["marian"], tmp_path / "copy")
    state = load_file(folder / "model.safetensors")
    if form == "a stale head":
        state["lm_head.weight"] = torch.randn_like(state["model.shared.weight"])
    elif form == "only a head":
        state["lm_head.weight"] = state.pop("model.shared.weight")
    else:
        state["model.encoder.embed_positions.weight"] = sinusoids(torch.arange(512), 32).bfloat16()
    save_file(state, folder / "model.safetensors")
    assert seqloom.load(folder).score(*sides) == seqloom.load(stock["marian"]).score(*sides)


def test_a_fine_tuned_model_writes_as_long_a_text_as_it_takes(stock, corpus, tmp_path):
    out = train(tmp_path, *corpus, f"model.init={stock['t5-gated']}", "train.steps=1")
    tuned = seqloom.load(out).trained
    assert longest_target(tuned) == tuned.length_stats.longest_source == 512


def test_a_mistyped_path_is_not_sent_to_the_hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket.socket, "connect", lambda *_: pytest.fail("it went to the network"))
    (tmp_path / "models").mkdir()
    for name in ("runs/en-de", "models/en-dee", "en-dee", "./other/en-de"):
        with pytest.raises(SeqloomError, match="does not exist"):
            seqloom.load(name)


@pytest.mark.parametrize("kind", ["marian", "t5-gated"])
def test_fine_tuning_starts_at_the_model_learns_and_resumes_without_it(stock, corpus, pairs, tmp_path, kind):
    origin = shutil.copytree(stock[kind], tmp_path / "origin")
    still = train(tmp_path / "still", *corpus, f"model.init={origin}", "train.steps=1", "train.lr=1e-12")
    sides = list(zip(*pairs[600:611], strict=True))
    assert seqloom.load(still).score(*sides) == pytest.approx(stock_scores(origin, *sides), rel=1e-5)

    settings = *corpus, f"model.init={origin}", "train.steps=20", "train.save_every=10", "train.lr=0.01"
    out = train(tmp_path / "run", *settings, "data.subword_sampling=0.1", "model.attention_dropout=0.1")
    assert metrics(out)[-1]["valid/nll"] < metrics(still)[-1]["valid/nll"] - 0.5
    shutil.rmtree(origin)
    shutil.rmtree(out / "cache")
    resumed = cut_back(out, tmp_path / "resumed", 10)
    assert_same_run(seqloom.train(out / "config.yaml", f"out={resumed}"), out)
    fork = train(tmp_path / "fork", *settings, "train.steps=21", f"train.from={out}/checkpoints/step-000020")
    assert [row["step"] for row in metrics(fork)] == [21]


def test_a_run_of_ours_is_an_origin_whatever_the_presets_shape_and_rate(trained, corpus, tmp_path):
    config = load_config("small", [*corpus, f"model.init={trained}", f"out={tmp_path}/run", "train.steps=2"])
    assert (config.train.optimizer, config.train.lr) == ("adam", load_config("finetune", ["model.init=x"]).train.lr)
    (queued := tmp_path / "queued.yaml").write_text(dump_config(config))  # as `submit` passes it on
    out = seqloom.train(queued, "wandb.mode=disabled")
    assert metrics(out)[-1]["valid/bleu"] > 70 and seqloom.load(out).model.config.d_model == 64
    before = snapshot(out)
    with pytest.raises(SeqloomError, match=r"model\.init: not the same content"):
        seqloom.train(queued, f"model.init={out}")
    assert snapshot(out) == before


@pytest.mark.parametrize("kind", ["marian", "t5", "ours"])
def test_new_tokens_are_whole_and_leave_the_old_ones_alone(stock, trained, corpus, tmp_path, kind):
    origin = stock.get(kind, trained)
    new = "data.symbols=[<url>]", "data.train.prefix=<2zh>", "train.steps=1", "train.lr=1e-12"
    old, grown = seqloom.load(origin), seqloom.load(train(tmp_path, *corpus, f"model.init={origin}", *new))
    size = len(old.vocabulary.target)
    for tokenizer in grown.vocabulary.tokenizers:
        assert len(tokenizer) == size + 2 and {size, size + 1} <= set(tokenizer.encode(["<2zh> see <url>"])[0])
    assert grown.vocabulary.source.encode(["nine dogs"]) == old.vocabulary.source.encode(["nine dogs"])
    table, spelling = grown.model.output_weight, old.vocabulary.target.encode(["<url>"], eos=False)[0]
    torch.testing.assert_close(table[:size], old.model.output_weight)
    torch.testing.assert_close(table[size], table[spelling].mean(0))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        (["model.d_model=128"], r"model\.d_model: .* has 64, not 128"),
        (["data.tokenizer=other.model"], "its own tokenizer"),
        (["task=lm"], "is for task=translate"),
        (["train.freeze=encodr"], "has no encodr. It has embeddings, encoder, decoder"),
        (["train.freeze=*"], "nothing to train"),
        (["train.freeze=embeddings", "data.symbols=[<url>]"], "frozen embeddings"),
        (["train.freeze=encoder", "model.init=null"], "random weights"),
    ],
)
def test_a_contradiction_is_refused(trained, corpus, tmp_path, settings, message):
    with pytest.raises(SeqloomError, match=message):
        train(tmp_path, *corpus, f"model.init={trained}", *settings)
    assert not (tmp_path / "run.json").exists()


def test_a_script_that_the_tokenizer_lacks_is_not_trained_on_as_unknown(stock, tmp_path, capsys):
    def on(target):
        sides = write_corpus(tmp_path / "text", [(f"{number} cats", target) for number in range(40)])
        return train(tmp_path / "run", *files("train", *sides), f"model.init={stock['t5']}", "train.steps=1")

    with pytest.raises(SeqloomError, match="lacks 200 of 200 target characters, such as к о"):
        on("кошки")
    on("ten cats, ten dogs ж")
    assert "40 of 800 target characters, such as ж" in capsys.readouterr().err


@pytest.mark.processes
@pytest.mark.slow
def test_every_strategy_fine_tunes_alike_and_leaves_frozen_parts_alone(stock, corpus, tmp_path):
    common = *corpus, *EXACT, "train.lr=3e-3", "train.warmup=2", "hardware.micro_tokens=600"
    recipes = {
        "marian": ["train.freeze=[encoder, decoder.layers.*.feed_forward]", "train.ema=0.5"],
        "t5": ["train.freeze=embeddings", "train.optimizer=muon", "hardware.checkpoint_activations=true"],
    }
    settings = {kind: [*common, f"model.init={stock[kind]}", *own] for kind, own in recipes.items()}
    strategies = "ddp", "zero1", "zero2", "zero3"
    runs = {tmp_path / f"{a}-{b}": [*settings[a], f"hardware.strategy={b}"] for a in settings for b in strategies}
    train_many(2, runs)
    for kind, frozen in {
        "marian": ("encoder.", "decoder.layers.0.feed_f", "decoder.layers.1.feed_f"),
        "t5": "emb",
    }.items():
        alone, first = train(tmp_path / kind, *settings[kind]), seqloom.load(stock[kind]).model.state_dict()
        for strategy in strategies:
            assert_same_experiment(out := tmp_path / f"{kind}-{strategy}", alone)
            unchanged = {name for name, value in weights(out).items() if torch.equal(value, first[name])}
            assert unchanged == {name for name in first if name.startswith(frozen)}


@pytest.mark.slow
def test_t5_small_from_the_hub_equals_transformers():
    ours, (tokenizer, model) = seqloom.load("google-t5/t5-small"), open_stock("google-t5/t5-small")
    lines = ["translate English to German: The house is wonderful.", "translate English to French: It is 3 km away."]
    outputs = model.generate(**tokenizer(lines, padding=True, return_tensors="pt"), max_new_tokens=40)
    texts = ours.translate(lines, beam=1)
    assert texts == tokenizer.batch_decode(outputs, skip_special_tokens=True)
    batch = make_batch(*(ours.vocabulary.source.encode(side[:1]) for side in (lines, texts)))
    assert UNK not in batch.labels
    theirs = model(input_ids=batch.source.ids[None] - 1, labels=batch.labels[None] - 1).logits[0]
    torch.testing.assert_close(ours.model.logits(ours.model.hidden_states(batch))[:, 1:], theirs, rtol=0, atol=1e-4)
