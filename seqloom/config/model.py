"""The `model` section: a network's shape and dropout, and the model that it starts from."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, NonNegativeInt, SerializerFunctionWrapHandler, model_serializer, model_validator

from seqloom.config.types import Count, Fraction, Section, model_name


class ModelConfig(Section):
    init: Annotated[str, AfterValidator(model_name)] | None = None
    """A run, or a Hugging Face model's name or folder, to [fine-tune](pretrained.md). It gives the shape and the
    tokenizer."""
    d_model: Count = 256
    """The hidden size."""
    heads: Count = 4
    """Attention heads."""
    d_head: Count | None = None
    """A head's width, if it is not `d_model` / `heads`."""
    d_ff: Count = 1024
    """The feed-forward width."""
    encoder_layers: NonNegativeInt = 3
    """The encoder's depth."""
    decoder_layers: NonNegativeInt = 3
    """The decoder's depth."""
    norm: Literal["pre", "post", "sandwich"] = "pre"
    """Where norms stand. `sandwich` is before and after each sublayer, inside the residual connection."""
    norm_type: Literal["layer", "rms"] = "layer"
    """LayerNorm or RMSNorm."""
    positions: Literal["sinusoidal", "learned", "rotary", "relative"] = "sinusoidal"
    """The positional encoding. `rotary` is RoPE. `relative` is T5's bias on the attention scores, which rules out
    flash attention."""
    relative_buckets: Count = 32
    """The distances that `relative` tells apart."""
    relative_distance: Count = 128
    """Where its last bucket begins."""
    activation: Literal["relu", "gelu", "swish", "swiglu", "geglu", "geglu_tanh"] = "relu"
    """The feed-forward activation. Those with `glu` are gated. `geglu_tanh` approximates GELU as T5 1.1 does."""
    bias: bool = True
    """Biases in the linear layers. Keys never have one."""
    output_bias: bool = False
    """A bias on the logits, as Marian has."""
    tie_embeddings: bool | Literal["inputs"] = True
    """One table for source, target and output, or three. `inputs` ties only the first two."""
    scale_embeddings: bool = True
    """Multiply the embeddings by the root of `d_model`."""
    predict_pad: bool = True
    """Whether PAD has a share of the softmax. It has none in Marian and T5, whose own pad token is our BOS."""
    image_size: Count = 32
    """For `image`: the side, in pixels, that pictures are resized to."""
    patch_size: Count = 8
    """For `image`: a patch's side."""
    channels: Count = 3
    """For `image`: 1 for grey, 3 for colour."""
    dropout: Fraction = 0.1
    """Dropout on each sublayer's output. At 0 there is none at all, unless another dropout key is set."""
    embedding_dropout: Fraction | None = None
    """Dropout on the embeddings, if not `model.dropout`."""
    attention_dropout: Fraction = 0.0
    """Dropout on attention weights. Above 0, it rules out flash attention and FlexAttention."""
    ff_dropout: Fraction = 0.0
    """Dropout inside the feed-forward block."""

    @property
    def head_dim(self) -> int:
        return self.d_head or self.d_model // self.heads

    @property
    def gated(self) -> bool:
        return "glu" in self.activation

    @model_validator(mode="after")
    def _check_widths(self) -> Self:
        if self.init:  # the shape is to come from there
            return self
        if self.d_model % self.heads and not self.d_head:
            raise ValueError(f"heads ({self.heads}) must divide d_model ({self.d_model})")
        if self.positions == "rotary" and self.head_dim % 2:
            raise ValueError(f"rotary positions need an even d_model / heads, not {self.head_dim}")
        if self.positions == "sinusoidal" and self.d_model % 2:
            raise ValueError(f"sinusoidal positions need an even d_model, not {self.d_model}")
        if not 4 <= self.relative_buckets < 2 * self.relative_distance:
            raise ValueError("relative_buckets must be at least 4, and under twice relative_distance")
        return self

    @model_serializer(mode="wrap")
    def _leave_shape_open(self, serialize: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """Omits the shape keys that `init` is to supply. Written out, a default would seem to contradict it."""
        left_open = SHAPE_KEYS - self.model_fields_set if self.init else ()
        return {key: value for key, value in serialize(self).items() if key not in left_open}


# The keys that a set of weights depends on.
SHAPE_KEYS = frozenset(key for key in ModelConfig.model_fields if key != "init" and "dropout" not in key)
