"""Marian (OPUS-MT) and Pegasus, which share BART's layout."""

from typing import Any

from seqloom.interop.families.base import PROJECTION_NAMES, STACKS, Family


def _bart_like(model_type: str, architecture: str, **takes: tuple[Any, ...]) -> dict[str, Any]:
    each = {"layers": "{}_layers", "attention_heads": "heads", "ffn_dim": "d_ff"}
    return {
        "model_type": model_type,
        "architecture": architecture,
        "takes": takes | {"norm_type": ("layer",), "output_bias": (True, False), "d_head": (None,)},
        "keys": {"d_model": "d_model", "scale_embedding": "scale_embeddings"}
        | {f"{stack}_{key}": ours.format(stack) for stack in STACKS for key, ours in each.items()},
        "activation_keys": ("activation_function",),
        "activations": {"relu": ("relu",), "gelu": ("gelu",), "swish": ("swish", "silu")},
        "constants": lambda config: {},
        "defaults": {"scale_embedding": False, "activation_function": "gelu"},
        "always_has_biases": True,
        "has_stale_output": True,
        "shared": "model.shared.weight",
        "tables": {
            "source": "model.encoder.embed_tokens.weight",
            "target": "model.decoder.embed_tokens.weight",
            "output": "lm_head.weight",
        },
        "names": PROJECTION_NAMES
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


def _export_settings(positions: int) -> dict[str, Any]:
    return {"max_position_embeddings": positions, "forced_eos_token_id": None}


MARIAN = Family(
    **_bart_like("marian", "MarianMTModel", norm=("post",), positions=("sinusoidal",)),
    size_keys={"vocab_size": "source", "decoder_vocab_size": "target"},
    export_settings=lambda special, positions, is_joint: {
        **_export_settings(positions),
        "share_encoder_decoder_embeddings": is_joint,
    },
)
PEGASUS = Family(
    **_bart_like("pegasus", "PegasusForConditionalGeneration", norm=("pre",), positions=("sinusoidal", "learned")),
    export_settings=lambda special, positions, is_joint: _export_settings(positions),
    stores_sinusoids=True,
)
