"""The `model` section: a network's shape and dropout, and the model that it starts from."""

from typing import Annotated, Any, Literal, Self

from pydantic import AfterValidator, NonNegativeInt, SerializerFunctionWrapHandler, model_serializer, model_validator

from seqloom.config.kinds import Count, Fraction, Section, model_name


class ModelConfig(Section):
    init: Annotated[str, AfterValidator(model_name)] | None = None
    d_model: Count = 256
    heads: Count = 4
    d_head: Count | None = None
    d_ff: Count = 1024
    encoder_layers: NonNegativeInt = 3
    decoder_layers: NonNegativeInt = 3
    norm: Literal["pre", "post", "sandwich"] = "pre"
    norm_type: Literal["layer", "rms"] = "layer"
    positions: Literal["sinusoidal", "learned", "rotary", "relative"] = "sinusoidal"
    relative_buckets: Count = 32
    relative_distance: Count = 128
    activation: Literal["relu", "gelu", "swish", "swiglu", "geglu", "geglu_tanh"] = "relu"
    bias: bool = True
    output_bias: bool = False
    tie_embeddings: bool | Literal["inputs"] = True
    scale_embeddings: bool = True
    predict_pad: bool = True
    image_size: Count = 32
    patch_size: Count = 8
    channels: Count = 3
    dropout: Fraction = 0.1
    embedding_dropout: Fraction | None = None  # follows `dropout`
    attention_dropout: Fraction = 0.0
    ff_dropout: Fraction = 0.0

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
        """Written out, a default would look like a request that contradicts `init`."""
        left_open = SHAPE_KEYS - self.model_fields_set if self.init else ()
        return {key: value for key, value in serialize(self).items() if key not in left_open}


# Those that a set of weights depends on.
SHAPE_KEYS = frozenset(key for key in ModelConfig.model_fields if key != "init" and "dropout" not in key)
