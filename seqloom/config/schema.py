"""Every setting, with its type, default and meaning. docs/settings.md is made from them."""

from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, model_validator

from seqloom.config.data import DataConfig, listed
from seqloom.config.model import ModelConfig
from seqloom.config.types import ARTIFACT, Count, Fraction, Location, Section


class TrainConfig(Section):
    steps: Count = 1000
    """The number of updates (optimizer steps)."""
    minutes: PositiveFloat | None = None
    """A [time budget](training.md#a-time-budget) for the whole command. Of this and `train.steps`, the one set last
    holds."""
    batch_tokens: Count = 4096
    """The most real target tokens or labels in an update, over all devices."""
    optimizer: Literal["adam", "muon"] = "adam"
    """`muon` is Muon on the hidden matrices, scaled to share Adam's learning rate, and Adam on the rest."""
    betas: tuple[Fraction, Fraction] = (0.9, 0.98)
    """Adam's betas."""
    eps: PositiveFloat = 1e-9
    """Adam's epsilon."""
    weight_decay: NonNegativeFloat = 0.0
    """Decoupled weight decay, as in AdamW, on matrices and embeddings."""
    schedule: Literal["noam", "constant"] = "noam"
    """After a linear warm-up, `noam` falls with the inverse square root, and `constant` stays."""
    lr: PositiveFloat | None = 2e-3
    """The peak learning rate."""
    lr_factor: PositiveFloat | None = None
    """The learning rate in the paper's form: factor × d_model^-0.5 × min(step^-0.5, step × warmup^-1.5). Of this and
    `train.lr`, the one set last holds."""
    muon_scale: PositiveFloat = 1.0
    """Muon's learning rate, as a multiple of Adam's."""
    warmup: Count = 200
    """Warm-up updates, up to the peak learning rate."""
    cooldown: Annotated[float, Field(ge=0, le=1)] = 0.0
    """The last share of the run, in which the learning rate also falls linearly to zero."""
    freeze: Annotated[list[str], BeforeValidator(lambda parts: [parts] if isinstance(parts, str) else parts)] = []  # noqa: RUF012
    """[Parts](pretrained.md#fine-tuning) that do not learn, such as `[embeddings, encoder]`."""
    clip: NonNegativeFloat = 1.0
    """Gradient clipping: the largest gradient norm, or 0 for none."""
    label_smoothing: Fraction = 0.1
    """Label smoothing, as in `F.cross_entropy`."""
    dropout_epochs: NonNegativeFloat = 0
    """Dropout rises from none to its set rates over this many epochs, in six steps, so that one setting suits short
    and long runs."""
    log_every: Count = 10
    """Updates between rows of metrics. The last update is always logged, validated and saved."""
    eval_every: Count = 200
    """Updates between validations."""
    save_every: Count = 200
    """Updates between checkpoints."""
    keep_checkpoints: Count = 3
    """How many of the newest checkpoints to keep, besides the best and the one before the cool-down."""
    best_by: str | None = None
    """What makes a model [the best](training.md#the-best-model): `loss`, or a score of the task. The default is its
    first, such as `bleu`, but `chrf` for references of under four words."""
    patience: Count | None = None
    """Early stopping: stop after this many validations in a row with no new best."""
    average: Count = 1
    """Checkpoint averaging: at the end, also try the mean of this many of the last routine checkpoints."""
    ema: Fraction = 0.0
    """The decay of an exponential moving average of the weights, such as 0.999. It is tried at each validation."""
    fork_from: Annotated[str, Field(pattern=f"^{ARTIFACT}.+")] | Location | None = Field(
        default=None, alias="from", union_mode="left_to_right"
    )
    """A checkpoint, or its [artifact](wandb.md#artifacts), to [fork](training.md#resume-extend-fork) from."""

    @property
    def cooldown_start(self) -> int:
        """The last update before the cool-down, and so the last one that a longer run would share."""
        return self.steps - round(self.cooldown * self.steps)

    @model_validator(mode="before")
    @classmethod
    def _factor_replaces_default_lr(cls, values: Any) -> Any:
        return {"lr": None, **values} if isinstance(values, dict) and values.get("lr_factor") else values

    @model_validator(mode="after")
    def _check_lr(self) -> Self:
        if (self.lr is None) == (self.lr_factor is None):
            raise ValueError("set exactly one of lr and lr_factor")
        return self


