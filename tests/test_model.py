"""The packed model against a plain padded one, made of torch's own layers."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import BOS, EOS, LAYOUTS, PAD, ROTARY, VOCAB, gradients, make_batch, random_model, random_sentences
from torch import nn
from torch.func import functional_call
from torch.nn.utils.rnn import pad_sequence

from seqloom.batch import Packed, fix_shape, round_tokens
from seqloom.config import ModelConfig
from seqloom.device import BACKENDS, Cpu, Cuda
from seqloom.model.kernels import chunked_loss, gpu_attention, setup
from seqloom.model.kernels.attention import prepare_attention, within_sentences
from seqloom.model.kernels.dropout import Dropout
from seqloom.model.kernels.norm import Norm
from seqloom.model.loss import smoothed_cross_entropy
from seqloom.model.positions import RelativeBias

each_layout = pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)


def torch_layer(ours, config, decoder):
    """torch's layer as a function of our parameters, so that gradients reach them."""
    kind = nn.TransformerDecoderLayer if decoder else nn.TransformerEncoderLayer
    options = {"batch_first": True, "norm_first": config.norm == "pre", "bias": True}
    layer = kind(config.d_model, config.heads, config.d_ff, 0.0, config.activation, **options)
    attentions = {"self_attn": ours.self_attention} | ({"multihead_attn": ours.cross_attention} if decoder else {})
    residuals = [ours.self_residual, *([ours.cross_residual] if decoder else []), ours.feed_residual]
    modules = {"linear1": ours.feed_forward.up, "linear2": ours.feed_forward.down}
    modules |= {f"{name}.out_proj": attention.output for name, attention in attentions.items()}
    for number, residual in enumerate(residuals, 1):
        modules[f"norm{number}"] = residual.input_norm if config.norm == "pre" else residual.sum_norm
    state = {}
    for part in ("weight", "bias"):
        state |= {f"{name}.{part}": getattr(module, part) for name, module in modules.items()}
    for name, each in attentions.items():
        state[f"{name}.in_proj_weight"] = torch.cat([each.query.weight, each.key.weight, each.value.weight])
        any_key_bias = torch.randn_like(each.query.bias)  # we have none, as it changes nothing
        state[f"{name}.in_proj_bias"] = torch.cat([each.query.bias, any_key_bias, each.value.bias])
    return lambda *inputs, **masks: functional_call(layer, state, inputs, masks, strict=True)


