"""What lets the GPU's path run on a CPU. It shows that our side is right, and nothing about the kernels."""

from contextlib import contextmanager
from unittest.mock import patch

import torch


class Rerun:
    """For `Recorder`."""

    def run_and_record(self, work):
        work()
        return work


def _attend(query, key, value, query_offsets, key_offsets, most_queries, most_keys, causal):
    """Refuses what the real kernel would refuse, or get wrong."""
    assert query.dtype == key.dtype == value.dtype != torch.float32 and len(query_offsets) == len(key_offsets)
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


def _forward(query, key, value, *rest, **_):
    *layout, _dropout, causal, _debug = rest
    with torch.autocast("cpu", enabled=False):
        attended = torch.einsum("hqk,khd->qhd", _attend(query, key, value, *layout, causal), value.float())
    return attended.to(query.dtype).contiguous(), torch.zeros(query.shape[1], len(query)), *torch.zeros(3)


def _backward(grad, query, key, value, _out, _sums, *rest, **_):
    *layout, _dropout, causal, _state, _unused = rest
    weights = _attend(query, key, value, *layout, causal)
    with torch.autocast("cpu", enabled=False):
        scores = weights * torch.einsum("qhd,khd->hqk", grad.float(), value.float())
        scores = (scores - weights * scores.sum(-1, keepdim=True)) / query.shape[-1] ** 0.5
        pairs = (scores, key), (scores.mT, query), (weights.mT, grad)
        return tuple(torch.einsum("hab,bhd->ahd", a, b.float()).to(query.dtype).contiguous() for a, b in pairs)


@contextmanager
def gpu_stand_ins():
    """torch's own `varlen_attn` runs, down to the two kernels."""
    kernels = torch.library.Library("aten", "IMPL")
    kernels.impl("_flash_attention_forward", _forward, "CPU")
    kernels.impl("_flash_attention_backward", _backward, "CPU")
    try:
        with (
            patch("seqloom.model.attention.has_flash_kernels", lambda _: True),
            patch("seqloom.trainer.engine.update.has_flash_kernels", lambda _: True),
            patch("seqloom.trainer.engine.graphs.Recorder", Rerun),
        ):
            yield
    finally:
        kernels._destroy()
