"""What a run is (`schema`, `data`, `model`), and how presets, YAML files and overrides become one (`loading`)."""

from seqloom.config.data import DataConfig
from seqloom.config.loading import ConfigSource, check, dump_config, load_config, stored_config
from seqloom.config.model import ModelConfig
from seqloom.config.schema import HardwareConfig, RunConfig, SearchConfig, TrainConfig, WandbConfig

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