def padded_loss(model, sources, targets, smoothing):
    config, width = model.config, model.config.d_model
    source, inputs, labels = (
        pad_sequence([torch.tensor(ids) for ids in sentences], batch_first=True, padding_value=PAD)
        for sentences in (sources, [[BOS, *ids[:-1]] for ids in targets], targets)
    )
    angles = [[place / 10000 ** (2 * i / width) for i in range(width // 2)] for place in range(64)]
    sinusoid = torch.tensor([[*map(math.sin, row), *map(math.cos, row)] for row in angles], dtype=torch.float64)

    def table(role):
        return model.embeddings["shared" if config.tie_embeddings else role].weight

    def embed(ids, role, stack):
        positions = stack.positions.table.weight if config.positions == "learned" else sinusoid
        return table(role)[ids] * math.sqrt(width) + positions[: ids.shape[1]]

    memory, x = embed(source, "source", model.encoder), embed(inputs, "target", model.decoder)
    for layer in model.encoder.layers:
        memory = torch_layer(layer, config, decoder=False)(memory, src_key_padding_mask=source == PAD)
    memory, future = model.encoder.norm(memory), torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
    for layer in model.decoder.layers:
        x = torch_layer(layer, config, decoder=True)(x, memory, tgt_mask=future, memory_key_padding_mask=source == PAD)
    logits = (model.decoder.norm(x) @ table("output").T).flatten(0, 1)
    return F.cross_entropy(logits, labels.flatten(), ignore_index=PAD, reduction="sum", label_smoothing=smoothing)


@pytest.mark.parametrize("filler", [None, round_tokens, fix_shape])
@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize(
    "options", [{}, {"positions": "learned", "activation": "gelu", "tie_embeddings": False}], ids=["tied", "separate"]
)
def test_loss_and_gradients_equal_the_padded_reference(options, norm, filler):
    model = random_model(norm=norm, **options).double()
    sources, targets = random_sentences(40, seed=1), random_sentences(40, seed=2, longest=45)
    batch = make_batch(sources, targets, filler)
    assert len(within_sentences(batch.target, batch.source, heads=4).masks) > 1
    ours, reference = model(batch, 0.1).total, padded_loss(model, sources, targets, 0.1)
    torch.testing.assert_close(ours, reference, rtol=1e-10, atol=0)
    torch.testing.assert_close(gradients(ours, model), gradients(reference, model), rtol=0, atol=1e-9)


@pytest.mark.parametrize("smoothing", [0.0, 0.1])
@pytest.mark.parametrize("sharpness", [1, 300])
def test_chunked_loss_equals_cross_entropy(smoothing, sharpness, monkeypatch):
    monkeypatch.setattr(Cpu, "logits_per_chunk", 1)
    monkeypatch.setattr(chunked_loss, "_MIN_ROWS", 100)
    torch.manual_seed(0)
    inputs = (sharpness * torch.randn(700, 16)).requires_grad_(), torch.randn(VOCAB, 16, requires_grad=True)
    labels = torch.randint(VOCAB, (700,))
    ours = smoothed_cross_entropy(*inputs, labels, labels != PAD, smoothing).total
    plain = F.cross_entropy(F.linear(*inputs), labels, ignore_index=PAD, reduction="sum", label_smoothing=smoothing)
    torch.testing.assert_close(ours, plain, rtol=1e-5, atol=0)
    for got, expected in zip(*(torch.autograd.grad(3 * each, inputs) for each in (ours, plain)), strict=True):
        assert (got - expected).norm() < 1e-4 * expected.norm()


@each_layout
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.bfloat16, 0.06), (torch.float16, 0.02)])
def test_mixed_precision_follows_fp32(options, dtype, tolerance):
    model = random_model(**options)
    batch = make_batch(random_sentences(30, seed=1), random_sentences(30, seed=2), round_tokens)
    with torch.autocast("cpu", dtype):
        narrow = model(batch, 0.1).total
    wide = model(batch, 0.1).total
    torch.testing.assert_close(narrow, wide, rtol=2e-3, atol=0)
    got, expected = (torch.cat([g.flatten() for g in gradients(each, model).values()]) for each in (narrow, wide))
    assert 0 < (got - expected).norm() < tolerance * expected.norm()


@each_layout
@pytest.mark.parametrize("frozen", [None, "key.weight", "bias", "layers.0"])
def test_fused_layers_give_each_parameter_the_gradient_of_separate_ones(options, frozen):
    """In fp32, so that a weight in the wrong place cannot pass for rounding."""
    plain, fused = random_model(**options), random_model(**options)
    batch = make_batch(random_sentences(30, seed=1), random_sentences(30, seed=2), round_tokens)
    for name, parameter in (*plain.named_parameters(), *fused.named_parameters()):
        parameter.requires_grad_(not (frozen and frozen in name))
    casts = setup.fuse_linears(fused, torch.float32)
    assert fused.state_dict().keys() == plain.state_dict().keys()
    for _ in range(2):  # the second time, with the weights that a step has changed
        casts.refresh()
        for model in (plain, fused):
            model.zero_grad()
            model(batch, 0.1).total.backward()
        torch.testing.assert_close(
            *([each.grad for each in model.parameters()] for model in (fused, plain)), rtol=1e-4, atol=1e-4
        )
        with torch.no_grad():
            for parameter in (*plain.parameters(), *fused.parameters()):
                parameter *= 0.9


@each_layout
def test_bins_from_the_loader_change_nothing_and_leave_none_to_build(options, monkeypatch):
    model = random_model(**options)
    batch = make_batch(random_sentences(30, seed=1), random_sentences(30, seed=2, longest=50), round_tokens)
    expected, prepared = model(batch).total, prepare_attention(batch, "sdpa", model.config, torch.device("cpu"))
    monkeypatch.delattr("seqloom.model.kernels.bins.fill_bins")
    assert model(prepared).total == expected


@each_layout
def test_no_token_sees_the_future_or_another_sentence(options):
    model = random_model(**options)
    sources, targets = random_sentences(6, seed=3, longest=7), random_sentences(6, seed=4, longest=7)
    batch = make_batch(sources, targets, round_tokens)
    embedded = []
    for table in model.embeddings.values():
        table.register_forward_hook(lambda _module, _ids, output: embedded.append(output))
    states = model.hidden_states(batch)
    source_of, target_of = (
        torch.repeat_interleave(torch.from_numpy(side.lengths)) for side in (batch.source, batch.target)
    )
    for token in range(sum(map(len, targets))):
        influence = torch.autograd.grad(states[token] @ torch.randn(32), embedded, retain_graph=True)
        sees_source, sees_target = (each.abs().sum(1) > 0 for each in influence)
        assert torch.equal(sees_source, source_of == target_of[token])
        assert torch.equal(sees_target, (target_of == target_of[token]) & (torch.arange(len(states)) <= token))


