"""`model.init`: the trained model that a fine-tuning starts from, with its shape and its tokenizer."""

from dataclasses import replace
from functools import cached_property
from hashlib import sha256
from typing import Any

import torch
from torch import Tensor

from seqloom.config import ModelConfig, RunConfig
from seqloom.config.model import SHAPE_KEYS
from seqloom.data.cache import cache_entry, making
from seqloom.data.vocabulary import Vocabulary
from seqloom.inference.model_folder import CONFIG, StoredModel, save_model
from seqloom.loading import load_trained
from seqloom.tasks import TrainedModel, find_task
from seqloom.utils.console import say
from seqloom.utils.errors import SeqloomError

_MIN_VOCAB_SIZE = 300  # that `data.vocab_size` takes


class InitialModel:
    """Loads `model.init` only when it is needed, so a run that has saved can do without it."""

    def __init__(self, asked: RunConfig) -> None:
        self._asked = asked

    def resolve_config(self, earlier: RunConfig | None = None) -> RunConfig:
        """The config with this model's shape, as its task takes it. `earlier` is that of a run that it continues."""
        config = self._asked
        if config.model.init and earlier and earlier.model.init == config.model.init:
            data = earlier.data
            config = self._with_shape(earlier.model, data.max_length, data.vocab_size, data.vocabulary)
        elif config.model.init:
            model = self._trained.model
            vocab_size = max(self._vocabulary.size, _MIN_VOCAB_SIZE + len(config.data.reserved))
            sharing = "joint" if self._vocabulary.is_joint else "separate"
            config = self._with_shape(model.config, model.max_length, vocab_size, sharing)
        return find_task(config.task).resolve_config(config)

    @cached_property
    def digest(self) -> str:
        digest = sha256(b"".join(self._trained.vocabulary.files.values()))
        for value in self._trained.model.state_dict().values():
            digest.update(value.contiguous().numpy().data)
        return digest.hexdigest()

    @property
    def new_tokens(self) -> int:
        return self._vocabulary.size - self._trained.vocabulary.size

    def store(self) -> StoredModel | None:
        """Writes it as a model folder in the cache, from which each rank reads a weight at a time."""
        config = self._asked
        if not config.model.init:
            return None
        folder = cache_entry(config.cache, "init", self.digest, config.data.reserved)
        with making(folder / CONFIG) as is_needed:
            if is_needed:
                save_model(replace(self._trained, vocabulary=self._vocabulary), self._weights_with_new_tokens(), folder)
        message = f"Starting from {config.model.init}"
        if self.new_tokens:
            message += f", with {self.new_tokens} new {'token' if self.new_tokens == 1 else 'tokens'}"
        say(message)
        return StoredModel.open(folder)

    @cached_property
    def _trained(self) -> TrainedModel[Any]:
        config = self._asked
        assert config.model.init
        if config.data.tokenizer:
            raise SeqloomError("data.tokenizer: model.init brings its own tokenizer")
        trained = load_trained(config.model.init, config.out / "wandb" / "fetched")
        if trained.task.name != config.task:
            raise SeqloomError(
                f"model.init: {config.model.init} is for task={trained.task.name}, and this run for {config.task}"
            )
        return trained

    @cached_property
    def _vocabulary(self) -> Vocabulary:
        return self._trained.vocabulary.with_symbols(self._asked.data.reserved)

    def _with_shape(self, shape: ModelConfig, max_length: int, vocab_size: int, sharing: str) -> RunConfig:
        asked = self._asked.model
        for key in sorted(SHAPE_KEYS & asked.model_fields_set):
            if getattr(asked, key) != getattr(shape, key):
                raise SeqloomError(f"model.{key}: {asked.init} has {getattr(shape, key)}, not {getattr(asked, key)}")
        config = self._asked.with_settings("model", **{key: getattr(shape, key) for key in SHAPE_KEYS})
        if shape.positions == "learned":
            config = config.with_settings("data", max_length=max_length)
        return config.with_settings("data", vocab_size=vocab_size, vocabulary=sharing)

    def _weights_with_new_tokens(self) -> dict[str, Tensor]:
        """A new token's embedding starts as the mean of the tokens that spelled it."""
        old = self._trained.vocabulary
        weights = self._trained.model.state_dict()
        for name, table in weights.items():
            is_table = name.startswith("embeddings.") or name == "output_bias"
            if is_table and old.tokenizers and ("source" in name or not old.labels):
                side = "source" if "source" in name else "target"
                before = getattr(old, side)
                after = getattr(self._vocabulary, side)
                spellings = before.encode(after.tokens_of(range(len(before), len(after))), eos=False)
                new_rows = [(table[ids] if ids else table).mean(0, keepdim=True) for ids in spellings]
                weights[name] = torch.cat([table, *new_rows])
        return weights
