"""The GPU's path. `pytest -m cuda` runs it on a GPU; anywhere else it is rehearsed on the CPU, with stand-ins."""

import json
import re
import sys
from contextlib import nullcontext
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice
from unittest.mock import patch

import numpy as np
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
    needs_gpu,
    update_of,
)
from stand_ins import gpu_stand_ins
from support import (
    BOS,
    EXACT,
    LAYOUTS,
    ROOT,
    assert_same_experiment,
    assert_same_run,
    cli,
    cut_back,
    make_batch,
    metrics,
    random_model,
    random_sentences,
    saved_steps,
    torchrun,
    train,
    train_many,
)

import seqloom
from seqloom.batch import fix_shape, tensors_of
from seqloom.config import load_config
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Window
from seqloom.trainer.bench import bench
from seqloom.trainer.engine import Engine
from seqloom.trainer.loader import Loader
from seqloom.trainer.plan import time_budget

pytestmark = [pytest.mark.cuda, pytest.mark.processes]
MODES = {
    "eager": ["hardware.trial=false"],
    "compiled": ["hardware={trial: false, compile: true}"],
    "graphs": ["hardware={trial: false, cuda_graphs: true}"],
    "triton": ["hardware={trial: false, cuda_graphs: true, triton: true, attention: triton}"],
    "both": ["hardware={trial: false, compile: true, cuda_graphs: true}"],
}
TRITON = pytest.param("triton", marks=needs_gpu)  # a whole run would take minutes in its interpreter
WIDE_HEADS = {"d_head": 16}  # for FlexAttention


@pytest.fixture(autouse=True)
def device():
    if GPU and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention and bf16 need compute capability 8.0")
    torch.compiler.reset()
    with nullcontext() if GPU else gpu_stand_ins():
        yield


@pytest.mark.parametrize("attention", ["self", "causal", "cross"])
@pytest.mark.parametrize(
    ("kernel", "relative"), [("flash", False), ("sdpa", False), ("sdpa", True), ("flex", False), ("flex", True)]
)
def test_each_kernel_equals_attention_on_each_sentence(kernel, relative, attention):
    assert_attends_within_each_sentence(kernel, attention, relative)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("layout", LAYOUTS)
def test_sdpa_is_given_what_its_fused_kernels_need(layout, precision, monkeypatch):
    """Otherwise it silently takes its math kernel, which keeps every score."""
    sdpa, calls = F.scaled_dot_product_attention, []
    monkeypatch.setattr(F, "scaled_dot_product_attention", lambda *given: calls.append(given[:4]) or sdpa(*given))
    engine = engine_for(random_model(**LAYOUTS[layout]), f"hardware={{attention: sdpa, precision: {precision}}}")
    loss_and_gradient(engine, batch_of(1))
    assert len(calls) == 6
    for query, key, value, bias in calls:
        assert all(each.dim() == 4 and each.stride(-1) == 1 for each in (query, key, value, bias))
        assert query.dtype == key.dtype == value.dtype == bias.dtype and bias.stride(-2) % 16 == 0


@pytest.mark.parametrize(
    ("layout", "precision", "attention", "mode"),
    [
        *((layout, precision, "auto", "eager") for layout in LAYOUTS for precision in ("fp32", "fp16", "bf16")),
        ("default", "bf16", "flash", "graphs"),
        ("default", "fp32", "sdpa", "graphs"),
        ("post-norm", "fp16", "flash", "compiled"),
        ("rotary", "bf16", "flash", "both"),
        ("rotary", "bf16", "flex", "graphs"),
        ("relative", "bf16", "flex", "graphs"),
        ("relative", "bf16", "flex", "compiled"),
        ("relative", "fp16", "sdpa", "both"),
    ],
)
def test_loss_and_gradients_equal_plain_fp32(layout, precision, attention, mode):
    reference = random_model(**LAYOUTS[layout] | WIDE_HEADS)
    hardware = f"hardware={{precision: {precision}, attention: {attention}}}"
    engine = engine_for(reference, hardware, "train.clip=0", *MODES[mode])
    filler = make_batch([], [], fix_shape)
    for batches in ([batch_of(1)], [batch_of(101), filler], [batch_of(2, 20), batch_of(201), batch_of(102, 20)]):
        assert_equals_plain_fp32(engine, reference, batches)
    assert engine.strategy.graph_captures <= 4  # three shapes and the optimizer, so some batches were replayed
    loss, gradient = loss_and_gradient(engine, filler)
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_a_replayed_optimizer_follows_the_learning_rate_and_the_loss_scale_and_skips(optimizer):
    settings = f"train={{optimizer: {optimizer}, weight_decay: 0.1, eps: 1e-4}}", "hardware.precision=fp16"
    model = random_model(activation="gelu")
    engines = [engine_for(model, *settings, *MODES[mode]) for mode in ("eager", "graphs")]
    for engine in engines:
        for step, (lr, scale) in enumerate([(1e-3, 1.0), (4e-3, 0.5), (1e-3, 2.0**40), (2e-3, 2.0)]):
            norm = engine.enqueue(step, update_of(engine, batch_of(100 * step + 1)), lr, scale, False)[-1]
            assert norm.isfinite() == (scale < 100)
    assert engines[1].strategy.graph_captures == 2
    start, eager, replayed = (
        torch.nn.utils.parameters_to_vector(each.parameters()).cpu()
        for each in (model, engines[0].model, engines[1].model)
    )
    assert (replayed - eager).norm() < 0.02 * (eager - start).norm()


