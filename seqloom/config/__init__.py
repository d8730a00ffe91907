"""What a run is (`schema`), and how presets, YAML files and overrides become one (`loading`)."""

from seqloom.config.loading import ConfigSource, check, dump_config, load_config
from seqloom.config.schema import (
    DataConfig,
    HardwareConfig,
    ModelConfig,
    RunConfig,
    SearchConfig,
    TextFiles,
    TrainConfig,
    WandbConfig,
)

__all__ = [
    "ConfigSource",
    "DataConfig",
    "HardwareConfig",
    "ModelConfig",
    "RunConfig",
    "SearchConfig",
    "TextFiles",
    "TrainConfig",
    "WandbConfig",
    "check",
    "dump_config",
    "load_config",
]
