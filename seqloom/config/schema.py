"""Every setting, with its type and default. docs/configuration.md describes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from seqloom.config.data import DataConfig
from seqloom.config.kinds import Count, Fraction, Location, Section

ARTIFACT = "wandb://"  # begins the name of a W&B artifact, where a folder could stand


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
    minutes: PositiveFloat | None = None
    batch_tokens: Count = 4096
    optimizer: Literal["adam", "muon"] = "adam"
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    eps: PositiveFloat = 1e-9
    weight_decay: NonNegativeFloat = 0.0
    schedule: Literal["noam", "constant"] = "noam"
    lr: PositiveFloat | None = 2e-3
    lr_factor: PositiveFloat | None = None
    muon_scale: PositiveFloat = 1.0
    warmup: Count = 200
    cooldown: Annotated[float, Field(ge=0, le=1)] = 0.0
    clip: NonNegativeFloat = 1.0
    label_smoothing: Fraction = 0.1
    dropout_epochs: NonNegativeFloat = 0
    log_every: Count = 10
    eval_every: Count = 200
    save_every: Count = 200
    keep_checkpoints: Count = 3
    best_by: Literal["bleu", "chrf", "loss"] = "bleu"
    patience: Count | None = None
    average: Count = 1
    ema: Fraction = 0.0
    fork_from: Annotated[str, Field(pattern=f"^{ARTIFACT}.+")] | Location | None = Field(
        default=None, alias="from", union_mode="left_to_right"
    )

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
    samples: bool = True
    weights: bool = True
    artifact_minutes: NonNegativeFloat = 60


class SearchConfig(Section):
    """How to translate. It is given with each call, and is no part of a run."""

    beam: Count = 5
    length_penalty: NonNegativeFloat = 1.0
    batch_tokens: Count = 8192
    prefix: str = ""
    n_best: Count = 1
    sample: bool = False
    temperature: PositiveFloat = 1.0
    top_k: Count | None = None
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    seed: NonNegativeInt = 1

    @property
    def width(self) -> int:
        """Hypotheses at a time, for each sentence."""
        return self.n_best if self.sample else max(self.beam, self.n_best)

    @model_validator(mode="after")
    def _check_method(self) -> Self:
        given = self.model_fields_set
        if not self.sample and (unused := sorted(given & {"temperature", "top_k", "top_p"})):
            raise ValueError(f"{unused[0]} needs sample")
        if "beam" in given and self.beam > 1 and self.sample:
            raise ValueError("sampling has no beam; n_best gives several samples")
        if "beam" in given and self.beam < self.n_best and not self.sample:
            raise ValueError(f"n_best ({self.n_best}) cannot exceed beam ({self.beam})")
        return self


class RunConfig(Section):
    out: Location = Field(default=Path("runs/run"), validate_default=True)
    seed: NonNegativeInt = 1
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    hardware: HardwareConfig = HardwareConfig()
    wandb: WandbConfig = WandbConfig()

    @property
    def cache(self) -> Path:
        return self.data.cache or self.out / "cache"

    def with_settings(self, section: str, **values: Any) -> Self:
        """A copy with some keys of one section changed, unchecked."""
        return self.model_copy(update={section: getattr(self, section).model_copy(update=values)})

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