def test_bins_have_few_shapes_and_come_from_the_loader(monkeypatch):
    random = np.random.default_rng(0)
    lengths = (random.gamma(3, 10, (20_000, 1)) * random.normal(1, 0.12, (20_000, 2))).clip(2, 256).astype(int)
    pairs = Pairs.of(np.full(lengths.sum(), 5), lengths)
    engine = engine_for(random_model(max_length=256), "hardware={attention: sdpa, micro_tokens: 20000}")
    loader = Loader(load_config("tiny"), engine.hardware, engine.ranks, BOS)
    updates = list(islice(loader.load([Window.of(pairs, np.arange(len(pairs)), 0)], 4096), 100))
    batches = [batch for update in updates for batch in update.batches.values()]
    assert len({batch.source.joint_bins.shapes for batch in batches}) <= 10
    assert len({tuple(each.shape for each in tensors_of(batch)) for batch in batches}) <= 50
    monkeypatch.delattr("seqloom.model.kernels.bins.fill_bins")
    assert not engine.step(1, updates[0], 1e-3).skipped


@pytest.mark.parametrize("mode", ["graphs", "both"])
def test_each_replay_has_the_dropout_of_its_seed_and_share(mode):
    engine, batch = engine_for(random_model(dropout=0.3), *MODES[mode]), batch_of(1)

    def loss(seed, share=1.0):
        engine.model.scale_dropout(share)
        return loss_and_gradient(engine, batch, step=seed)[0]

    first, other, again, third = map(loss, (1, 2, 1, 3))
    assert first == again and len({first, other, third}) == 3
    assert loss(1, 0) == loss(2, 0) == pytest.approx(random_model()(batch, 0.1).total.item(), rel=6e-3)
    assert loss(2) == other


@pytest.mark.slow
def test_a_time_budget_times_replays_and_not_recordings(tmp_path, corpus, monkeypatch):
    """On this clock a recording takes ten times as long as a replay."""
    step, clock, recordings = Engine.start_step, [0.0], []

    def timed_step(engine, *arguments, **options):
        before = engine.strategy.graph_captures
        outcome = step(engine, *arguments, **options)
        recordings.append(engine.strategy.graph_captures > before)
        clock[0] += 10 if recordings[-1] else 1
        return outcome

    def fit_to_budget(plan, engine, _start_time, heartbeat):
        plan = time_budget.fit_to_budget(plan, engine, 0.0, heartbeat)
        planned.append(plan.config.train.steps)
        return replace(plan, experiment=plan.experiment.with_config(plan.config.with_settings("train", steps=1)))

    planned = []
    monkeypatch.setattr(Engine, "start_step", timed_step)
    monkeypatch.setattr(time_budget, "monotonic", lambda: clock[0])
    monkeypatch.setattr("seqloom.trainer.run.fit_to_budget", fit_to_budget)
    train(tmp_path, *corpus, "train={dropout_epochs: 2, minutes: 10}", "hardware.precision=bf16", *MODES["graphs"])
    assert 0 < sum(recordings) < len(recordings) / 2 and planned[0] == pytest.approx(600 - clock[0], abs=15)


