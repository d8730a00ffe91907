"""Each preset's model is one that stock transformers can hold, with the same loss and gradients."""

import re

import pytest
import torch
import torch.nn.functional as F
import transformers
from support import VOCAB, gradients, random_model, random_sentences
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence

from seqloom.batch import BOS, EOS, PAD, Batch
from seqloom.config import load_config
from seqloom.config.loading import presets

SPECIAL = {"pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS, "decoder_start_token_id": BOS}
PROJECTIONS = {r"\.query\.": ".q_proj.", r"\.key\.": ".k_proj.", r"\.value\.": ".v_proj."}
MARIAN_NAMES = PROJECTIONS | {
    r"\.output\.": ".out_proj.",
    "self_attention": "self_attn",
    "cross_attention": "encoder_attn",
    r"self_residual\.\w+_norm": "self_attn_layer_norm",
    r"cross_residual\.\w+_norm": "encoder_attn_layer_norm",
    r"feed_residual\.\w+_norm": "final_layer_norm",
    "feed_forward.up": "fc1",
    "feed_forward.down": "fc2",
    r"coder\.norm": "coder.layer_norm",
}
T5GEMMA_NAMES = PROJECTIONS | {
    r"\.output\.": ".o_proj.",
    "_attention": "_attn",
    r"feed_forward\.(\w+)": r"mlp.\1_proj",
    r"(self|cross)_residual.input_norm": r"pre_\1_attn_layernorm",
    r"(self|cross)_residual.output_norm": r"post_\1_attn_layernorm",
    "feed_residual.input_norm": "pre_feedforward_layernorm",
    "feed_residual.output_norm": "post_feedforward_layernorm",
}


def renamed(model, names):
    state = {}
    for name, parameter in model.named_parameters():
        for ours, theirs in names.items():
            name = re.sub(ours, theirs, name)
        state[f"model.{name}"] = parameter
    table = state.pop("model.embeddings.shared.weight")
    return state | {f"model.{side}.embed_tokens.weight": table for side in ("encoder", "decoder")}, table


def as_marian_or_pegasus(model):
    config = model.config
    kind = transformers.MarianConfig if config.norm == "post" else transformers.PegasusConfig
    sides = {"layers": 2, "attention_heads": config.heads, "ffn_dim": config.d_ff}
    stock = kind(
        vocab_size=VOCAB,
        d_model=config.d_model,
        activation_function=config.activation,
        scale_embedding=True,
        **{f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()},
        **SPECIAL,
    )
    state, table = renamed(model, MARIAN_NAMES)
    return stock, state | {"lm_head.weight": table}


def as_t5gemma(model):
    config = model.config
    side = {
        "vocab_size": VOCAB,
        "hidden_size": config.d_model,
        "intermediate_size": config.d_ff,
        "num_hidden_layers": 2,
        "num_attention_heads": config.heads,
        "num_key_value_heads": config.heads,
        "head_dim": config.head_dim,
        "query_pre_attn_scalar": config.head_dim,
        "layer_types": ["full_attention"] * 2,
        "hidden_activation": {"swiglu": "silu", "geglu": "gelu"}[config.activation],
        "attn_logit_softcapping": None,
        "final_logit_softcapping": None,
    }
    state, table = renamed(model, T5GEMMA_NAMES)
    state = {name: value - 1 if "norm" in name else value for name, value in state.items()}  # Gemma adds 1
    stock = transformers.T5GemmaConfig(encoder=side, decoder=side, vocab_size=VOCAB, **SPECIAL)
    return stock, state | {"lm_head.out_proj.weight": table}


@pytest.mark.parametrize("preset", presets())
def test_a_stock_class_computes_the_same(preset):
    sizes = {"d_model", "heads", "d_ff", "encoder_layers", "decoder_layers", "dropout"}
    model = random_model(**load_config(preset).model.model_dump(exclude=sizes))
    config, state = (as_t5gemma if model.config.positions == "rotary" else as_marian_or_pegasus)(model)
    stock = transformers.AutoModelForSeq2SeqLM.from_config(config).eval()
    assert state.keys() <= stock.state_dict().keys()

    sources, targets = random_sentences(20, seed=1), random_sentences(20, seed=2)
    source, inputs, labels = (
        pad_sequence([torch.tensor(ids) for ids in sentences], batch_first=True)
        for sentences in (sources, [[BOS, *ids[:-1]] for ids in targets], targets)
    )
    arguments = {"input_ids": source, "attention_mask": source != PAD, "decoder_input_ids": inputs}
    logits = functional_call(stock, state, (), arguments, tie_weights=False).logits
    theirs = F.cross_entropy(logits.flatten(0, 1), labels.flatten(), ignore_index=PAD, reduction="sum")
    ours = model(Batch.from_lists(sources, targets, 64)).total
    torch.testing.assert_close(ours, theirs, rtol=1e-5, atol=0)
    torch.testing.assert_close(gradients(ours, model), gradients(theirs, model), rtol=1e-3, atol=1e-3)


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
    model = load_config(preset, ["model.dropout=0"]).model
    assert not any(value for key, value in model if "dropout" in key)
