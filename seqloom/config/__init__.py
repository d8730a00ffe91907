"""What a run is (`schema`, `data`), and how presets, YAML files and overrides become one (`loading`)."""

from seqloom.config.data import DataConfig
from seqloom.config.loading import ConfigSource, check, dump_config, load_config, stored_config
from seqloom.config.schema import HardwareConfig, ModelConfig, RunConfig, SearchConfig, TrainConfig, WandbConfig

__all__ = [
    "ConfigSource",
    "DataConfig",
    "HardwareConfig",
    "ModelConfig",
    "RunConfig",
    "SearchConfig",
    "TrainConfig",
    "WandbConfig",
    "check",
    "dump_config",
    "load_config",
    "stored_config",
]