@pytest.mark.parametrize("attention", ["flash", "sdpa", pytest.param("flex", marks=pytest.mark.slow)])
def test_nothing_is_compiled_after_the_first_update(attention):
    model = random_model(dropout=0.3, **LAYOUTS["rotary"] | WIDE_HEADS)
    engine = engine_for(model, f"hardware.attention={attention}", *MODES["both" if GPU else "compiled"])
    alike = random_sentences(6, 0, 4)  # all its sizes are equal, and 64
    loss_and_gradient(engine, make_batch(alike, alike, fix_shape))
    with torch.compiler.set_stance("fail_on_recompile"):
        for stair, pairs in enumerate((90, 0, 7, 40)):
            engine.model.scale_dropout(stair / 4)
            loss_and_gradient(engine, batch_of(stair, pairs))
        loss_and_gradient(engine, make_batch([[5] * 300], [[6, 2]], fix_shape))
        with torch.inference_mode():
            assert engine.model.eval()(batch_of(1).to(DEVICE)).total.isfinite()


@needs_gpu
@pytest.mark.parametrize(("mode", "optimizer"), [("eager", "muon"), ("both", "adam"), ("triton", "muon")])
def test_an_update_is_queued_without_waiting(mode, optimizer):
    engine = engine_for(random_model(dropout=0.1), f"train.optimizer={optimizer}", *MODES[mode])
    update = update_of(engine, batch_of(1), batch_of(101))
    engine.step(1, update, 1e-3)
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = engine.enqueue(2, update, 1e-3, 1.0, False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "mode"),
    [
        ("bf16", "both"),
        ("fp16", "eager"),
        pytest.param("bf16", "triton", marks=needs_gpu),
        pytest.param("fp16", "triton", marks=needs_gpu),
    ],
)
def test_training_learns_and_translates_as_the_cpu_does(tmp_path, pairs, precision, mode):
    recipe = "train.optimizer=muon", "train.cooldown=0.3", "data.vocab_size=450", "model.dropout=0"
    out = train(tmp_path, *recipe, f"hardware.precision={precision}", *MODES[mode])
    assert metrics(out)[-1]["valid/bleu"] > 80
    lines = [source for source, _ in pairs[:50]]
    assert seqloom.load(out, DEVICE.type).translate(lines) == seqloom.load(out, "cpu").translate(lines)


@pytest.mark.parametrize("mode", ["eager", "graphs", TRITON])
def test_a_deterministic_run_resumes_bit_for_bit(tmp_path, corpus, mode):
    settings = *corpus, "train={steps: 8, save_every: 4}", "hardware={precision: bf16, deterministic: true}"
    unbroken = train(tmp_path / "unbroken", *settings, *MODES[mode])
    assert_same_run(train(cut_back(unbroken, tmp_path / "resumed", 4), *settings, *MODES[mode]), unbroken)
    assert not torch.are_deterministic_algorithms_enabled()


def test_queueing_updates_ahead_changes_nothing_and_a_stop_saves_the_last_of_them(tmp_path, corpus):
    settings = *corpus, "train={steps: 12, log_every: 6}", "hardware={precision: bf16, deterministic: true}"
    settings += (*MODES["graphs"],)
    with patch.object(Engine, "can_run_ahead", False):
        waiting = train(tmp_path / "waiting", *settings)
    start_step = Engine.start_step
    stopping = patch.object(
        Engine, "start_step", lambda self, step, *rest: start_step(self, step, *rest[:2], step == 2)
    )
    with stopping, pytest.raises(KeyboardInterrupt):
        train(tmp_path / "ahead", *settings)
    assert saved_steps(tmp_path / "ahead") == [3]
    assert_same_run(train(tmp_path / "ahead", *settings), waiting)


