import pytest
import torch
from support import LAYOUTS, TRANSLATION_PRESETS, gradients, make_batch, random_model, random_sentences, train

from seqloom import SeqloomError
from seqloom.config import load_config
from seqloom.device import Cpu
from seqloom.model.transformer import Transformer
from seqloom.trainer.engine import hardware
from seqloom.trainer.engine.hardware import choose
from seqloom.trainer.engine.memory import parameter_count, state_bytes, token_bytes

THREE_B = "model={d_model: 2048, heads: 32, d_ff: 8192, encoder_layers: 24, decoder_layers: 24}"


def chosen(gigabytes, *overrides, ranks=8):
    config = load_config("big", [THREE_B, *overrides])
    return config, choose(config, config.hardware, ranks, gigabytes * 2**30, torch.device("cuda"), bf16=True)


@pytest.mark.parametrize(("gigabytes", "strategy"), [(80, "ddp"), (48, "zero1"), (40, "zero2"), (24, "zero3")])
def test_auto_takes_the_cheapest_strategy_and_the_largest_micro_batch_that_fit(gigabytes, strategy):
    config, settings = chosen(gigabytes)
    assert settings.strategy == strategy
    used = state_bytes(parameter_count(config), settings, 8) + settings.micro_tokens * token_bytes(config, settings)
    assert used <= 0.8 * gigabytes * 2**30 < used + 1024 * token_bytes(config, settings)


@pytest.mark.parametrize(
    ("gigabytes", "overrides", "message"),
    [
        (8, [], "do not fit 8 x 8.0 GB"),
        (24, ["hardware.compile=true"], "do not fit"),
        (80, ["hardware={strategy: zero3, compile: true}"], "hardware.compile works with"),
        (80, ["hardware={strategy: ddp, offload_optimizer: true}"], "offload_optimizer works with"),
    ],
)
def test_what_cannot_work_is_refused(gigabytes, overrides, message):
    with pytest.raises(SeqloomError, match=message):
        chosen(gigabytes, *overrides)


@pytest.mark.parametrize("preset", TRANSLATION_PRESETS)
def test_parameters_are_counted_without_building_the_model(preset):
    config = load_config(preset)
    with torch.device("meta"):
        model = Transformer(config.model, config.data.vocab_size, config.data.max_length)
    assert parameter_count(config) == pytest.approx(sum(p.numel() for p in model.parameters()), rel=0.02)


@pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_the_estimate_covers_what_a_pass_really_keeps(options, precision):
    model = random_model(d_model=64, d_ff=256, dropout=0.1, **options)
    config = load_config({"model": model.config.model_dump(), "hardware": {"precision": precision}})
    sentences = sorted(random_sentences(400, seed=1, longest=40), key=len)
    batch, kept = make_batch(sentences, sentences), {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with (
        torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor),
        torch.autocast("cpu", enabled=precision == "bf16"),
    ):
        model(batch)
    assert 1 <= token_bytes(config, config.hardware) * 2 * len(batch.labels) / sum(kept.values()) < 2


def test_activation_checkpointing_repeats_the_dropout_masks():
    model = random_model(dropout=0.2, attention_dropout=0.2)
    batch = make_batch(random_sentences(9, seed=1), random_sentences(9, seed=2))
    calls, found = [], []
    model.decoder.layers[0].self_attention.register_forward_hook(
        lambda *_: calls.append(model.decoder.checkpoint_activations)
    )
    for model.decoder.checkpoint_activations in (False, True):
        torch.manual_seed(0)
        found.append(gradients(model(batch).total, model))
    assert calls == [False, True, True]
    torch.testing.assert_close(*found)


def test_auto_precision_is_timed_once_for_a_run_on_its_processor(tmp_path, corpus, monkeypatch):
    def precision(faster, steps):
        monkeypatch.setattr(hardware, "bf16_is_faster", lambda *_: faster)
        out = train(tmp_path, *corpus, "hardware.precision=auto", f"train.steps={steps}")
        return load_config(out / "config.yaml").hardware.precision

    assert [precision(True, 1), precision(False, 2)] == ["bf16", "bf16"]
    monkeypatch.setattr(Cpu, "identity", lambda *_: "another")
    assert precision(False, 3) == "fp32"


def test_graphs_are_refused_without_a_gpu(tmp_path):
    with pytest.raises(SeqloomError, match=r"hardware\.cuda_graphs needs a GPU"):
        train(tmp_path, "hardware.cuda_graphs=true")
