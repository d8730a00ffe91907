"""The Triton kernels against torch. Without a GPU they run in Triton's interpreter, and are compiled for one."""

import os
import sys
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from on_gpu import (
    DEVICE,
    GPU,
    assert_attends_within_each_sentence,
    assert_equals_plain_fp32,
    batch_of,
    engine_for,
    loss_and_gradient,
)
from stand_ins import gpu_stand_ins
from support import LAYOUTS, PAD, ROOT, cli, make_batch, random_model

from seqloom.batch import fix_shape
from seqloom.config import ModelConfig
from seqloom.model.kernels.dropout import Dropout
from seqloom.model.kernels.fused_linear import split_columns
from seqloom.model.kernels.norm import Norm
from seqloom.model.kernels.setup import TritonRotation
from seqloom.model.loss import smoothed_cross_entropy
from seqloom.model.positions import PositionalEncoding

pytest.importorskip("triton")
pytestmark = [pytest.mark.cuda, pytest.mark.processes]
HALF = "bf16" if GPU else "fp16"  # the interpreter has no bf16
HALF_DTYPE = torch.bfloat16 if GPU else torch.float16
KERNELS = "hardware={triton: true, attention: triton, precision: %s}"
randn = partial(torch.randn, device=DEVICE, requires_grad=True)


@pytest.fixture(autouse=True)
def device():
    if GPU and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("Triton needs compute capability 8.0")
    torch.manual_seed(0)
    with nullcontext() if GPU else gpu_stand_ins(triton=True):
        yield


def assert_kernel_equals_plain(module, compute, inputs):
    """In fp32. `compute` calls the module, and the gradients are those of its result's product with fixed values."""
    results = []
    for module.triton in (False, True):
        output = compute()
        direction = torch.randn(output.shape, generator=torch.Generator().manual_seed(1)).to(DEVICE)
        results.append((output.detach(), *torch.autograd.grad(output, inputs, direction)))
    for plain, found in zip(*results, strict=True):
        assert (found - plain).norm() < 1e-5 * plain.norm()


def dropout_at(rate):
    dropout = Dropout(rate)
    dropout.triton = True
    dropout.rate_on_device = torch.tensor(rate, device=DEVICE) if rate else None
    return dropout


@pytest.mark.parametrize("head_dim", [8, 48, 64, 128])
@pytest.mark.parametrize("attention", ["self", "causal", "cross"])
def test_attention(attention, head_dim):
    assert_attends_within_each_sentence("triton", attention, dtype=HALF_DTYPE, head_dim=head_dim)


@pytest.mark.parametrize("with_residual", [False, True])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("shape", [(37, 192), (3, 5000), (5000 if GPU else 70, 512)])
def test_norms(shape, bias, with_residual):
    norm, x = Norm(shape[1], 1e-5, bias).to(DEVICE), randn(shape)
    for parameter in norm.parameters():
        torch.nn.init.normal_(parameter)

    def compute():
        return torch.stack(norm(3 * x + 1, with_residual=True)) if with_residual else norm(3 * x + 1)

    assert_kernel_equals_plain(norm, compute, [x, *norm.parameters()])


@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.parametrize("activation", ["relu", "gelu", "gelu_tanh", "silu"])
def test_activations(activation, gated):
    dropout, x = Dropout(0), randn(45, 200)

    def compute():
        return dropout.after_activation(activation, *split_columns(3 * x, [100, 100]) if gated else [3 * x])

    assert_kernel_equals_plain(dropout, compute, [x])


def test_rotary_positions():
    encoding = PositionalEncoding(ModelConfig(d_model=144, heads=3, positions="rotary"), 64)
    x, positions = randn(50, 2, 3, 48), torch.randint(64, (50,), device=DEVICE)
    _, plain = encoding(x, positions)
    switch = SimpleNamespace()
    assert_kernel_equals_plain(switch, lambda: (TritonRotation(*plain) if switch.triton else plain)(x[:, 1]), [x])


@pytest.mark.parametrize("shape", [(5, 3), (1024, 100), (3001, 200)])
def test_column_sums(shape):
    from seqloom.model.kernels.triton.sums import column_sums

    x = torch.randn(shape, device=DEVICE, dtype=HALF_DTYPE)
    torch.testing.assert_close(column_sums(x), x.double().sum(0).float(), rtol=0, atol=1e-3)


@pytest.mark.parametrize(("vocab", "first", "sharpness"), [(64, 0, 1), (51, 1, 300), (20_001, 0, 3)])
def test_the_loss(vocab, first, sharpness):
    inputs = states, weight, bias = randn(40, 16), randn(vocab, 16), randn(vocab)
    labels = torch.randint(vocab, (40,), device=DEVICE)
    labels[:3] = torch.tensor([PAD, 1, vocab - 1])
    ours = smoothed_cross_entropy(sharpness * states, weight, labels, labels != PAD, 0.1, bias, first, triton=True)
    logits = F.linear(sharpness * states, weight, bias)[:, first:]
    plain = F.cross_entropy(logits, labels - first, ignore_index=PAD - first, reduction="sum", label_smoothing=0.1)
    torch.testing.assert_close(ours.total, plain, rtol=1e-5, atol=0)
    assert ours.correct.tolist() == ((logits.argmax(-1) + first == labels) & (labels != PAD)).tolist()
    for found, expected in zip(*(torch.autograd.grad(each, inputs) for each in (ours.total, plain)), strict=True):
        assert (found - expected).norm() < 1e-4 * expected.norm()


