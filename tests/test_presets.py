import pytest

from seqloom.config import load_config
from seqloom.config.loading import presets


@pytest.mark.parametrize(
    ("preset", "shape", "dropout", "steps"),
    [("base", (512, 8, 2048), 0.1, 100_000), ("big", (1024, 16, 4096), 0.3, 300_000)],
)
def test_base_and_big_are_the_papers(preset, shape, dropout, steps):
    config = load_config(preset)
    model, train = config.model, config.train
    assert (model.d_model, model.heads, model.d_ff, model.encoder_layers, model.decoder_layers) == (*shape, 6, 6)
    assert (model.norm, model.positions, model.activation, model.dropout) == ("post", "sinusoidal", "relu", dropout)
    assert (train.optimizer, train.betas, train.eps, train.weight_decay) == ("adam", (0.9, 0.98), 1e-9, 0)
    assert (train.steps, train.batch_tokens, train.label_smoothing) == (steps, 25_000, 0.1)


@pytest.mark.parametrize("preset", presets())
def test_dropout_0_leaves_no_dropout(preset):
    model = load_config(preset, ["model.dropout=0", *["model.init=run"] * (preset == "finetune")]).model
    assert not any(value for key, value in model if "dropout" in key)