class HardwareConfig(Section):
    strategy: Literal["auto", "ddp", "zero1", "zero2", "zero3"] = "auto"
    """`auto` is the first that fits; see [scaling](scaling.md)."""
    device: Literal["auto", "cpu", "cuda", "mps"] = "auto"
    """`auto` is a CUDA GPU if there is one. On a Mac it is Apple's, `mps`, unless the trial finds the CPU faster."""
    trial: bool | Literal["auto"] = "auto"
    """Decide the next six keys by a [start-up trial](gpu.md#the-start-up-trial). `auto` is on with a GPU."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """Mixed precision: weights stay in fp32, and fp16 has loss scaling. Without the trial, `auto` is bf16 if the device
    is faster in it, and otherwise fp32. A CPU is timed for that, once for each run and processor."""
    attention: Literal["auto", "flash", "flex", "sdpa", "triton"] = "auto"
    """The [attention kernel](gpu.md#the-paths). Without the trial, `auto` is `flash` where it is sure to run. A CPU has
    only `sdpa`."""
    micro_tokens: Count | Literal["auto"] = "auto"
    """The most source plus target tokens in a micro-batch; gradient accumulation follows from it. `auto` is the most
    that fits, by trial or else by calculation. On a CPU it is at most 768 MB or 5,120 tokens, whichever is more."""
    triton: bool | Literal["auto"] = "auto"
    """Use seqloom's [Triton kernels](gpu.md#the-paths) for norms, dropout, activations, RoPE and the loss. They need a
    C compiler. Without the trial, `auto` is off."""
    compile: bool | Literal["auto"] = "auto"
    """Run torch.compile on each layer, which needs a C++ compiler. Without the trial, `auto` is off. Not with
    `zero3`."""
    cuda_graphs: bool | Literal["auto"] = "auto"
    """Replay micro-batches and the optimizer as [CUDA graphs](gpu.md#the-paths). Without the trial, `auto` is off."""
    deterministic: bool = False
    """Only repeatable CUDA kernels. The CPU is repeatable without it."""
    offload_optimizer: bool = False
    """Keep the optimizer's state, and run it, on the host. Needs ZeRO."""
    offload_parameters: bool = False
    """Keep the weights on the host. Needs `zero3`."""
    checkpoint_activations: bool = False
    """Activation checkpointing: recompute each layer in the backward pass."""
    deepspeed_config: Location | None = None
    """Your own [DeepSpeed JSON](scaling.md#your-own-deepspeed-json)."""
    memory_gb: PositiveFloat | None = None
    """The memory that `auto` plans for on each rank, if not the device's."""
    hang_minutes: NonNegativeFloat = 20
    """A run with no progress for this long prints its stacks and exits. At 0, only a wait of 30 minutes for another
    rank within an update ends it."""

    @property
    def asks_for_zero(self) -> bool:
        offloads = self.offload_optimizer or self.offload_parameters
        return self.strategy.startswith("zero") or offloads or self.deepspeed_config is not None


class WandbConfig(Section):
    mode: Literal["auto", "online", "offline", "disabled"] = "auto"
    """See [W&B](wandb.md#online-and-offline)."""
    project: str | None = None
    """Where the run goes. Naming one puts it online."""
    entity: str | None = None
    """The project's owner."""
    name: str | None = None
    """The run's name, if not its folder's."""
    samples: bool = True
    """Send sample translations and an attention picture, which hold validation text."""
    weights: bool = True
    """Send checkpoints and the model as artifacts."""
    artifact_minutes: NonNegativeFloat = 60
    """The least time between two uploads of weights, but for the last."""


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
    def hypotheses(self) -> int:
        """How many hypotheses the search holds at a time for each sentence."""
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
    """The [run folder](training.md#the-run-folder). A preset or a file makes it `runs/` and its own name."""
    seed: NonNegativeInt = 1
    """Decides the initial weights, the data order and dropout."""
    task: str = "translate"
    """`translate`, or [another task](tasks.md)."""
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    train: TrainConfig = TrainConfig()
    hardware: HardwareConfig = HardwareConfig()
    wandb: WandbConfig = WandbConfig()

    @model_validator(mode="after")
    def _check_sides(self) -> Self:
        """Translation needs both sides of each corpus. Other tasks check theirs when they open it."""
        if self.task != "translate":
            return self
        for key in ("train", "valid"):
            corpora = listed(getattr(self.data, key))
            for number, corpus in enumerate(corpora, 1):
                name = f"data.{key}.{number}" if len(corpora) > 1 else f"data.{key}"
                for side in ("source", "target"):
                    if getattr(corpus, side) is None:
                        raise ValueError(f"{name}.{side}: is missing")
        return self

    @property
    def cache(self) -> Path:
        return self.data.cache or self.out / "cache"

    def with_settings(self, section: str, **values: Any) -> Self:
        """A copy with some keys of one section changed. That section is validated again."""
        old = getattr(self, section)
        kept = {key: getattr(old, key) for key in old.model_fields_set}
        return self.model_copy(update={section: old.model_validate(kept | values, by_name=True)})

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
