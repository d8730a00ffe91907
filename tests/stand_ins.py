"""Lets the CUDA branches run on a CPU, through torch's real code down to the driver and the GPU-only kernels.

It shows that our side is right, and nothing about the kernels.
"""

from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from time import perf_counter
from types import SimpleNamespace
from unittest.mock import MagicMock, patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes, _get_current_dispatch_mode
from torch.utils._pytree import tree_leaves, tree_map_only

from seqloom import device

aten = torch.ops.aten
CARDS = {"H100": {"major": 9, "hip": None}, "T4": {"major": 7, "hip": None}, "MI100": {"major": 9, "hip": "6.4"}}


class Graph(TorchDispatchMode):
    """For `torch.cuda.CUDAGraph`, with its traps.

    A capture changes nothing and may not wait for the device. A replay runs no Python: it repeats the operations, on
    the same memory and with the same numbers.
    """

    def __init__(self):
        super().__init__()
        self.operations, self.undo = [], []

    @classmethod
    def ignore_compile_internals(cls):
        return True

    def capture_begin(self, pool, capture_error_mode):
        self.random_state = torch.get_rng_state()
        self.__enter__()

    def capture_end(self):
        self.__exit__(None, None, None)
        for tensor, before in reversed(self.undo):
            tensor.copy_(before)
        self.undo = []
        torch.set_rng_state(self.random_state)

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        options = options or {}
        assert operation.namespace != "c10d", f"{operation} was captured"
        if operation in (aten._local_scalar_dense.default, aten.nonzero.default, aten.lift_fresh.default):
            raise RuntimeError(f"{operation}: operation not permitted when stream is capturing")
        if operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*arguments, **options)
        given = dict(zip((each.name for each in operation._schema.arguments), arguments, strict=False)) | options
        for parameter in operation._schema.arguments:
            if parameter.alias_info and parameter.alias_info.is_write:
                self.undo += [(each.data, each.clone()) for each in tree_leaves(given.get(parameter.name))]
        result = operation(*arguments, **options)
        self.operations.append(
            (operation, *tree_map_only(torch.Tensor, lambda x: x.data, (arguments, options, result)))
        )
        return result

    def replay(self):
        for operation, arguments, options, results in self.operations:
            found = operation(*arguments, **options)
            for kept, new in zip(tree_leaves(results), tree_leaves(found), strict=True):
                if isinstance(kept, torch.Tensor) and kept.data_ptr() != new.data_ptr():
                    kept.copy_(new)


@contextmanager
def _recording_triton_launches():
    from triton.runtime.interpreter import InterpretedFunction

    run = InterpretedFunction.run

    def launch(kernel, *arguments, **options):
        graph = _get_current_dispatch_mode()
        if not isinstance(graph, Graph):
            return run(kernel, *arguments, **options)
        with _disable_current_modes():  # as under a real capture, the kernel does not run yet
            arguments = tree_map_only(torch.Tensor, lambda x: x.data, arguments)
        graph.operations.append((partial(run, kernel), arguments, options, None))

    with patch.object(InterpretedFunction, "run", launch):
        yield


class Event:
    def __init__(self, enable_timing=False):
        self.at = None

    def synchronize(self):
        pass

    def record(self):
        self.at = perf_counter()

    def elapsed_time(self, end):
        return 1000 * (end.at - self.at)


def _attention_weights(query, key, value, query_offsets, key_offsets, most_queries, most_keys, causal):
    """Refuses what the real kernel would refuse, or get wrong."""
    assert query.dtype == key.dtype == value.dtype != torch.float32 and len(query_offsets) == len(key_offsets)
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    owners, places = [], []
    for side, offsets, most in ((query, query_offsets, most_queries), (key, key_offsets, most_keys)):
        lengths = offsets.diff()
        assert offsets.dtype == torch.int32 and (offsets[0], offsets[-1]) == (0, len(side))
        assert 0 < lengths.min() <= lengths.max() <= most
        owners.append(torch.repeat_interleave(lengths))
        places.append(torch.arange(len(side)) - offsets[owners[-1]])
    sees = (owners[0][:, None] == owners[1]) & ((places[0][:, None] >= places[1]) | (not causal))
    with torch.autocast("cpu", enabled=False):
        scores = torch.einsum("qhd,khd->hqk", query.float(), key.float()) / query.shape[-1] ** 0.5
        return scores.where(sees, -torch.inf).softmax(-1)


