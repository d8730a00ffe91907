"""A CTranslate2 model, written from its own specification, which holds every layout of ours."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import nn

from seqloom.data.tokenizers.pretrained import TOKEN_LIST_FILE
from seqloom.data.tokenizers.subword import MODEL_FILE
from seqloom.data.vocabulary import SOURCE_SIDE
from seqloom.interop.positions import max_positions
from seqloom.model.attention import MultiHeadAttention
from seqloom.model.network import Stack
from seqloom.model.positions import sinusoids
from seqloom.tasks.translation import TranslationModel

LIBRARY = "ctranslate2"
WEIGHT_FILES = ("model.bin",)
FILES = (
    *WEIGHT_FILES,
    "config.json",
    *(f"{side}_vocabulary.json" for side in ("shared", "source", "target")),
    MODEL_FILE,
    SOURCE_SIDE + MODEL_FILE,
)
TOKENIZE = "source.encode(lines, out_type=str)"
TOKENIZE_AFTER_CODE = (
    "[[code, *source.encode(text, out_type=str)] for code, text in (line.split(None, 1) for line in lines)]"
)
USAGE = f"""\
import ctranslate2
from sentencepiece import SentencePieceProcessor

source = SentencePieceProcessor(f"{{folder}}/{SOURCE_SIDE}{MODEL_FILE}")
target = SentencePieceProcessor(f"{{folder}}/{MODEL_FILE}")
tokens = {TOKENIZE}
results = ctranslate2.Translator(folder).translate_batch(tokens, beam_size=5)
translations = [target.decode(result.hypotheses[0]).replace("▁", " ") for result in results]"""

_LARGEST_INT8_WEIGHT = 64  # 2 * 64 * 255 fits in 16 bits
_ACTIVATIONS = {
    "relu": "RELU",
    "gelu": "GELU",
    "swish": "SWISH",
    "swiglu": "SWISH",
    "geglu": "GELU",
    "geglu_tanh": "GELUTanh",
}
# Under `sandwich`, the norms before and after each sublayer belong to the layer.
_SANDWICH = {
    "self": ("input_layer_norm", "post_attention_layer_norm"),
    "cross": ("external_pre_encoder_attention_layer_norm", "external_post_encoder_attention_layer_norm"),
    "feed": ("pre_feedforward_layer_norm", "post_feedforward_layer_norm"),
}


def write(trained: TranslationModel, folder: Path, precision: str) -> None:
    from ctranslate2 import specs

    model = trained.model
    vocabulary = trained.vocabulary
    config = model.config
    first = model.first_class
    sandwich = config.norm == "sandwich"
    options = {
        "num_heads": config.heads,
        "head_dim": config.head_dim,
        "pre_norm": config.norm != "post",
        "pre_post_layer_norm": sandwich,
        "rms_norm": config.norm_type == "rms",
        "activation": specs.Activation[_ACTIVATIONS[config.activation]],
        "ffn_glu": config.gated,
        "relative_attention_bias": config.positions == "relative",
        "rotary_dim": config.head_dim if config.positions == "rotary" else None,
        "rotary_interleave": False,
    }
    encoder = specs.TransformerEncoderSpec(config.encoder_layers, num_heads_kv=config.heads, **options)
    decoder = specs.TransformerDecoderSpec(
        config.decoder_layers, num_heads_kv=config.heads, external_pre_post_encoder_layers=sandwich, **options
    )
    spec = specs.TransformerSpec(encoder, decoder)
    for role, table in (
        ("source", encoder.embeddings[0]),
        ("target", decoder.embeddings),
        ("output", decoder.projection),
    ):
        table.weight = _array(model.embedding(role).weight[first:])
    if model.output_bias is not None:
        decoder.projection.bias = _array(model.output_bias[first:])
    _fill_stack(encoder, model.encoder, max_positions(trained.model))
    _fill_stack(decoder, model.decoder, max_positions(trained.model))

    spec.register_source_vocabulary(vocabulary.source.tokens_of(range(first, len(vocabulary.source))))
    spec.register_target_vocabulary(vocabulary.target.tokens_of(range(first, len(vocabulary.target))))
    _, bos, eos, unk = vocabulary.target.tokens_of(vocabulary.target.special)
    spec.config.bos_token = bos
    spec.config.decoder_start_token = bos
    spec.config.eos_token = eos
    spec.config.unk_token = unk
    spec.config.add_source_eos = True
    spec.config.layer_norm_epsilon = 1e-6 if config.norm_type == "rms" else 1e-5
    spec.validate()
    if precision == "int8":
        _quantize(spec)
    else:
        spec.optimize(precision)
    spec.save(str(folder))
    for name, content in vocabulary.files.items():
        if not name.endswith(TOKEN_LIST_FILE):
            (folder / name).write_bytes(content)


def log_probs(folder: Path, sources: list[list[str]], targets: list[list[str]]) -> list[list[float]]:
    """The exported model's log-probability of each target token. Both sides end with EOS, which it adds by itself."""
    import ctranslate2

    ctranslate2.set_log_level(40)
    plain = ([tokens[:-1] for tokens in side] for side in (sources, targets))
    return [each.log_probs for each in ctranslate2.Translator(str(folder)).score_batch(*plain)]


