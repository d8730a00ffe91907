"""T5, T5 1.1 and Flan-T5."""

from seqloom.config import ModelConfig
from seqloom.interop.families.base import RMS_NORM_WITHOUT_BIASES, Family


def _t5_conversion(name: str, config: ModelConfig) -> tuple[float, float]:
    """T5 scales neither its embeddings nor its scores, but a tied output. Its weights can carry the difference."""
    if name in ("source", "target") or (name == "output" and config.tie_embeddings is True):
        return config.d_model**0.5, 0
    if ".query." in name:
        return config.head_dim**-0.5, 0
    return 1, 0


T5 = Family(
    model_type="t5",
    architecture="T5ForConditionalGeneration",
    takes={"positions": ("relative",), "norm": ("pre",), **RMS_NORM_WITHOUT_BIASES, "tie_embeddings": (True, "inputs")},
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
    always_ties_inputs=True,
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
    gated_names={r"\.wi\.": ".wi_1."},
    conversion=_t5_conversion,
)
