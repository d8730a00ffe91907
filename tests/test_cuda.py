"""The GPU's path. `pytest -m cuda` runs it on a GPU; anywhere else it is rehearsed on the CPU, with stand-ins."""

import copy
import sys
from contextlib import ExitStack, nullcontext
from functools import partialmethod
from importlib.util import find_spec

import pytest
import torch
from stand_ins import gpu_stand_ins
from support import (
    EXACT,
    LAYOUTS,
    ROOT,
    assert_same_experiment,
    assert_same_run,
    cli,
    cut_back,
    gradients,
    metrics,
    random_model,
    random_sentences,
    torchrun,
    train,
    train_many,
)

import seqloom
from seqloom.batch import Batch, fix_shape
from seqloom.config import load_config
from seqloom.data.loader import Update
from seqloom.data.plan import Position
from seqloom.model.attention import BinnedAttention, FlashAttention, within_sentences
from seqloom.model.network import Network
from seqloom.trainer.bench import bench
from seqloom.trainer.engine import Engine, Ranks, resolve_hardware

pytestmark = pytest.mark.cuda
GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if GPU else "cpu")
MODES = {
    "eager": [],
    "compiled": ["hardware.compile=true"],
    "graphs": ["hardware.cuda_graphs=true"],
    "both": ["hardware.compile=true", "hardware.cuda_graphs=true"],
}
needs_gpu = pytest.mark.skipif(not GPU, reason="needs a GPU")


@pytest.fixture(autouse=True)
def device(monkeypatch):
    if GPU and torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention and bf16 need compute capability 8.0")
    if not GPU:  # test_model.py has the CPU's own kernels
        monkeypatch.setattr(Network, "compile_layers", partialmethod(Network.compile_layers, backend="aot_eager"))
    torch.compiler.reset()
    with nullcontext() if GPU else gpu_stand_ins():
        yield


def batch_of(seed, pairs=40):
    """Seeds that differ by 100 give other sentences of one shape."""
    sides = [random_sentences(pairs, side + seed % 100) for side in (0, 50)]
    order = torch.randperm(pairs, generator=torch.Generator().manual_seed(seed)).tolist()
    return Batch.from_lists(sides[0], [sides[1][row] for row in order], fix_shape)


def engine_for(model, *overrides):
    settings = {"model": model.config.model_dump(), "hardware": {"precision": "bf16"}}
    config, ranks = load_config(settings, overrides), Ranks(0)
    assert ranks.device.type == DEVICE.type
    return Engine(ranks, config, resolve_hardware(config, ranks), lambda *_: copy.deepcopy(model), ExitStack())


def loss_and_gradient(engine, *batches):
    loss, found = sum(engine.strategy.accumulate(each, 0.5, each is batches[-1])[0].item() for each in batches), []
    engine.strategy.step(lambda shards, _: found.extend(2 * shard.grad for shard in shards))
    return loss, torch.cat(found).cpu()


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_is_chosen_and_equals_sdpa(causal):
    batch = batch_of(1).to(DEVICE)
    queries, keys = batch.target, batch.target if causal else batch.source
    with torch.autocast(DEVICE.type, torch.bfloat16):
        flash = within_sentences(queries, keys, heads=4, head_dim=32, causal=causal)
    assert isinstance(flash, FlashAttention)
    inputs = [torch.randn(len(side.ids), 4, 32, device=DEVICE, requires_grad=True) for side in (queries, keys, keys)]
    got = flash(*(x.bfloat16() for x in inputs)).float()
    expected = BinnedAttention(queries, keys, 4, causal, 0)(*inputs)
    torch.testing.assert_close(got, expected, rtol=0.03, atol=0.03)
    direction = torch.randn_like(got)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, direction) for y in (got, expected)), rtol=0.06, atol=0.06
    )