def _flash_forward(query, key, value, *rest, **_):
    *layout, _dropout, causal, _debug = rest
    with torch.autocast("cpu", enabled=False):
        attended = torch.einsum("hqk,khd->qhd", _attention_weights(query, key, value, *layout, causal), value.float())
    return attended.to(query.dtype).contiguous(), torch.zeros(query.shape[1], len(query)), *torch.zeros(3)


def _flash_backward(grad, query, key, value, _out, _sums, *rest, **_):
    *layout, _dropout, causal, _state, _unused = rest
    weights = _attention_weights(query, key, value, *layout, causal)
    with torch.autocast("cpu", enabled=False):
        scores = weights * torch.einsum("qhd,khd->hqk", grad.float(), value.float())
        scores = (scores - weights * scores.sum(-1, keepdim=True)) / query.shape[-1] ** 0.5
        pairs = (scores, key), (scores.mT, query), (weights.mT, grad)
        return tuple(torch.einsum("hab,bhd->ahd", a, b.float()).to(query.dtype).contiguous() for a, b in pairs)


def _matmul_into_fp32(left, right, out_dtype):
    assert left.dtype == right.dtype != out_dtype == torch.float32
    return left.float() @ right.float()


def _flex_without_triton(query, key, value, score_mod, block_mask):
    """As the Triton kernel, it visits only the tiles that the mask lists, which torch's own fallback does not."""
    from torch.nn.attention.flex_attention import create_mask

    assert query.dtype == key.dtype == value.dtype and block_mask.seq_lengths == (query.shape[2], key.shape[2])
    heads, length = query.shape[1:3]
    tiles = block_mask.to_dense()[0, 0].bool()
    visited = tiles.repeat_interleave(length // len(tiles), 0).repeat_interleave(length // len(tiles), 1)
    places = torch.arange(length)
    with torch.autocast("cpu", enabled=False):
        scores = query.float() @ key.float().mT / query.shape[-1] ** 0.5
        if score_mod:
            scores = score_mod(scores, 0, torch.arange(heads)[:, None, None], places[:, None], places)
        sees = visited & create_mask(block_mask.mask_mod, 1, 1, length, length, "cpu")
        return (scores.where(sees, -torch.inf).softmax(-1) @ value.float()).to(query.dtype)


class CudaWithoutNccl(device.Cuda):
    has_nccl = False
    matmul_size = 128

    def __init__(self, triton=False):
        self.triton = triton

    def may_have_triton(self, where):
        return self.triton and super().may_have_triton(where)


@contextmanager
def cuda_driver(card="H100"):
    """What `torch.cuda` would say of a card."""
    properties = SimpleNamespace(name=card, major=CARDS[card]["major"], total_memory=16 * 2**30)
    answers = {
        "get_device_properties": lambda _: properties,
        "mem_get_info": lambda _: (12 * 2**30, 16 * 2**30),
        "memory_reserved": lambda _: 0,
        "max_memory_allocated": lambda _: 2**20,
        "set_per_process_memory_fraction": MagicMock(),
        "synchronize": lambda *_: None,
        "Event": Event,
        "Stream": MagicMock,
        "current_stream": MagicMock(),
        "stream": lambda _: nullcontext(),
        "graph_pool_handle": object,
        "CUDAGraph": Graph,
    }
    with patch.multiple(torch.cuda, **answers), patch.object(torch.version, "hip", CARDS[card]["hip"]):
        yield


@contextmanager
def gpu_stand_ins(card="H100", triton=False):
    """CPU tensors take every CUDA branch. Each layer must compile as one graph, and no code is generated.

    With `triton`, the card has it, and its kernels run in its interpreter. That is slow, and has no bf16.
    """
    from seqloom.model.kernels import setup

    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("_flash_attention_forward", _flash_forward, "CPU")
    kernels.impl("_flash_attention_backward", _flash_backward, "CPU")
    kernels.impl("mm.dtype", _matmul_into_fp32, "CPU")
    compile_layers = setup.compile_layers

    def compile_whole(model):
        compile_layers(model, backend="aot_eager", fullgraph=not model.config.attention_dropout)

    with ExitStack() as stack:
        stack.callback(kernels._destroy)
        for each in (
            cuda_driver(card),
            patch("torch.nn.attention.flex_attention._validate_device", lambda *_: None),
            patch.dict(device.BACKENDS, cpu=CudaWithoutNccl(triton)),
            patch.object(torch.Tensor, "pin_memory", lambda self: self),
            patch.object(setup, "compile_layers", compile_whole),
            patch("seqloom.model.kernels.gpu_attention._compiled_flex_attention", lambda: _flex_without_triton),
        ):
            stack.enter_context(each)
        if triton:
            stack.enter_context(_recording_triton_launches())
        yield
