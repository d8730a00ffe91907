"""T5Gemma."""

from collections.abc import Callable
from typing import Any

from seqloom.interop.families.base import PROJECTION_NAMES, RMS_NORM_WITHOUT_BIASES, STACKS, Family, Settings


def _in_both(settings: Callable[[str], Settings]) -> dict[str, Any]:
    return {f"{stack}.{key}": value for stack in STACKS for key, value in settings(stack).items()}


T5GEMMA = Family(
    model_type="t5gemma",
    architecture="T5GemmaForConditionalGeneration",
    takes={"positions": ("rotary",), "norm": ("sandwich",), **RMS_NORM_WITHOUT_BIASES},
    keys=_in_both(
        lambda stack: (
            {"hidden_size": "d_model", "intermediate_size": "d_ff", "num_hidden_layers": f"{stack}_layers"}
            | dict.fromkeys(["num_attention_heads", "num_key_value_heads"], "heads")
            | dict.fromkeys(["head_dim", "query_pre_attn_scalar"], "d_head")
        )
    ),
    export_settings=lambda special, positions, is_joint: _in_both(
        lambda stack: {**special, "max_position_embeddings": positions}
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
    names=PROJECTION_NAMES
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