@each_layout
@pytest.mark.parametrize("fill", [round_tokens, fix_shape])
def test_a_batch_of_filler_alone_has_no_loss_and_no_gradient(options, fill):
    model = random_model(**options)
    loss = model(make_batch([], [], fill), 0.1).total
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients(loss, model).values())


@pytest.mark.parametrize("fill", [None, fix_shape])
def test_a_target_prefix_is_read_and_has_no_loss(fill):
    model, sources, targets = random_model().double(), [[4, 5, EOS], [6, EOS]], [[7, 8, 9, EOS], [10, 11, EOS]]
    plain = model(make_batch(sources, targets)).log_probs
    prefixed = model(make_batch(sources, targets, fill, prefix_lengths=np.array([2, 1])))
    torch.testing.assert_close(prefixed.total, -plain[[2, 3, 5, 6]].sum())
    assert prefixed.log_probs.nonzero()[:, 0].tolist() == [2, 3, 5, 6]


def test_flops_count_each_weight_by_the_tokens_that_it_reads():
    model = random_model()
    attention, feed_forward = 4 * 32 * 32, 2 * 32 * 48
    assert model.training_flops(1, 0) == 6 * 2 * (attention + feed_forward + attention // 2)
    assert model.training_flops(0, 1) == 6 * (2 * (attention + feed_forward + attention // 2) + VOCAB * 32)


@pytest.mark.parametrize("key", [None, "dropout", "embedding_dropout", "attention_dropout", "ff_dropout"])
def test_each_dropout_acts_in_training_only(key):
    model = random_model(**({key: 0.3} if key else {}))
    batch = make_batch(random_sentences(5, seed=1), random_sentences(5, seed=2))
    assert (model(batch).total != model(batch).total) == bool(key)
    assert model.eval()(batch).total == random_model()(batch).total


def test_dropout_keeps_the_mean_and_follows_torchs_seed():
    dropout, ones = Dropout(0.1), torch.ones(1001, 999)
    torch.manual_seed(0)
    first, second = dropout(ones), dropout(ones)
    assert first.unique().tolist() == pytest.approx([0, 1 / 0.9], abs=0.003)
    assert float(first.mean()) == pytest.approx(1, abs=1e-3)
    assert float((first + second == 0).float().mean()) == pytest.approx(0.01, abs=1e-3)
    rates = [1 - 1 / float(dropout(ones[0]).max()) for _ in range(2000)]
    assert sum(rates) / 2000 == pytest.approx(0.1, abs=2e-4)
    torch.manual_seed(0)
    assert torch.equal(dropout(ones), first)


@pytest.mark.parametrize("added", [False, True])
def test_dropout_has_the_gradient_of_its_mask(added):
    def dropped(x, onto):
        torch.manual_seed(0)
        return Dropout(0.3)(x, onto if added else None)

    assert torch.autograd.gradcheck(dropped, tuple(torch.randn(2, 4, 5).double().requires_grad_()))


@pytest.mark.parametrize(("causal", "dtype"), [(False, torch.float64), (True, torch.float64), (False, torch.bfloat16)])
def test_plain_attention_equals_sdpa_on_each_sentence(causal, dtype, monkeypatch):
    batch = make_batch(random_sentences(30, seed=1, longest=40), random_sentences(30, seed=2, longest=80), round_tokens)
    sides = batch.target, batch.target if causal else batch.source
    inputs = [torch.randn(len(side.ids), 2, 8).to(dtype).requires_grad_() for side in (*sides, sides[1])]
    parts = (
        x.double().transpose(0, 1).split(side.lengths.tolist(), 1)
        for x, side in zip(inputs, (*sides, sides[1]), strict=True)
    )
    expected = torch.cat(
        [F.scaled_dot_product_attention(*each, is_causal=causal) for each in zip(*parts, strict=True)], 1
    ).transpose(0, 1)
    direction, tolerance = torch.randn_like(expected), {"rtol": 0, "atol": 1e-12 if dtype == torch.float64 else 0.06}
    wanted = torch.autograd.grad(expected, inputs, direction)
    for widest in (512, 0):
        monkeypatch.setattr("seqloom.model.kernels.cpu_attention._WIDEST_MATMUL_BIN", widest)
        found = within_sentences(*sides, heads=2, causal=causal)(*inputs).double()
        torch.testing.assert_close(found, expected, **tolerance)
        torch.testing.assert_close(torch.autograd.grad(found, inputs, direction), wanted, **tolerance)


@pytest.mark.parametrize("widest", [512, 0], ids=["plain", "sdpa"])
@pytest.mark.parametrize("dropout", [0, 0.3])
def test_attention_with_a_relative_bias_has_the_right_gradient(widest, dropout, monkeypatch):
    monkeypatch.setattr("seqloom.model.kernels.cpu_attention._WIDEST_MATMUL_BIN", widest)
    side = Packed.from_lists([[5] * length for length in (3, 1, 34)])

    def attended(query, key, value, table):
        torch.manual_seed(0)
        options = {"causal": True, "dropout": dropout, "relative": lambda offsets: table[:, offsets % 7]}
        return within_sentences(side, side, heads=2, **options)(query, key, value)

    inputs = [torch.randn(shape).double().requires_grad_() for shape in (*[(38, 2, 4)] * 3, (2, 7))]
    assert torch.autograd.gradcheck(attended, inputs, fast_mode=True)


def test_the_loss_with_a_bias_and_without_the_pad_class_equals_cross_entropy():
    torch.manual_seed(0)
    states, weight, bias = inputs = [torch.randn(shape).double().requires_grad_() for shape in ((99, 8), (9, 8), (9,))]
    labels = torch.randint(9, (99,))
    ours = smoothed_cross_entropy(states, weight, labels, labels != PAD, 0.1, bias, first_class=1).total
    plain = F.cross_entropy(F.linear(*inputs)[:, 1:], labels - 1, ignore_index=-1, reduction="sum", label_smoothing=0.1)
    torch.testing.assert_close(*((each, torch.autograd.grad(each, inputs)) for each in (ours, plain)))


def test_rms_norm_equals_torchs():
    torch.manual_seed(0)
    norm, x = Norm(24, eps=1e-6, bias=False).double(), (torch.randn(9, 24).double() + 1).requires_grad_()
    nn.init.normal_(norm.weight)
    outputs, direction = (norm(x), F.rms_norm(x, (24,), norm.weight, 1e-6)), torch.randn_like(x)
    torch.testing.assert_close(*outputs)
    torch.testing.assert_close(*(torch.autograd.grad(y, (x, norm.weight), direction) for y in outputs))


@pytest.mark.slow
def test_compiled_layers_equal_eager_ones():
    model = random_model(**ROTARY)
    batch = make_batch(random_sentences(30, seed=1), random_sentences(30, seed=2), round_tokens)
    eager = gradients(model(batch, 0.1).total, model)
    setup.compile_layers(model)
    torch.testing.assert_close(gradients(model(batch, 0.1).total, model), eager, rtol=1e-3, atol=1e-3)


@pytest.mark.slow
@torch.no_grad()
@pytest.mark.parametrize("causal", [False, True])
def test_torchs_compiled_flex_attention_reads_our_tiles_rightly(causal, monkeypatch):
    """On the CPU, which has its forward pass only. The causal case has a relative bias."""
    from torch.nn.attention.flex_attention import flex_attention

    sides = [[*random_sentences(20, seed), [5] * longest] for seed, longest in ((1, 150), (2, 300))]
    batch, config = make_batch(*sides, fix_shape), ModelConfig(d_model=64, heads=2)
    queries, keys = batch.target, batch.target if causal else batch.source
    inputs = [torch.randn(len(side.ids), 2, 32) for side in (queries, keys, keys)]
    options = {"heads": 2, "causal": causal, "relative": RelativeBias(config, True) if causal else None}
    expected = within_sentences(queries, keys, **options)(*inputs)
    monkeypatch.setitem(BACKENDS, "cpu", Cuda())
    monkeypatch.setattr(gpu_attention, "_compiled_flex_attention", lambda: torch.compile(flex_attention, dynamic=False))
    batch = prepare_attention(batch, "flex", config, torch.device("cpu"))
    found = within_sentences(batch.target, batch.target if causal else batch.source, **options)(*inputs)
    torch.testing.assert_close(found, expected)
