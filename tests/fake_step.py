"""A GPU's update on fake tensors, which have shapes and no values, so that any wait for the device is an error.

Without a GPU, torch has no backward pass for fake CUDA tensors, and its spare device type takes their place. That
cannot be undone, so this is a program of its own. It prints the operations in an update, as JSON.
"""

import json
import sys
from collections import Counter
from contextlib import ExitStack
from unittest.mock import patch

import torch
import torch.nn.functional as F
from stand_ins import CudaWithoutNccl, cuda_driver
from support import make_batch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import seqloom.device
from seqloom.batch import fix_shape
from seqloom.config import load_config
from seqloom.data.loader import Update
from seqloom.data.plan import Position
from seqloom.model.transformer import Transformer
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import Engine, Hardware
from seqloom.trainer.engine.batch_layout import BatchLayout
from seqloom.trainer.engine.strategy import Objective


class Operations(TorchDispatchMode):
    """Counts those that the host dispatches: all but views. Allocations launch no kernel, and are counted apart."""

    def __init__(self):
        super().__init__()
        self.seen = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        if (
            operation.namespace != "prim"
            and not operation.is_view
            and name not in ("_unsafe_view", "lift_fresh", "squeeze_")
        ):
            self.seen["allocation" if "empty" in name else name] += 1
            on_host = [
                each for each in tree_leaves((arguments, options)) if isinstance(each, torch.Tensor) and each.is_cpu
            ]
            assert not on_host or name in ("copy_", "_to_copy", "new_empty"), f"{operation} reads the host"
        return operation(*arguments, **options or {})


class CountedGraph:
    """Fake tensors have nothing to replay."""

    replays = 0

    def capture_begin(self, *_, **__):
        pass

    def capture_end(self):
        pass

    def replay(self):
        CountedGraph.replays += 1


class FusedRMSNorm(torch.autograd.Function):
    """CUDA has one kernel each way, where other devices have several."""

    @staticmethod
    def forward(ctx, x, weight):
        ctx.save_for_backward(x, weight)
        return x * weight

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad * x, weight.detach()


def fake_device(exit_stack):
    """With what torch does for CUDA alone: autocast, one kernel for a list's norms, and a fused RMSNorm."""

    def linear(*inputs):
        dtype = torch.get_autocast_dtype("spare")
        with torch.autocast("spare", enabled=False):
            return F.linear(*(each if each is None else each.to(dtype) for each in inputs))

    torch.utils.backend_registration._setup_privateuseone_for_python_backend("spare")
    torch.spare.get_amp_supported_dtype = lambda: [torch.bfloat16, torch.float16]
    others, matmuls = (torch.library.Library(name, "IMPL") for name in ("_", "aten"))
    others.fallback(torch.library.fallthrough_kernel, "AutocastPrivateUse1")
    matmuls.impl("linear", linear, "AutocastPrivateUse1")
    matmuls.impl("_fused_adamw_.tensor_lr", lambda *_, **__: None, "Meta")
    exit_stack.callback(lambda: (others, matmuls))  # they hold for as long as they live
    for each in (
        patch("torch.nn.utils.clip_grad._has_foreach_support", lambda *_: True),
        patch.object(F, "rms_norm", lambda x, _shape, weight, _eps: FusedRMSNorm.apply(x, weight)),
        patch.object(Objective, "to", lambda self, _: self),  # fake parameters cannot be moved, so they are made there
        patch.object(Transformer, "initialise"),
        torch.autograd.set_multithreading_enabled(False),
    ):
        exit_stack.enter_context(each)
    return torch.device("spare", 0)


def engine_for(device, preset, cuda_graphs):
    config = load_config(preset)
    settings = {"device": device.type, "strategy": "ddp", "precision": "bf16", "attention": "flash", "compile": False}
    settings |= {"triton": False, "cuda_graphs": cuda_graphs}
    hardware = Hardware(config.hardware, config.hardware).with_settings(**settings)
    ranks = Ranks(config.hardware)
    ranks.device = device

    def build(_):
        with torch.device(device):
            return Transformer(config.model, config.data.vocab_size, config.data.max_length)

    return Engine(ranks, config, hardware, build, ExitStack())


def operations(device, preset, pairs, cuda_graphs):
    """In an update of one micro-batch, with 30 tokens to a sentence."""
    batch = make_batch(*[[[5] * 30] * pairs] * 2, fix_shape)
    with FakeTensorMode(allow_non_fake_inputs=True):
        engine = engine_for(device, preset, cuda_graphs)
        layout = BatchLayout(engine.model.config, engine.hardware.settings)
        update = Update({0: layout.prepare(batch)}, 30 * pairs, 30 * pairs, Position())
        engine.enqueue(1, update, 1e-3, 1.0, False)
        CountedGraph.replays = 0
        with Operations() as counted:
            figures = engine.enqueue(2, update, 1e-3, 1.0, False)
        try:
            figures.tolist()
            sys.exit("a wait for the device would go unnoticed")
        except DataDependentOutputException:
            return counted.seen + Counter(replay=CountedGraph.replays)


def as_buffer(parts):
    """Under fake tensors, the host's bytes cannot be read."""
    return torch.empty(sum(each.nbytes + 64 for each in seqloom.batch.tensors_of(parts)), dtype=torch.uint8)


if __name__ == "__main__":
    with (
        ExitStack() as exit_stack,
        cuda_driver(),
        patch.dict(seqloom.device.BACKENDS, spare=CudaWithoutNccl()),
        patch.object(torch.cuda, "CUDAGraph", CountedGraph),
        patch.object(torch.Tensor, "pin_memory", lambda self: self.new_empty(self.shape)),
        patch("seqloom.batch.as_buffer", as_buffer),
        patch("seqloom.trainer.engine.cuda_graphs.as_buffer", as_buffer),
    ):
        device = fake_device(exit_stack)
        counts = {
            f"{preset}, {pairs} pairs, {'graphs' if graphs else 'eager'}": operations(device, preset, pairs, graphs)
            for preset in ("base", "base-fast")
            for pairs, graphs in ((136, False), (833, False), (833, True))
        }
        print(json.dumps(counts))
