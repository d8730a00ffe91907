"""A GPU's update on fake tensors, which have shapes and no values, so that any wait for the device is an error.

Without a GPU, torch has no backward pass for fake CUDA tensors, and its spare device type takes their place. That
cannot be undone, so this is a program of its own.
"""

import sys
from contextlib import ExitStack
from unittest.mock import patch

import torch
from stand_ins import Rerun
from support import ROTARY, SHAPE, VOCAB, random_sentences
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from seqloom.batch import Batch, fix_shape
from seqloom.config import load_config
from seqloom.data.loader import Update
from seqloom.data.plan import Position
from seqloom.model.transformer import Transformer
from seqloom.trainer.engine import Engine, Hardware, Ranks
from seqloom.trainer.engine.strategy import Objective


class Operations(TorchDispatchMode):
    """Lists each with the numbers that it was given, which a CUDA graph would keep."""

    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        given = tree_leaves((arguments, options))
        self.seen.append((str(operation), [each for each in given if isinstance(each, int | float)]))
        assert not any(isinstance(each, torch.Tensor) and each.is_cpu for each in given), f"{operation} reads the host"
        return operation(*arguments, **options or {})


def fake_device(until_done):
    if torch.cuda.is_available():
        return torch.device("cuda", 0)

    def linear(*inputs):
        dtype = torch.get_autocast_dtype("spare")
        with torch.autocast("spare", enabled=False):
            return torch.nn.functional.linear(*(each if each is None else each.to(dtype) for each in inputs))

    torch.utils.backend_registration._setup_privateuseone_for_python_backend("spare")
    torch.spare.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    others, products = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    products.impl("linear", linear, "AutocastPrivateUse1")
    until_done.callback(lambda: (others, products))  # they hold for as long as they live
    return torch.device("spare", 0)


def check(device, model, optimizer, precision):
    hardware = {"strategy": "ddp", "precision": precision, "micro_tokens": 9999, "compile": False, "cuda_graphs": True}
    config = load_config({"model": SHAPE | model, "train": {"optimizer": optimizer}, "hardware": hardware})
    ranks = Ranks(0)
    ranks.device = device
    one, other = (Batch.from_lists(*[random_sentences(count, count, 6)] * 2, fix_shape) for count in (7, 9))
    assert [each.shape for each in one.tensors] == [each.shape for each in other.tensors]

    def build(shape, _):
        with torch.device(device):
            return Transformer(shape, VOCAB, 64)

    with FakeTensorMode(allow_non_fake_inputs=True), patch.object(Transformer, "initialise"):
        engine = Engine(ranks, config, Hardware(config.hardware, {}), build, ExitStack())
        figures = engine.queue(1, Update({0: one, 1: other}, 400, 400, Position()), 1e-3, 1.0, False)
        try:
            figures.tolist()
            sys.exit("a wait for the device would go unnoticed")
        except DataDependentOutputException:
            pass

        traces = []
        for batch in (one.to(device), other.to(device)):
            with Operations() as operations:
                engine.strategy._pass(batch)
            traces.append(operations.seen)
        assert traces[0] == traces[1]
        assert sum("_varlen_attn" in name for name, _ in traces[0]) == 12  # 6 attentions, forward and backward

        torch.compiler.reset()
        engine.model.compile_layers(fullgraph=True, backend="aot_eager")
        engine.strategy._pass(one.to(device))
        torch.compile(engine.strategy._objective.sums, fullgraph=True, backend="aot_eager")(one.to(device))
    print("traced", model, optimizer, precision)


if __name__ == "__main__":
    with (
        ExitStack() as until_done,
        patch("seqloom.batch._send", lambda x, device: torch.empty(x.shape, dtype=x.dtype, device=device)),
        torch.autograd.set_multithreading_enabled(False),
        patch.object(Objective, "to", lambda self, _: self),  # fake parameters cannot be moved, so they are made there
        patch("seqloom.model.attention.has_flash_kernels", lambda _: True),
        patch("seqloom.trainer.engine.graphs.Recorder", Rerun),
    ):
        device = fake_device(until_done)
        check(device, {"norm": "post", "dropout": 0.1}, "adam", "fp16")
        check(device, ROTARY | {"dropout": 0.1}, "muon", "bf16")