@pytest.mark.parametrize(
    ("layout", "precision", "mode"),
    [
        *((layout, precision, "eager") for layout in LAYOUTS for precision in ("fp32", "fp16", "bf16")),
        ("default", "bf16", "graphs"),
        ("post-norm", "fp16", "compiled"),
        ("rotary", "bf16", "both"),
    ],
)
def test_loss_and_gradients_equal_the_cpus_in_fp32(layout, precision, mode):
    reference, tolerance = random_model(**LAYOUTS[layout]), {"fp32": 1e-4, "fp16": 0.02, "bf16": 0.06}[precision]
    engine = engine_for(reference, f"hardware.precision={precision}", *MODES[mode])
    filler = Batch.from_lists([], [], fix_shape)
    for batches in ([batch_of(1)], [batch_of(101), filler], [batch_of(2, 20), batch_of(201), batch_of(102, 20)]):
        plain = sum(reference(each, 0.1).total for each in batches)
        expected = torch.cat([each.flatten() for each in gradients(plain, reference).values()])
        loss, gradient = loss_and_gradient(engine, *batches)
        assert loss == pytest.approx(plain.item(), rel=tolerance / 10)
        assert (gradient - expected).norm() < tolerance * expected.norm()
    loss, gradient = loss_and_gradient(engine, filler)
    assert loss == 0 and not gradient.any()


@pytest.mark.parametrize("mode", ["graphs", "both"])
def test_each_replay_has_the_dropout_of_its_seed_and_share(mode):
    engine, batch = engine_for(random_model(dropout=0.3), *MODES[mode]), batch_of(1)

    def loss(seed, share=1.0):
        engine.model.scale_dropout(share)
        torch.manual_seed(seed)
        return loss_and_gradient(engine, batch)[0]

    first, other, again, third = map(loss, (1, 2, 1, 3))
    assert first == again and len({first, other, third}) == 3
    assert loss(1, 0) == loss(2, 0) == pytest.approx(random_model()(batch, 0.1).total.item(), rel=6e-3)
    assert loss(2) == other


def test_nothing_is_compiled_after_the_first_update():
    engine = engine_for(random_model(dropout=0.3, **LAYOUTS["rotary"]), *MODES["both"])
    alike = random_sentences(6, 0, 4)  # all its sizes are equal, and 64
    loss_and_gradient(engine, Batch.from_lists(alike, alike, fix_shape))
    with torch.compiler.set_stance("fail_on_recompile"):
        for stair, pairs in enumerate((90, 0, 7, 40)):
            engine.model.scale_dropout(stair / 4)
            loss_and_gradient(engine, batch_of(stair, pairs))
        loss_and_gradient(engine, Batch.from_lists([[5] * 300], [[6, 2]], fix_shape))
        with torch.inference_mode():
            assert engine.model.eval()(batch_of(1).to(DEVICE)).total.isfinite()


@needs_gpu
@pytest.mark.parametrize(("mode", "optimizer"), [("eager", "muon"), ("both", "adam")])
def test_an_update_is_queued_without_waiting(mode, optimizer):
    engine = engine_for(random_model(dropout=0.1), f"train.optimizer={optimizer}", *MODES[mode])
    update = Update({0: batch_of(1), 1: batch_of(101)}, 800, 800, Position())
    engine.step(1, update)
    torch.cuda.set_sync_debug_mode("error")
    try:
        figures = engine.queue(2, update, 1e-3, 1.0, False)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert figures.isfinite().all()


@pytest.mark.slow
@pytest.mark.parametrize(("precision", "mode"), [("bf16", "both"), ("fp16", "eager")])
def test_training_learns_and_translates_as_the_cpu_does(tmp_path, pairs, precision, mode):
    recipe = "train.optimizer=muon", "train.cooldown=0.3", "data.vocab_size=450", "model.dropout=0"
    out = train(tmp_path, *recipe, f"hardware.precision={precision}", *MODES[mode])
    assert metrics(out)[-1]["valid/bleu"] > 80
    lines = [source for source, _ in pairs[:50]]
    assert seqloom.load(out, DEVICE.type).translate(lines) == seqloom.load(out, "cpu").translate(lines)


