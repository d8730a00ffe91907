"""Every setting, with its type and default. docs/configuration.md describes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

# Through float, so that `1e5` is a count too; a fraction is still refused.
Count = Annotated[int, Field(gt=0), BeforeValidator(TypeAdapter(float).validate_python)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class TextFiles(Section):
    source: Location
    target: Location


class DataConfig(Section):
    train: TextFiles | Literal["synthetic"] | None = None
    valid: TextFiles | None = None
    vocab_size: Annotated[Count, Field(ge=300)] = 8000  # 260 pieces are bytes and special symbols
    max_length: Annotated[Count, Field(ge=2)] = 256

    @field_validator("train", mode="wrap")
    @classmethod
    def _files_unless_synthetic(cls, value: Any, _: ValidatorFunctionWrapHandler) -> Any:
        # A union would report the errors of each of its members.
        return value if value in (None, "synthetic") else TextFiles.model_validate(value)


class ModelConfig(Section):
    d_model: Count = 256
    heads: Count = 4
    d_ff: Count = 1024
    encoder_layers: Count = 3
    decoder_layers: Count = 3
    norm: Literal["pre", "post", "sandwich"] = "pre"
    norm_type: Literal["layer", "rms"] = "layer"
    positions: Literal["sinusoidal", "learned", "rotary"] = "sinusoidal"
    activation: Literal["relu", "gelu", "swiglu", "geglu"] = "relu"
    bias: bool = True
    tie_embeddings: bool = True
    dropout: Fraction = 0.1
    embedding_dropout: Fraction | None = None  # follows `dropout`
    attention_dropout: Fraction = 0.0
    ff_dropout: Fraction = 0.0

    @property
    def head_dim(self) -> int:
        return self.d_model // self.heads

    @model_validator(mode="after")
    def _check_widths(self) -> Self:
        if self.d_model % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide d_model ({self.d_model})")
        if self.positions == "rotary" and self.head_dim % 2:
            raise ValueError(f"rotary positions need an even d_model / heads, not {self.head_dim}")
        if self.positions == "sinusoidal" and self.d_model % 2:
            raise ValueError(f"sinusoidal positions need an even d_model, not {self.d_model}")
        return self


class TrainConfig(Section):
    steps: Count = 1000
    batch_tokens: Count = 4096
    optimizer: Literal["adam", "muon"] = "adam"
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    eps: PositiveFloat = 1e-9
    weight_decay: NonNegativeFloat = 0.0
    schedule: Literal["noam"] = "noam"
    lr: PositiveFloat | None = 2e-3
    lr_factor: PositiveFloat | None = None
    warmup: Count = 200
    cooldown: Annotated[float, Field(ge=0, le=1)] = 0.0
    clip: NonNegativeFloat = 1.0
    label_smoothing: Fraction = 0.1
    log_every: Count = 10
    eval_every: Count = 200
    save_every: Count = 200
    keep_checkpoints: Count = 3
    fork_from: Location | None = Field(default=None, alias="from")

    @property
    def cooldown_start(self) -> int:
        """The last update at the full rate, and so the last one that a longer run shares."""
        return self.steps - round(self.cooldown * self.steps)

    @model_validator(mode="before")
    @classmethod
    def _factor_replaces_default_rate(cls, values: Any) -> Any:
        return {"lr": None, **values} if isinstance(values, dict) and values.get("lr_factor") else values

    @model_validator(mode="after")
    def _check_rate(self) -> Self:
        if (self.lr is None) == (self.lr_factor is None):
            raise ValueError("set exactly one of lr and lr_factor")
        return self


class HardwareConfig(Section):
    strategy: Literal["auto", "ddp", "zero1", "zero2", "zero3"] = "auto"
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    micro_tokens: Count | Literal["auto"] = "auto"
    compile: bool | Literal["auto"] = "auto"
    deterministic: bool = False
    offload_optimizer: bool = False
    offload_parameters: bool = False
    checkpoint_activations: bool = False
    deepspeed_config: Location | None = None
    memory_gb: PositiveFloat | None = None
    hang_minutes: NonNegativeFloat = 20


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    project: str | None = None
    entity: str | None = None
    name: str | None = None


class SearchConfig(Section):
    """How to translate. It is given with each call, and is no part of a run."""

    beam: Count = 5
    length_penalty: NonNegativeFloat = 1.0
    batch_tokens: Count = 8192


class RunConfig(Section):
    out: Location = Field(default=Path("runs/run"), validate_default=True)
    seed: NonNegativeInt = 1
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    hardware: HardwareConfig = HardwareConfig()
    wandb: WandbConfig = WandbConfig()

    def as_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json", by_alias=True)

    def flat(self) -> dict[str, Any]:
        """The settings by dotted key, such as `train.lr`."""
        return flatten(self.as_dict())


def flatten(settings: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in settings.items():
        flat |= flatten(value, f"{prefix}{key}.") if isinstance(value, dict) else {prefix + key: value}
    return flat
