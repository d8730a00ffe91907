"""A task whose network fails under some candidates of the start-up trial, as a faulty kernel would.

PLANTED is JSON: a fault by candidate, such as {"bf16 flash": "segfault"}. PLANTED_RANK confines them to one rank. With
STAND_INS, importing this file puts the CUDA stand-ins in place, which is how they reach the trial's child.
"""

import ctypes
import json
import os
import signal
import sys
import time
from contextlib import ExitStack

import torch
from stand_ins import gpu_stand_ins

import seqloom
from seqloom.model.transformer import Transformer
from seqloom.tasks import TranslationTask
from seqloom.trainer.trial import search

WRONG_LAYER = "decoder.layers.1.feed_forward.down"
PRECISIONS = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class Faulty(Transformer):
    def hidden_states(self, batch):
        precision = PRECISIONS[torch.get_autocast_dtype("cpu")] if torch.is_autocast_enabled("cpu") else "fp32"
        candidate = f"{precision} {batch.source.kernel}" + (" graphs" if batch.source.lengths is None else "")
        faults = json.loads(os.environ.get("PLANTED", "{}"))
        here = os.environ.get("PLANTED_RANK", "any") in ("any", os.environ.get("RANK"))
        fault = faults.get(candidate if self.training else "validation") if here else None
        tokens = len(batch.source.ids) + len(batch.labels)
        if fault == "raise":
            raise RuntimeError("no kernel image is available\nfor execution on the device")
        if fault == "segfault":
            ctypes.string_at(0)
        if fault == "hang":
            ctypes.PyDLL(None).sleep(3600)  # holding the GIL
        if fault == "memory" or (isinstance(fault, int) and tokens > fault):
            torch.empty(2**50)
        if fault == "killed":
            os.kill(os.getpid(), signal.SIGKILL)
        if fault == "slow":
            time.sleep(0.7)
        if fault == "gradient" and not hasattr(self, "spoilt"):
            self.spoilt = spoil(self.get_submodule(WRONG_LAYER))
        return super().hidden_states(batch)


def spoil(layer):
    """The layer's own gradient is doubled. Its output, and the gradient that it passes on, stay as they are."""
    forward = layer.forward

    def spoilt(x):
        again = forward(x.detach())
        return forward(x) + (again - again.detach())

    layer.forward = spoilt


class Planted(TranslationTask):
    name = "planted"

    def build_model(self, vocabulary, max_length, seed=0):
        return Faulty(self.config, vocabulary.size, max_length, seed)


if (card := os.environ.get("STAND_INS")) and __name__ != "__main__":
    (until_exit := ExitStack()).enter_context(gpu_stand_ins(card, triton := "WITH_TRITON" in os.environ))
    search._MIN_TIMEOUT_SECONDS, search._TIMEOUT_FACTOR = 400 if triton else 10, 2
    search.Search._too_costly = lambda _, candidate: (
        search.Result(candidate, "skipped") if candidate.needs_compiler else None
    )


if __name__ == "__main__":
    import planted  # noqa: F401  (the child finds the task under that name, and so imports the stand-ins too)

    seqloom.train(*sys.argv[1:])