@pytest.mark.parametrize("mode", ["eager", "graphs"])
def test_a_deterministic_run_resumes_bit_for_bit(tmp_path, corpus, mode):
    settings = *corpus, "train={steps: 8, save_every: 4}", "hardware={precision: bf16, deterministic: true}"
    unbroken = train(tmp_path / "unbroken", *settings, *MODES[mode])
    assert_same_run(train(cut_back(unbroken, tmp_path / "resumed", 4), *settings, *MODES[mode]), unbroken)
    assert not torch.are_deterministic_algorithms_enabled()


@needs_gpu
@pytest.mark.parametrize("mode", ["eager", "graphs"])
def test_the_pass_that_auto_chooses_fits(mode):
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(6 * 2**30 / torch.cuda.mem_get_info()[1])
    try:
        assert bench(load_config("base", ["hardware.memory_gb=6", *MODES[mode]]), 1)["tokens_per_s"] > 0
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.slow
def test_a_launcher_starts_nccl(tmp_path):
    (tmp_path / "rank.py").write_text(
        "import torch, torch.distributed as dist; from seqloom.trainer.engine import Ranks\n"
        "total = torch.ones(1, device=Ranks(1).device); dist.all_reduce(total); print(dist.get_backend(), int(total))"
    )
    ranks = torch.cuda.device_count() or 2
    result = cli(command=torchrun(ranks, tmp_path / "rank.py"))
    assert f"{'nccl' if GPU else 'gloo'} {ranks}" in result.stdout, result.stderr


@pytest.mark.slow
@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
def test_zero_follows_the_plain_run(tmp_path, corpus):
    layouts = [f"strategy: {name}" for name in ("ddp", "zero1", "zero2", "zero3")]
    layouts.append("offload_optimizer: true, offload_parameters: true")
    settings = *corpus, *EXACT, "train.optimizer=muon", "model.activation=gelu", "train.eps=1e-6"
    train_many(1, {tmp_path / str(at): [*settings, f"hardware={{{each}}}"] for at, each in enumerate(layouts)})
    for at in range(1, len(layouts)):
        assert metrics(tmp_path / str(at))[0]["run/zero_stage"] == min(at, 3)
        assert_same_experiment(tmp_path / str(at), tmp_path / "0")


@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="needs two GPUs")
def test_two_ranks_follow_one(tmp_path, corpus):
    settings = *corpus, *EXACT, "hardware={precision: bf16, micro_tokens: 600}"
    runs = {tmp_path / mode: [*settings, *MODES[mode]] for mode in ("eager", "graphs")}
    train_many(2, runs, *["--stand-ins"] * (not GPU))
    one = metrics(train(tmp_path / "one", *settings))
    for out in runs:
        assert metrics(out)[0]["run/ranks"] == 2 <= metrics(out)[0]["run/accumulation"]
        for key in ("train/loss", "train/grad_norm"):
            assert [row[key] for row in metrics(out)] == pytest.approx([row[key] for row in one], rel=0.01)


def test_an_update_traces_on_fake_tensors():
    result = cli(ROOT / "tests/fake_step.py", command=[sys.executable])
    assert result.returncode == 0 and result.stdout.count("traced") == 2, result.stderr


@pytest.mark.parametrize(
    ("setting", "reason"),
    [
        ("hardware.precision=fp32", "needs bf16 or fp16"),
        ("model.positions=relative", "needs model.positions other than relative"),
        ("model.attention_dropout=0.1", "needs model.attention_dropout=0"),
        ("model.heads=8", "needs heads whose width is a multiple of 8"),
        ("hardware.strategy=zero2", "works with ddp, not with zero2"),
        ("hardware.checkpoint_activations=true", "does not work with hardware.checkpoint_activations"),
    ],
)
def test_graphs_that_would_repeat_one_batchs_layout_are_refused(setting, reason):
    with pytest.raises(seqloom.SeqloomError, match=f"hardware.cuda_graphs {reason}"):
        engine_for(random_model(), *MODES["graphs"], setting)