def _quantize(spec: Any) -> None:
    """Quantizes to a smaller range than its own 127. Without VNNI, a CPU adds pairs of products in 16 bits."""
    exact = {name: value.numpy().copy() for name, value in spec.variables().items()}
    spec.optimize("int8")
    stored = spec.variables()
    for name, weight in exact.items():
        if f"{name}_scale" in stored:
            scale = stored[f"{name}_scale"].numpy()
            scale *= _LARGEST_INT8_WEIGHT / 127
            stored[name].numpy()[:] = np.rint(weight * scale[:, None])


def _fill_stack(spec: Any, stack: Stack, positions: int) -> None:
    config = stack.config
    learned = stack.positions.table
    relative = stack.positions.relative
    spec.scale_embeddings = config.scale_embeddings
    if learned or config.positions == "sinusoidal":  # its own sinusoid is another
        table = learned.weight if learned else sinusoids(torch.arange(positions), config.d_model)
        spec.position_encodings.encodings = _array(table)
    if config.norm != "post":
        _fill_norm(spec.layer_norm, stack.norm)
    layer: Any
    for theirs, layer in zip(spec.layer, stack.layers, strict=True):
        sublayers = {"self": theirs.self_attention, "feed": theirs.ffn}
        _fill_attention(theirs.self_attention, layer.self_attention)
        if relative:
            theirs.self_attention.relative_attention_bias = _array(relative.weight)
            theirs.self_attention.relative_attention_max_distance = np.int32(config.relative_distance)
        if stack.causal:
            sublayers["cross"] = theirs.attention
            _fill_attention(theirs.attention, layer.cross_attention)
        feed = layer.feed_forward
        _fill_linear(theirs.ffn.linear_0, feed.gate or feed.up)
        _fill_linear(theirs.ffn.linear_1, feed.down)
        if feed.gate:
            _fill_linear(theirs.ffn.linear_0_noact, feed.up)
        for name, sublayer in sublayers.items():
            residual = getattr(layer, f"{name}_residual")
            if config.norm == "sandwich":
                for slot, norm in zip(_SANDWICH[name], (residual.input_norm, residual.output_norm), strict=True):
                    _fill_norm(getattr(theirs, slot), norm)
            else:
                _fill_norm(sublayer.layer_norm, residual.input_norm if config.norm == "pre" else residual.sum_norm)


def _fill_attention(spec: Any, ours: MultiHeadAttention) -> None:
    """CTranslate2 fuses the projections that have the same input."""
    groups = [[ours.query, ours.key, ours.value]] if len(spec.linear) == 2 else [[ours.query], [ours.key, ours.value]]
    for linear, parts in zip(spec.linear, [*groups, [ours.output]], strict=True):
        _fill_linear(linear, *parts)


def _fill_linear(spec: Any, *parts: nn.Linear) -> None:
    spec.weight = _array(torch.cat([part.weight for part in parts]))
    if any(part.bias is not None for part in parts):
        spec.bias = _array(torch.cat([torch.zeros(len(p.weight)) if p.bias is None else p.bias for p in parts]))


def _fill_norm(spec: Any, norm: nn.Module) -> None:
    for name, value in norm.named_parameters():
        setattr(spec, {"weight": "gamma", "bias": "beta"}[name], _array(value))


def _array(value: torch.Tensor) -> Any:
    return value.detach().numpy().copy()  # it quantizes in place
