"""Helpers for the tests that run on a GPU, or on the CPU with stand-ins."""

import copy
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from support import gradients, make_batch, random_sentences

from seqloom.batch import fix_shape
from seqloom.config import ModelConfig, load_config
from seqloom.data.loader import Update
from seqloom.data.plan import Position
from seqloom.device import BACKENDS, Cpu
from seqloom.model.kernels.attention import prepare_attention, within_sentences
from seqloom.model.positions import RelativeBias
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import Engine, resolve_hardware
from seqloom.trainer.engine.batch_layout import BatchLayout

GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


def batch_of(seed, pairs=40):
    """Seeds that differ by 100 give other sentences of one shape."""
    sides = [random_sentences(pairs, side + seed % 100) for side in (0, 50)]
    order = torch.randperm(pairs, generator=torch.Generator().manual_seed(seed)).tolist()
    return make_batch([sides[0][row] for row in order], [sides[1][row][::-1] for row in order], fix_shape)


def engine_for(model, *overrides):
    settings = {"model": model.config.model_dump(), "hardware": {"precision": "bf16", "trial": False}}
    config = load_config(settings, overrides)
    ranks = Ranks(config.hardware)
    assert ranks.device.type == DEVICE.type
    return Engine(ranks, config, resolve_hardware(config, ranks), lambda _: copy.deepcopy(model), ExitStack())


def update_of(engine, *batches):
    layout = BatchLayout(engine.model.config, engine.hardware.settings)
    return Update(dict(enumerate(map(layout.prepare, batches))), 2, 2, Position())


def loss_and_gradient(engine, *batches, step=1):
    """Read from Adam's first moment, after a step that moves nothing."""
    engine.optimizer.reset()
    loss = engine.enqueue(step, update_of(engine, *batches), 0.0, 1.0, False)[0].item()
    moments = [state["exp_avg"].flatten() for state in engine.optimizer.state.values()]
    return loss, 20 * torch.cat(moments).cpu()


def assert_equals_plain_fp32(engine, reference, batches):
    tolerance = {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.06}[engine.hardware.settings.precision]
    with patch.dict(BACKENDS, cpu=Cpu()):
        plain = sum(reference(each, 0.1).total for each in batches)
        expected = torch.cat([each.flatten() for each in gradients(plain, reference).values()])
    loss, gradient = loss_and_gradient(engine, *batches)
    assert loss == pytest.approx(plain.item(), rel=tolerance / 10)
    assert (gradient - expected).norm() < tolerance * expected.norm()


def assert_attends_within_each_sentence(kernel, attention, relative=False, dtype=torch.bfloat16, head_dim=32):
    """Some sentences are longer than a tile."""
    sides = [[*random_sentences(20, seed), [5] * longest, [6] * 128] for seed, longest in ((1, 150), (2, 300))]
    config, causal = ModelConfig(d_model=2 * head_dim, heads=2), attention == "causal"
    batch = prepare_attention(make_batch(*sides, fix_shape), kernel, config, DEVICE).to(DEVICE)
    queries, keys = batch.target, batch.source if attention == "cross" else batch.target
    bias = RelativeBias(config, causal).to(DEVICE) if relative and attention != "cross" else None
    inputs = [
        torch.randn(len(side.ids), 2, head_dim, device=DEVICE, requires_grad=True) for side in (queries, keys, keys)
    ]
    with torch.autocast(DEVICE.type, dtype):
        attend = within_sentences(queries, keys, heads=2, causal=causal, relative=bias)
    assert type(attend).__name__.lower() == f"{kernel}attention"
    got = attend(*(x.to(dtype) for x in inputs)).float()

    expected = []
    parts = (
        x.transpose(0, 1).split(side.lengths.tolist(), 1) for x, side in zip(inputs, (queries, keys, keys), strict=True)
    )
    for query, key, value in zip(*parts, strict=True):
        distances = torch.arange(key.shape[1], device=DEVICE) - torch.arange(query.shape[1], device=DEVICE)[:, None]
        mask = torch.where((distances <= 0) | (not causal), bias(distances) if bias else 0.0, -torch.inf)
        expected.append(F.scaled_dot_product_attention(query, key, value, mask).transpose(0, 1))
    expected = torch.cat(expected)
    torch.testing.assert_close(got, expected, rtol=0.03, atol=0.03)
    direction, learners = torch.randn_like(got), [*inputs, *([bias.weight] if bias else [])]
    for found, wanted in zip(*(torch.autograd.grad(y, learners, direction) for y in (got, expected)), strict=True):
        assert (found - wanted).norm() < 0.03 * wanted.norm()
