"""Everything that is decided before a run's first update."""

from dataclasses import dataclass, replace
from functools import partial

from seqloom.config import RunConfig
from seqloom.data.pairs import LengthStats
from seqloom.data.plan import Position
from seqloom.tasks import TrainedModel
from seqloom.trainer.checkpoint.format import Checkpoint
from seqloom.trainer.checkpoint.record import RunRecord
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import Hardware
from seqloom.trainer.loader import Loader
from seqloom.trainer.plan.experiment import Experiment
from seqloom.trainer.selection import Selection
from seqloom.trainer.trial import Workload
from seqloom.trainer.validation import Validation


@dataclass(frozen=True, kw_only=True)
class StartingPoint:
    """Where training goes on from."""

    checkpoint: Checkpoint | None  # the run's own newest, or the one that it forks
    is_own_checkpoint: bool
    step: int
    position: Position
    selection: Selection
    skipped: int  # updates so far


@dataclass(frozen=True, kw_only=True)
class RunPlan:
    """The main rank works this out, and all ranks get the same. It never changes: a time budget makes a new one."""

    experiment: Experiment
    hardware: Hardware
    validation: Validation
    length_stats: LengthStats
    start: StartingPoint
    record: RunRecord  # what run.json is to say
    has_results: bool  # an earlier start has left some

    @property
    def config(self) -> RunConfig:
        return self.experiment.config

    @property
    def is_finished(self) -> bool:
        train = self.config.train
        return (self.start.step >= train.steps and not train.minutes) or self.start.selection.is_out_of_patience

    @property
    def validates_initial_model(self) -> bool:
        """A fine-tuned model has to beat the one that it starts from."""
        return self.config.model.init is not None and self.start.checkpoint is None

    def loader(self, ranks: Ranks) -> Loader:
        return Loader(self.config, self.hardware, ranks, self.experiment.vocabulary.start_id)

    def workload(self) -> Workload:
        """What the start-up trial needs, with validation's longest examples."""
        experiment = self.experiment
        trained = partial(
            TrainedModel, experiment.task, vocabulary=experiment.vocabulary, length_stats=self.length_stats
        )
        probe = self.validation.memory_probe()
        return replace(experiment.workload(), validate=lambda model: probe(trained(model)), first_step=self.start.step)
