"""A run's data and first weights without the run, for `data`, `bench` and `doctor`."""

from dataclasses import dataclass
from typing import Self

from seqloom.config import ModelConfig, RunConfig
from seqloom.data.prepare import Prepared, prepare
from seqloom.data.survey import Survey, survey
from seqloom.inference.folder import StoredModel
from seqloom.model.network import Network
from seqloom.tasks import find_task
from seqloom.trainer.origin import Origin


@dataclass(frozen=True)
class Trial:
    config: RunConfig
    prepared: Prepared
    origin: StoredModel | None

    @classmethod
    def of(cls, asked: RunConfig) -> tuple[Self, Survey]:
        origin = Origin(asked)
        config, stored = origin.settle(), origin.store()
        corpora = survey(config.data, config.cache, find_task(config.task).reader(config.model))
        return cls(
            config, prepare(corpora, config.data, config.cache, stored.vocabulary if stored else None), stored
        ), corpora

    def build(self, model: ModelConfig, seed: int) -> Network:
        return find_task(self.config.task).build(model, self.prepared.vocabulary, self.config.data.max_length, seed)
