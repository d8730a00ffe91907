"""The files beside its corpora that a run begins with: `model.init`, `train.from` and its own tokenizer."""

from functools import cached_property
from hashlib import sha256
from pathlib import Path

from seqloom.config import RunConfig
from seqloom.data.tokenizers.subword import SubwordTokenizer
from seqloom.data.vocabulary import Vocabulary
from seqloom.inference.model_folder import WEIGHTS
from seqloom.tracking.wandb.artifacts import download, is_artifact
from seqloom.trainer.checkpoint.format import Checkpoint
from seqloom.trainer.checkpoint.record import RunRecord
from seqloom.trainer.plan.compatibility import check_fork
from seqloom.trainer.plan.initial_model import InitialModel
from seqloom.utils.errors import SeqloomError


class RunInputs:
    """Each is opened only when it is needed, so a run that has saved can do without them."""

    def __init__(self, asked: RunConfig) -> None:
        self._asked = asked
        self.initial_model = InitialModel(asked)

    def earlier_config(self, previous: RunRecord | None) -> RunConfig | None:
        """The config of the run that is being resumed or forked."""
        if previous:
            return previous.config
        return self._fork.config if self._fork else None

    def digests(self, previous: RunRecord | None, has_checkpoints: bool) -> dict[str, str]:
        """Digests of these files by config key. A model that the run started from may be gone by now."""
        asked = self._asked
        fork_from = asked.train.fork_from
        init = asked.model.init
        digests = {}
        if tokenizers := asked.data.tokenizer_files:
            digests["data.tokenizer"] = sha256(b"".join(path.read_bytes() for path in tokenizers)).hexdigest()
        if fork_from and previous and previous.config.train.fork_from == fork_from:
            digests["train.from"] = previous.digests["train.from"]
        elif self._fork:
            digests["train.from"] = self._fork.files[WEIGHTS]
        elif init and previous and previous.config.model.init == init and has_checkpoints:
            digests["model.init"] = previous.digests["model.init"]
        elif init:
            digests["model.init"] = self.initial_model.digest
        return digests

    def checked_fork(self, config: RunConfig) -> Checkpoint | None:
        """The checkpoint of `train.from`, once it is known to be whole and to suit `config`."""
        fork = self._fork
        if fork is None:
            return None
        check_fork(fork.config, config)
        if config.train.steps <= fork.step and not config.train.minutes:
            raise SeqloomError(f"a fork goes on from update {fork.step}, so train.steps must be above that")
        fork.verify()
        own_tokenizers = {SubwordTokenizer.load_renumbered(path).proto for path in config.data.tokenizer_files}
        if own_tokenizers and own_tokenizers != set(Vocabulary.load(fork.folder).files.values()):
            raise SeqloomError(f"a fork keeps the tokenizer of {fork.folder}, and data.tokenizer is another")
        return fork

    @cached_property
    def _fork(self) -> Checkpoint | None:
        name = self._asked.train.fork_from
        if name is None:
            return None
        folder = download(str(name), self._asked.out / "wandb/fetched") if is_artifact(name) else Path(name)
        return Checkpoint.open(folder)
