import os
from itertools import islice

import pytest
import torch
from support import files, train, write_corpus

from seqloom.data.sources.synthetic import SyntheticCorpus


def pytest_configure(config):
    if config.option.markexpr != "cuda":  # the other tests expect the CPU's exact arithmetic
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if torch.backends.mps.is_available():
            os.environ["ACCELERATE_USE_CPU"] = "true"
    if not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # its kernels then run on the CPU, through NumPy
    for name in [name for name in os.environ if name.startswith("WANDB_")]:
        del os.environ[name]


@pytest.fixture
def trial_cache(tmp_path_factory, monkeypatch):
    """Start-up trials keep their measurements in here, and not in the user's cache."""
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("XDG_CACHE_HOME", str(folder))
    return folder


@pytest.fixture(scope="session")
def pairs():
    return list(islice(dict.fromkeys(SyntheticCorpus()), 3000))


@pytest.fixture(scope="session")
def corpus(pairs, tmp_path_factory):
    """Overrides for a corpus whose epoch is about six updates of `tiny`."""
    folder = tmp_path_factory.mktemp("corpus")
    return [
        *files("train", *write_corpus(folder / "train", pairs[:600])),
        *files("valid", *write_corpus(folder / "valid", pairs[600:611])),
    ]


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    """The folder of a run that translates well. Tests must not change it."""
    out = tmp_path_factory.mktemp("trained")
    return train(out, "train.optimizer=muon", "train.cooldown=0.3", "data.vocab_size=450", "model.dropout=0")
