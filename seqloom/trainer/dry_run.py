"""A run's data and first weights without the run, for `data`, `bench` and `doctor`."""

from dataclasses import dataclass
from typing import Self

from seqloom.config import RunConfig
from seqloom.data.plan import TrainingData
from seqloom.data.prepare import Prepared, prepare
from seqloom.data.survey import Survey, survey
from seqloom.data.vocabulary import Vocabulary
from seqloom.inference.folder import StoredModel
from seqloom.tasks import find_task
from seqloom.trainer.ancestry import Ancestor, holding_out
from seqloom.trainer.engine.trial import Workload
from seqloom.trainer.engine.update import Build
from seqloom.trainer.origin import Origin


@dataclass(frozen=True)
class DryRun:
    config: RunConfig
    prepared: Prepared
    origin: StoredModel | None
    origin_digest: str | None

    @classmethod
    def of(cls, asked: RunConfig) -> tuple[Self, Survey]:
        origin = Origin(asked)
        config, stored = origin.settle(), origin.store()
        corpora = survey(config.data, config.cache, find_task(config.task).reader(config.model))
        corpora = holding_out(corpora, Ancestor.of_model(config.model.init))
        prepared = prepare(corpora, config.data, config.cache, stored.vocabulary if stored else None)
        return cls(config, prepared, stored, origin.digest if stored else None), corpora

    @property
    def data(self) -> TrainingData:
        return self.prepared.data

    @property
    def build(self) -> Build:
        return builder(self.config, self.prepared.vocabulary)

    def workload(self) -> Workload:
        return Workload(
            self.config,
            self.build,
            *Workload.sample(self.data, self.config.seed),
            weights=self.origin.weight if self.origin else None,
            origin=self.origin_digest,
        )


def builder(config: RunConfig, vocabulary: Vocabulary) -> Build:
    """It holds the task's class and not its name, which another process may not know."""
    task, max_length = find_task(config.task), config.data.max_length
    return lambda model, seed: task.build(model, vocabulary, max_length, seed)