@needs_gpu
@pytest.mark.parametrize("mode", ["eager", "graphs", "triton", "trial"])
def test_the_micro_batch_that_auto_chooses_fits(mode, trial_cache):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(6 * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        assert (
            bench(load_config("base", ["hardware={memory_gb: 6, compile: false}", *MODES.get(mode, [])]), 1)[
                "tokens_per_s"
            ]
            > 0
        )
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.slow
def test_a_launcher_starts_nccl(tmp_path):
    (tmp_path / "rank.py").write_text(
        "import torch, torch.distributed as dist; from seqloom.trainer.distributed import Ranks\n"
        "from seqloom.config import HardwareConfig; ranks = Ranks(HardwareConfig()); ranks.use_device()\n"
        "total = torch.ones(1, device=ranks.device); dist.all_reduce(total); print(dist.get_backend(), int(total))"
    )
    ranks = torch.cuda.device_count() or 2
    result = cli(command=torchrun(ranks, tmp_path / "rank.py"))
    assert f"{'nccl' if GPU else 'gloo'} {ranks}" in result.stdout, result.stderr


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.parametrize("kernels", ["plain", TRITON])
def test_zero_follows_the_plain_run(tmp_path, corpus, kernels):
    layouts = [f"strategy: {name}" for name in ("ddp", "zero1", "zero2", "zero3")]
    layouts.append("offload_optimizer: true, offload_parameters: true")
    settings = *corpus, *EXACT, "train.optimizer=muon", "model.activation=gelu", "train.eps=1e-6", *MODES["eager"]
    settings += (f"hardware.triton={kernels == 'triton'}",)
    runs = {tmp_path / str(at): [*settings, f"hardware={{{each}}}"] for at, each in enumerate(layouts)}
    train_many(1, runs, *["--stand-ins"] * (not GPU))
    for at in range(1, len(layouts)):
        assert metrics(tmp_path / str(at))[0]["run/zero_stage"] == min(at, 3)
        assert_same_experiment(tmp_path / str(at), tmp_path / "0")


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_two_ranks_follow_one(tmp_path, corpus):
    settings = *corpus, *EXACT, "hardware={precision: bf16, micro_tokens: 600, trial: false}", "train.optimizer=muon"
    runs = {tmp_path / mode: [*settings, *MODES[mode]] for mode in ("eager", "graphs")}
    if find_spec("deepspeed"):
        runs[tmp_path / "zero2"] = [*settings, "hardware.strategy=zero2"]
    train_many(2, runs, *["--stand-ins"] * (not GPU))
    one = metrics(train(tmp_path / "one", *settings))
    for out in runs:
        assert metrics(out)[0]["run/ranks"] == 2 <= metrics(out)[0]["run/accumulation"]
        for key in ("train/loss", "train/grad_norm"):
            assert [row[key] for row in metrics(out)] == pytest.approx([row[key] for row in one], rel=0.01)


@pytest.mark.skipif(GPU, reason="it stands in for a GPU")
def test_an_update_has_few_operations_and_never_waits():
    """The limits are half of what separate matmuls, autocast's casts and a loop over Muon's matrices dispatch."""
    result = cli(ROOT / "tests/fake_step.py", command=[sys.executable])
    assert result.returncode == 0, result.stderr
    counts = {name: sum(found.values()) - found["allocation"] for name, found in json.loads(result.stdout).items()}
    limits = {
        "base, 136 pairs, eager": 616,
        "base, 833 pairs, eager": 715,
        "base, 833 pairs, graphs": 50,
        "base-fast, 136 pairs, eager": 1181,
        "base-fast, 833 pairs, eager": 1280,
        "base-fast, 833 pairs, graphs": 50,
    }
    assert all(0 < counts[name] <= limit for name, limit in limits.items()), counts


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ("hardware={attention: flash, precision: fp32}", "attention=flash needs bf16 or fp16"),
        ("hardware.attention=flash model.positions=relative", "needs model.positions other than relative"),
        ("hardware.attention=flash model.attention_dropout=0.1", "needs model.attention_dropout=0"),
        ("hardware.attention=flash model.heads=8", "needs heads whose width is a multiple of 8"),
        ("hardware={attention: triton, compile: true}", "attention=triton does not work with hardware.compile"),
        ("hardware.attention=flex", "attention=flex needs heads of width 16 or more"),
        ("hardware={cuda_graphs: true, strategy: zero2}", "cuda_graphs works with ddp, not with zero2"),
        ("hardware={cuda_graphs: true, checkpoint_activations: true}", "not work with hardware.checkpoint_activations"),
    ],
)
def test_a_named_path_that_cannot_work_is_refused(settings, message):
    with pytest.raises(seqloom.SeqloomError, match=message):
        engine_for(random_model(), *re.split(r" (?=model\.)", settings))
