"""What a model family is: one of transformers' encoder-decoders in our terms, for loading and exporting alike."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

from seqloom.config import ModelConfig

Settings = Mapping[str, Any]

STACKS = "encoder", "decoder"
PROJECTION_NAMES = {r"\.(q|k|v)(uery|ey|alue)\.": r".\1_proj."}
RMS_NORM_WITHOUT_BIASES = {
    "norm_type": ("rms",),
    "bias": (False,),
    "output_bias": (False,),
    "scale_embeddings": (True,),
}


@dataclass(frozen=True, kw_only=True)
class Family:
    """How one family's config.json and weights correspond to ours. "Its" is the family's."""

    model_type: str
    architecture: str
    takes: Mapping[str, tuple[Any, ...]]  # the values of our options that it can hold; first, those that it implies
    keys: Mapping[str, str]  # its settings that are ours by another name. A dot leads into a section
    activation_keys: tuple[str, ...]
    activations: Mapping[str, tuple[str, ...]]  # its names for each of ours
    constants: Callable[[ModelConfig], Settings]  # its settings that we cannot vary
    defaults: Settings  # for keys that older files lack
    tables: Mapping[str, str]  # its name for the embeddings of each role
    names: Mapping[str, str]  # patterns that turn our other names into its own, in order
    gated_names: Mapping[str, str] = field(default_factory=dict)  # further patterns, for a gated feed-forward
    shared: str | None = None  # the name under which it keeps a table that is tied
    size_keys: Mapping[str, str] = field(default_factory=lambda: {"vocab_size": "source"})
    # Its weight is ours times the first number, plus the second.
    conversion: Callable[[str, ModelConfig], tuple[float, float]] = lambda name, config: (1, 0)
    # Further keys of an export's config.json, from its special tokens' keys, its most positions and `is_joint`.
    export_settings: Callable[[Settings, int, bool], Settings] = lambda special, positions, is_joint: {}
    always_has_biases: bool = False  # so an export of a model without them gets zeros
    stores_sinusoids: bool = False  # as a table among its weights
    always_ties_inputs: bool = False  # so `shared` alone holds both input tables
    has_stale_output: bool = False  # its old files may hold an unused output table beside a tied one

    def weight_name(self, ours: str, config: ModelConfig) -> str:
        """Its name for one of our weights."""
        patterns = {**self.names, **self.gated_names} if config.gated else self.names
        for pattern, replacement in patterns.items():
            ours = re.sub(pattern, replacement, ours)
        return ours

    def layer_settings(self, config: ModelConfig) -> dict[str, Any]:
        """Its config.json's keys for the layers, with dots."""
        ours = dict(config) | {"d_head": config.head_dim}
        renamed = {key: ours[option] for key, option in self.keys.items()}
        activation = dict.fromkeys(self.activation_keys, self.activations[config.activation][0])
        return renamed | activation | dict(self.constants(config))
