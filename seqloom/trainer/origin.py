"""`model.init`: the trained model that a run starts from, with its shape and its tokenizer."""

from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from seqloom.config import ModelConfig, RunConfig
from seqloom.config.model import SHAPE_KEYS
from seqloom.console import say
from seqloom.data.cache import entry, making
from seqloom.data.vocabulary import Vocabulary
from seqloom.errors import SeqloomError
from seqloom.inference.folder import CONFIG, StoredModel, save_model
from seqloom.inference.predictor import Predictor
from seqloom.loading import load_one
from seqloom.tasks import find_task

_LEAST_VOCAB_SIZE = 300


class Origin:
    """It is opened only when needed, so a run that has saved can do without it."""

    def __init__(self, config: RunConfig) -> None:
        self._config = config

    def settle(self, earlier: RunConfig | None = None) -> RunConfig:
        """The config with its origin's shape, as its task takes it. `earlier` is that of a run that this continues."""
        config = self._config
        if config.model.init and earlier and earlier.model.init == config.model.init:
            config = self._shaped(earlier.model, earlier.data.vocab_size, earlier.data.vocabulary)
            if earlier.model.positions == "learned":
                config = config.with_settings("data", max_length=earlier.data.max_length)
        elif config.model.init:
            model, vocabulary = self._predictor.model, self._vocabulary
            size = max(vocabulary.sizes[0], _LEAST_VOCAB_SIZE + len(config.data.reserved))
            config = self._shaped(model.config, size, "joint" if vocabulary.joint else "separate")
            if model.config.positions == "learned":
                config = config.with_settings("data", max_length=model.max_length)
        return find_task(config.task).settle(config)

    @cached_property
    def digest(self) -> str:
        digest = sha256(b"".join(self._predictor.vocabulary.files.values()))
        for value in self._predictor.model.state_dict().values():
            digest.update(value.contiguous().numpy().data)
        return digest.hexdigest()

    def store(self) -> StoredModel | None:
        """As a model folder in the cache, from which each rank reads a weight at a time."""
        config = self._config
        if not config.model.init:
            return None
        folder = entry(config.cache, "init", self.digest, config.data.reserved)
        with making(folder / CONFIG) as needed:
            if needed:
                save_model(replace(self._predictor, vocabulary=self._vocabulary), self._grown_weights(), folder)
        added = self.new_tokens
        say(f"Starting from {config.model.init}" + f", with {added} new token{'s' * (added > 1)}" * bool(added))
        return StoredModel.open(folder)

    @property
    def new_tokens(self) -> int:
        return self._vocabulary.sizes[0] - self._predictor.vocabulary.sizes[0]

    @cached_property
    def _predictor(self) -> Predictor[Any]:
        config = self._config
        assert config.model.init
        if config.data.tokenizer:
            raise SeqloomError("data.tokenizer: model.init brings its own tokenizer")
        found = load_one(config.model.init, config.out / "wandb" / "fetched")
        if found.task != config.task:
            raise SeqloomError(
                f"model.init: {config.model.init} is for task={found.task}, and this run for {config.task}"
            )
        return found

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return self._predictor.vocabulary.with_symbols(self._config.data.reserved)

    def _shaped(self, shape: ModelConfig, vocab_size: int, vocabulary: str) -> RunConfig:
        asked = self._config.model
        for key in sorted(SHAPE_KEYS & asked.model_fields_set):
            if getattr(asked, key) != getattr(shape, key):
                raise SeqloomError(f"model.{key}: {asked.init} has {getattr(shape, key)}, not {getattr(asked, key)}")
        config = self._config.with_settings("model", **{key: getattr(shape, key) for key in SHAPE_KEYS})
        return config.with_settings("data", vocab_size=vocab_size, vocabulary=vocabulary)

    def _grown_weights(self) -> dict[str, Tensor]:
        """A new token starts as the mean of the pieces that spelled it."""
        old, weights = self._predictor.vocabulary, self._predictor.model.state_dict()
        for name, table in weights.items():
            is_table = name.startswith("embeddings.") or name == "output_bias"
            if is_table and old.tokenizers and ("source" in name or not old.labels):
                side = 0 if "source" in name else -1
                before, after = old.tokenizers[side], self._vocabulary.tokenizers[side]
                spellings = before.encode(after.pieces(range(len(before), len(after))), eos=False)
                weights[name] = torch.cat([table, *(table[ids or slice(None)].mean(0)[None] for ids in spellings)])
        return weights