def test_dropout_keeps_the_mean_and_draws_each_value_apart():
    ones, dropout = torch.ones(400, 512, device=DEVICE), dropout_at(0.3)
    first, second = dropout(ones), dropout(ones)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.7], rel=1e-4)
    assert (first.view(-1, 8).mean(0) - 1).abs().max() < 0.02  # eight draws come from one counter
    others = [second, *(first.flatten().roll(distance) for distance in (1, 2, 3, 4, 8, 512, 2048))]
    for other in others:
        assert torch.corrcoef(torch.stack([first.flatten(), other.flatten()]))[0, 1].abs() < 0.01


@pytest.mark.parametrize("form", ["onto", "relu", "gelu", "gated"])
def test_the_backward_pass_has_the_forward_passs_mask(form):
    dropout = dropout_at(0.3)
    inputs = x, other = randn(50, 100), randn(50, 100)
    torch.manual_seed(5)
    mask = dropout(torch.ones_like(x))
    torch.manual_seed(5)
    if form == "onto":
        found, expected = dropout(x, residual=other), other + x * mask
    elif form == "gated":
        found, expected = dropout.after_activation("silu", x, other), F.silu(x) * other * mask
    else:
        found, expected = dropout.after_activation(form, x) + other, getattr(F, form)(x) * mask + other
    direction = torch.randn_like(x)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, inputs, direction)) for each in (found, expected)))


@pytest.mark.parametrize("precision", ["fp16", "bf16"] if GPU else ["fp16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_loss_and_gradients_equal_plain_fp32(layout, precision):
    reference = random_model(**LAYOUTS[layout])
    attention = "sdpa" if layout == "relative" else "triton"
    engine = engine_for(reference, KERNELS % precision, f"hardware.attention={attention}", "train.clip=0")
    assert_equals_plain_fp32(engine, reference, [batch_of(1, 8)])


def test_a_new_shape_is_recorded_without_a_warm_up_and_replays_rightly():
    reference = random_model(encoder_layers=1, decoder_layers=1, **LAYOUTS["rotary"])
    engine = engine_for(reference, KERNELS % HALF, "hardware.cuda_graphs=true", "train.clip=0")
    for batches in ([batch_of(1, 12)], [batch_of(101, 12), make_batch([], [], fix_shape)]):
        assert_equals_plain_fp32(engine, reference, batches)
    assert engine.strategy.graph_captures == 3


def test_one_graph_serves_every_seed_and_dropout_rate():
    shape = {"encoder_layers": 1, "decoder_layers": 1}
    engine = engine_for(random_model(dropout=0.3, ff_dropout=0.2, **shape), KERNELS % HALF, "hardware.cuda_graphs=true")
    batch = batch_of(1, 3)

    def loss(seed, share=1.0):
        engine.model.scale_dropout(share)
        return loss_and_gradient(engine, batch, step=seed)[0]

    first, other, again = map(loss, (1, 2, 1))
    assert first == again != other
    assert loss(1, 0) == pytest.approx(random_model(**shape)(batch, 0.1).total.item(), rel=6e-3)
    assert engine.strategy.graph_captures == 2


def test_recomputed_layers_have_the_same_masks():
    model = random_model(dropout=0.3, ff_dropout=0.2, encoder_layers=1, decoder_layers=1)
    engines = [engine_for(model, KERNELS % HALF, f"hardware.checkpoint_activations={on}") for on in (False, True)]
    torch.testing.assert_close(*(loss_and_gradient(engine, batch_of(1, 3)) for engine in engines))


def test_gradients_of_fused_projections_are_not_copied_together(monkeypatch):
    """Only the cross-attention keys and values of different layers are."""
    engine, joined, cat = engine_for(random_model(**LAYOUTS["rotary"]), KERNELS % HALF), [], torch.cat
    monkeypatch.setattr(torch, "cat", lambda parts, dim=0: (dim == 1 and joined.append(len(parts))) or cat(parts, dim))
    loss_and_gradient(engine, batch_of(1, 3))
    assert joined == [4]


@pytest.mark.skipif(GPU, reason="the other tests compile them")
@pytest.mark.slow
def test_each_kernel_compiles_for_a_gpu_and_keeps_its_values_in_registers(tmp_path):
    variables = {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    result = cli(ROOT / "tests/compile_kernels.py", command=[sys.executable], env=os.environ | variables)
    assert result.returncode == 0, result.stderr
    rows = [line.split() for line in result.stdout.splitlines()]
    assert len({row[0] for row in rows}) == 10 and all(row[-2:] == ["spills", "0"] for row in rows), result.stdout
