"""transformers' encoder-decoders in our terms. Each table serves loading and exporting alike."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from seqloom.config import ModelConfig

Settings = Mapping[str, Any]


@dataclass(frozen=True)
class Family:
    model_type: str
    architecture: str
    takes: Mapping[str, tuple[Any, ...]]  # the values of our options that it can hold; first, those that it implies
    keys: Mapping[str, str]  # its settings that are ours by another name. A dot leads into a section
    activation_keys: tuple[str, ...]
    activations: Mapping[str, tuple[str, ...]]  # its names for each of ours
    constants: Callable[[ModelConfig], Settings]  # its settings that we cannot vary
    defaults: Settings  # for keys that older files lack
    tables: Mapping[str, str]  # its name for the embeddings of each role
    names: Mapping[str, str]  # patterns that turn our other names into its own, in order
    shared: str | None = None  # the name under which it keeps a table that is tied
    size_keys: Mapping[str, str] = field(default_factory=lambda: {"vocab_size": "source"})
    # Its weight is ours times the first number, plus the second.
    conversion: Callable[[str, ModelConfig], tuple[float, float]] = lambda name, config: (1, 0)

    def name_of(self, ours: str) -> str:
        for pattern, replacement in self.names.items():
            ours = re.sub(pattern, replacement, ours)
        return ours


_STACKS = "encoder", "decoder"
_PROJECTIONS = {r"\.(q|k|v)(uery|ey|alue)\.": r".\1_proj."}


def _bart_like(model_type: str, architecture: str, **takes: tuple[Any, ...]) -> dict[str, Any]:
    each = {"layers": "{}_layers", "attention_heads": "heads", "ffn_dim": "d_ff"}
    return {
        "model_type": model_type,
        "architecture": architecture,
        "takes": takes | {"norm_type": ("layer",), "output_bias": (True, False), "d_head": (None,)},
        "keys": {"d_model": "d_model", "scale_embedding": "scale_embeddings"}
        | {f"{stack}_{key}": ours.format(stack) for stack in _STACKS for key, ours in each.items()},
        "activation_keys": ("activation_function",),
        "activations": {"relu": ("relu",), "gelu": ("gelu",), "swish": ("swish", "silu")},
        "constants": lambda config: {},
        "defaults": {"scale_embedding": False, "activation_function": "gelu"},
        "shared": "model.shared.weight",
        "tables": {
            "source": "model.encoder.embed_tokens.weight",
            "target": "model.decoder.embed_tokens.weight",
            "output": "lm_head.weight",
        },
        "names": _PROJECTIONS
        | {
            "^output_bias": "final_logits_bias",
            "^(en|de)coder": r"model.\1coder",
            r"\.output\.": ".out_proj.",
            "self_attention": "self_attn",
            "cross_attention": "encoder_attn",
            r"self_residual\.\w+_norm": "self_attn_layer_norm",
            r"cross_residual\.\w+_norm": "encoder_attn_layer_norm",
            r"feed_residual\.\w+_norm": "final_layer_norm",
            "feed_forward.up": "fc1",
            "feed_forward.down": "fc2",
            r"coder\.norm": "coder.layer_norm",
            "positions.table": "embed_positions",
        },
    }


MARIAN = Family(
    **_bart_like("marian", "MarianMTModel", norm=("post",), positions=("sinusoidal",)),
    size_keys={"vocab_size": "source", "decoder_vocab_size": "target"},
)
PEGASUS = Family(
    **_bart_like("pegasus", "PegasusForConditionalGeneration", norm=("pre",), positions=("sinusoidal", "learned"))
)


def _t5_conversion(name: str, config: ModelConfig) -> tuple[float, float]:
    """T5 scales neither its embeddings nor its scores, but a tied output. Its weights can carry the difference."""
    if name in ("source", "target") or (name == "output" and config.tie_embeddings is True):
        return config.d_model**0.5, 0
    return config.head_dim**-0.5 if ".query." in name else 1, 0


_NO_BIASES = {"norm_type": ("rms",), "bias": (False,), "output_bias": (False,), "scale_embeddings": (True,)}

T5 = Family(
    "t5",
    "T5ForConditionalGeneration",
    takes={"positions": ("relative",), "norm": ("pre",), **_NO_BIASES, "tie_embeddings": (True, "inputs")},
    keys={
        "d_model": "d_model",
        "d_kv": "d_head",
        "d_ff": "d_ff",
        "num_heads": "heads",
        "num_layers": "encoder_layers",
        "num_decoder_layers": "decoder_layers",
        "relative_attention_num_buckets": "relative_buckets",
        "relative_attention_max_distance": "relative_distance",
    },
    activation_keys=("feed_forward_proj",),
    activations={
        "relu": ("relu",),
        "gelu": ("gelu",),
        "swish": ("silu", "swish"),
        "swiglu": ("gated-silu", "gated-swish"),
        "geglu_tanh": ("gated-gelu", "gated-gelu_new"),
    },
    constants=lambda config: {"layer_norm_epsilon": 1e-6},
    defaults={"feed_forward_proj": "relu", "relative_attention_max_distance": 128, "layer_norm_epsilon": 1e-6},
    shared="shared.weight",
    tables={
        "source": "encoder.embed_tokens.weight",
        "target": "decoder.embed_tokens.weight",
        "output": "lm_head.weight",
    },
    names={
        r"\.layers\.": ".block.",
        r"\.(q|k|v|o)(uery|ey|alue|utput)\.": r".\1.",
        "self_attention": "layer.0.SelfAttention",
        "self_residual": "layer.0",
        "cross_attention": "layer.1.EncDecAttention",
        "cross_residual": "layer.1",
        r"^(encoder.*)feed_(forward|residual)": r"\1layer.1.\2",
        r"^(decoder.*)feed_(forward|residual)": r"\1layer.2.\2",
        r"\.residual": "",
        "forward.gate": "DenseReluDense.wi_0",
        "forward.up": "DenseReluDense.wi",
        "forward.down": "DenseReluDense.wo",
        "input_norm": "layer_norm",
        r"coder\.norm": "coder.final_layer_norm",
        "positions.relative": "block.0.layer.0.SelfAttention.relative_attention_bias",
    },
    conversion=_t5_conversion,
)


def _in_both(settings: Callable[[str], Settings]) -> dict[str, Any]:
    return {f"{stack}.{key}": value for stack in _STACKS for key, value in settings(stack).items()}


T5GEMMA = Family(
    "t5gemma",
    "T5GemmaForConditionalGeneration",
    takes={"positions": ("rotary",), "norm": ("sandwich",), **_NO_BIASES},
    keys=_in_both(
        lambda stack: (
            {"hidden_size": "d_model", "intermediate_size": "d_ff", "num_hidden_layers": f"{stack}_layers"}
            | dict.fromkeys(["num_attention_heads", "num_key_value_heads"], "heads")
            | dict.fromkeys(["head_dim", "query_pre_attn_scalar"], "d_head")
        )
    ),
    activation_keys=("encoder.hidden_activation", "decoder.hidden_activation"),
    activations={"swiglu": ("silu",), "geglu": ("gelu",), "geglu_tanh": ("gelu_pytorch_tanh",)},
    constants=lambda config: _in_both(
        lambda stack: {
            "layer_types": ["full_attention"] * getattr(config, f"{stack}_layers"),
            "attn_logit_softcapping": None,
            "final_logit_softcapping": None,
            "rms_norm_eps": 1e-6,
            "rope_parameters.rope_type": "default",
            "rope_parameters.rope_theta": 10000.0,
        }
    ),
    defaults={},
    size_keys={"vocab_size": "target", "encoder.vocab_size": "source", "decoder.vocab_size": "target"},
    tables={
        "source": "model.encoder.embed_tokens.weight",
        "target": "model.decoder.embed_tokens.weight",
        "output": "lm_head.out_proj.weight",
    },
    names=_PROJECTIONS
    | {
        "^": "model.",
        r"\.output\.": ".o_proj.",
        "_attention": "_attn",
        r"feed_forward\.(\w+)": r"mlp.\1_proj",
        r"(self|cross)_residual.input_norm": r"pre_\1_attn_layernorm",
        r"(self|cross)_residual.output_norm": r"post_\1_attn_layernorm",
        "feed_residual.input_norm": "pre_feedforward_layernorm",
        "feed_residual.output_norm": "post_feedforward_layernorm",
    },
    conversion=lambda name, config: (1, -1 if "norm" in name else 0),  # Gemma adds 1 to a norm's weight
)

FAMILIES = {family.model_type: family for family in (MARIAN, PEGASUS, T5, T5GEMMA)}


def weight_name(family: Family, ours: str, config: ModelConfig) -> str:
    return re.sub(r"\.wi\.", ".wi_1." if config.gated else ".wi.", family.name_of(ours))  # T5 numbers a gated pair


def settings_of(family: Family, config: ModelConfig) -> dict[str, Any]:
    """Its config.json's keys for the layers, with dots."""
    ours = dict(config) | {"d_head": config.head_dim}
    activation = dict.fromkeys(family.activation_keys, family.activations[config.activation][0])
    return {key: ours[option] for key, option in family.keys.items()} | activation | dict(family.constants(config))
