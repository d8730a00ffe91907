"""Every setting, with its type and default. docs/configuration.md describes them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from seqloom.config.data import DataConfig, listed
from seqloom.config.kinds import ARTIFACT, Count, Fraction, Location, Section
from seqloom.config.model import ModelConfig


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
    freeze: Annotated[list[str], BeforeValidator(lambda parts: [parts] if isinstance(parts, str) else parts)] = []  # noqa: RUF012
    clip: NonNegativeFloat = 1.0
    label_smoothing: Fraction = 0.1
    dropout_epochs: NonNegativeFloat = 0
    log_every: Count = 10
    eval_every: Count = 200
    save_every: Count = 200
    keep_checkpoints: Count = 3
    best_by: str | None = None  # the task's first metric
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
    task: str = "translate"
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    hardware: HardwareConfig = HardwareConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _check_sides(self) -> Self:
        """Other tasks may do with less, and say so when they open a corpus."""
        for key in ("train", "valid") * (self.task == "translate"):
            corpora = listed(getattr(self.data, key))
            for number, corpus in enumerate(corpora, 1):
                if missing := [side for side in ("source", "target") if getattr(corpus, side) is None]:
                    raise ValueError(f"data.{key}{f'.{number}' * (len(corpora) > 1)}.{missing[0]}: is missing")
        return self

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
