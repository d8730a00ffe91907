"""What is to be learned, apart from any run folder or hardware."""

from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Self

from seqloom.config import RunConfig
from seqloom.data.pairs import LengthStats
from seqloom.data.plan import TrainingData
from seqloom.data.prepare import Prepared, prepare
from seqloom.data.survey import Survey, survey
from seqloom.data.vocabulary import Vocabulary
from seqloom.inference.model_folder import StoredModel
from seqloom.model.network import Network
from seqloom.tasks.base import Task, TrainedModel, task_of
from seqloom.trainer.engine.engine import BuildModel
from seqloom.trainer.engine.strategy import Weights
from seqloom.trainer.plan.ancestry import Ancestor, with_validation_pairs
from seqloom.trainer.plan.initial_model import InitialModel
from seqloom.trainer.trial import Workload


@dataclass(frozen=True, kw_only=True)
class Experiment:
    """A config with nothing of the model or the task left open, its prepared data, and its first weights."""

    config: RunConfig
    prepared: Prepared
    initial: StoredModel | None  # a checkpoint, or `model.init`
    initial_digest: str | None  # of the weights that the run began with, unless they were random

    @property
    def task(self) -> Task:
        return task_of(self.config)

    @property
    def vocabulary(self) -> Vocabulary:
        return self.prepared.vocabulary

    @property
    def data(self) -> TrainingData:
        return self.prepared.data

    @property
    def initial_weights(self) -> Weights | None:
        return self.initial.weight if self.initial else None

    @property
    def build_model(self) -> BuildModel:
        """It holds no data, and the task itself in place of its name, so it can be sent to any process."""
        return partial(self.task.build_model, self.vocabulary, self.config.data.max_length)

    def with_config(self, config: RunConfig) -> Self:
        return replace(self, config=config)

    def trained(self, model: Network, length_stats: LengthStats) -> TrainedModel[Any]:
        return TrainedModel(self.task, model, self.vocabulary, length_stats, self.config.data.columns)

    def workload(self) -> Workload:
        """What the start-up trial needs."""
        typical, longest = Workload.sample(self.data, self.config.seed)
        return Workload(
            config=self.config,
            build_model=self.build_model,
            start_id=self.vocabulary.start_id,
            typical=typical,
            longest=longest,
            weights=self.initial_weights,
            weights_digest=self.initial_digest,
        )


def prepare_experiment(asked: RunConfig) -> tuple[Experiment, Survey]:
    """An experiment without a run, for `seqloom data`, `bench` and `doctor`. It writes only to the cache."""
    initial_model = InitialModel(asked)
    config = initial_model.resolve_config()
    initial = initial_model.store()
    corpora = survey(config.data, config.cache, task_of(config))
    corpora = with_validation_pairs(corpora, Ancestor.of_model(config.model.init))
    experiment = Experiment(
        config=config,
        prepared=prepare(corpora, config.data, config.cache, initial.vocabulary if initial else None),
        initial=initial,
        initial_digest=initial_model.digest if initial else None,
    )
    return experiment, corpora
