"""Each branch on the kind of device, taken on its GPU side with the libraries' real code."""

import gc
import os
import re
import sys
import weakref
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest
import torch
from stand_ins import cuda_driver
from support import ROOT, cli, make_batch, metrics, random_sentences, train

import seqloom
from seqloom import SeqloomError, device
from seqloom.batch import as_buffer, fix_shape, in_buffer, tensors_of
from seqloom.config import HardwareConfig, ModelConfig, load_config
from seqloom.device import BACKENDS, backend_of, training_device
from seqloom.diagnostics import machine
from seqloom.model.kernels.attention import prepare_attention
from seqloom.tasks import translation as translating
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import Engine, resolve_hardware
from seqloom.trainer.engine.hardware import describe
from seqloom.trainer.engine.stopwatch import Stopwatch
from seqloom.trainer.trial import search

CUDA = torch.device("cuda", 0)


@pytest.fixture
def cards(monkeypatch):
    """torch finds that many CUDA GPUs."""

    def have(count):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: count > 0)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)

    return have


@pytest.fixture
def mac(monkeypatch):
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: True)
    monkeypatch.setattr(torch.mps, "recommended_max_memory", lambda: 10 * 2**30)


def resolved(*overrides):
    config = load_config("base", overrides)
    ranks = Ranks(config.hardware)
    return resolve_hardware(config, ranks), ranks


def test_no_other_module_asks_what_kind_of_device_it_has():
    """Recording graphs is for CUDA alone, and `doctor` looks at the driver."""
    asking = r"\.is_(cpu|cuda|mps)\b|\.type [!=]= \"|torch\.(cuda|mps)\b|version\.hip"
    found = {path.name for path in (ROOT / "seqloom").rglob("*.py") if re.search(asking, path.read_text())}
    assert found == {"device.py", "cuda_graphs.py", "machine.py"}


@pytest.mark.parametrize(
    ("card", "precision", "attention", "halves"),
    [
        ("H100", "bf16", "flash", ["bf16", "fp16"]),
        ("T4", "fp32", "sdpa", ["fp16"]),
        ("MI100", "bf16", "sdpa", ["bf16", "fp16"]),
    ],
)
def test_without_the_trial_a_card_gets_only_what_is_sure_to_work(cards, card, precision, attention, halves):
    cards(1)
    with cuda_driver(card):
        hardware, ranks = resolved("hardware.trial=false")
        settings = hardware.settings
        assert (settings.device, settings.precision, settings.attention) == ("cuda", precision, attention)
        assert f"Ranks: 1 ({card}). Strategy: ddp, {attention} attention." in describe(hardware, ranks)
        assert hardware.memory == 16 * 2**30 and backend_of(CUDA).half_precisions(CUDA, 512, 2048) == halves
        assert resolved()[0].settings.trial


def test_the_gpu_is_left_alone_until_the_engine_starts(cards, monkeypatch):
    """In exclusive mode, a context in the parent would lock the trial's child out."""
    cards(2)
    monkeypatch.setattr("seqloom.trainer.distributed.ranks.PartialState", state := MagicMock())
    monkeypatch.setattr("accelerate.utils.environment.get_gpu_info", lambda: (["NVIDIA GeForce RTX 4090"] * 2, 2))
    monkeypatch.setattr("accelerate.utils.environment.subprocess.check_output", lambda *_, **__: "550.0\n550.0")
    monkeypatch.setattr(os, "environ", os.environ.copy())
    with cuda_driver():
        _, ranks = resolved()
    state.assert_not_called()
    ranks.use_device("cuda")
    assert state.call_args.kwargs["cpu"] is False and os.environ["NCCL_P2P_DISABLE"] == "1"


def test_each_rank_finds_its_card(cards, monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "4")
    cards(1)
    with pytest.raises(SeqloomError, match="4 processes here, for 1 GPUs"):
        training_device("auto", True)
    monkeypatch.setenv("SLURM_PROCID", "7")
    for count, index in ((4, 3), (1, 0)):
        cards(count)
        assert training_device("auto", True) == torch.device("cuda", index) and os.environ["LOCAL_RANK"] == str(index)


def test_a_named_device_is_taken_or_refused(cards, monkeypatch):
    with pytest.raises(SeqloomError, match=r"hardware\.device=cuda: torch finds no such GPU"):
        training_device("cuda", False)
    cards(1)
    assert training_device("cpu", False).type == "cpu"
    monkeypatch.setenv("ACCELERATE_USE_CPU", "true")
    assert training_device("auto", False).type == "cpu"
    with pytest.raises(SeqloomError, match="the launcher asks for the CPU"):
        training_device("cuda", False)


def test_apples_gpu_is_chosen_for_one_process_and_tried_against_the_cpu(mac):
    hardware, ranks = resolved()
    assert hardware.settings.device == "mps" and hardware.settings.trial
    assert resolved("hardware.strategy=zero2")[0].settings.device == "cpu"
    with pytest.raises(SeqloomError, match="Apple's GPU serves one process"):
        training_device("mps", True)

    def tried(broken):
        report = search.Report("", {key: getattr(hardware.asked, key) for key in search.DECIDED_KEYS})
        workload = SimpleNamespace(config=load_config("base", ["train.steps=1"]), first_step=0)
        finder = search.Search(workload, hardware, ranks, None, report, search.Measurements())
        finder._largest_micro_batch = lambda _: 1
        finder._measure = lambda candidate, _: (
            search.Result(candidate, "crashed")
            if candidate.device == broken
            else search.Result(candidate, tokens_per_s=1000.0 * len(report.results) + 1000, agrees=True)
        )
        finder.run()
        return [str(each.candidate) for each in report.results[:3]], report.chosen["device"]

    assert tried(None) == (["cpu, fp32, sdpa", "mps, fp32, sdpa", "mps, bf16, sdpa"], "mps")
    assert tried("mps")[1] == "cpu"


def test_the_probe_leaves_room_for_other_jobs_and_for_memory_gb():
    with cuda_driver():
        for most, share in ((16, 0.9 * 12 / 16), (6, 0.9 * 6 / 16)):
            BACKENDS["cuda"].limit_memory(CUDA, most * 2**30, 0.9)
            torch.cuda.set_per_process_memory_fraction.assert_called_with(pytest.approx(share), 0)


@pytest.mark.parametrize(
    ("name", "tflops"),
    [("NVIDIA H100 80GB HBM3", 989), ("NVIDIA H100 PCIe", 756), ("NVIDIA A100-SXM4-80GB", 312), ("NVIDIA L40", None)],
)
def test_mfu_is_against_a_known_cards_rated_peak(name, tflops):
    with cuda_driver():
        torch.cuda.get_device_properties(CUDA).name = name
        assert BACKENDS["cuda"].rated_flops(CUDA, torch.bfloat16) == (tflops and tflops * 1e12)
        assert BACKENDS["cuda"].rated_flops(CUDA, torch.float32) is None


def test_decoding_fills_a_gpus_spare_memory_unless_told_a_batch_size(trained, pairs, monkeypatch):
    translator, lines = seqloom.load(trained), [source for source, _ in pairs[:400]]
    expected, sizes, search = translator.translate(lines), [], translating.search
    monkeypatch.setattr(
        translating, "search", lambda *given, **more: sizes.append(len(given[2])) or search(*given, **more)
    )
    monkeypatch.setattr(BACKENDS["cpu"], "spare_memory", lambda _: 2**32)
    assert translator.translate(lines) == expected and sizes == [400]
    assert translator.translate(lines, batch_tokens=8192) == expected and len(sizes) > 2


def test_a_gpu_is_timed_by_its_own_events(monkeypatch):
    monkeypatch.setattr(device, "perf_counter", None)
    with cuda_driver():
        clock = Stopwatch(CUDA)
        with clock.running():
            pass
        assert clock.read() > 0 == clock.read()


@pytest.mark.parametrize("kernel", ["flash", "sdpa", "flex"])
def test_a_batch_travels_in_one_aligned_buffer(kernel):
    batch = make_batch(random_sentences(9, 1), random_sentences(9, 2), fix_shape)
    batch = prepare_attention(batch, kernel, ModelConfig(), CUDA)
    buffer = as_buffer(batch)
    sent = tensors_of(in_buffer(batch, buffer))
    torch.testing.assert_close(sent, tensors_of(batch), rtol=0, atol=0)
    assert all((each.data_ptr() - buffer.data_ptr()) % 16 == 0 for each in sent)


@pytest.mark.parametrize(
    "message",
    [
        "CUDA error: out of memory",
        "CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`",
        "MPS backend out of memory",
    ],
)
def test_each_librarys_lack_of_memory_is_recognised(message):
    with pytest.raises(SeqloomError, match="rank 0 ran out of memory"), Ranks(HardwareConfig()).together():
        raise RuntimeError(message)


def test_doctor_names_the_build_that_a_v100_needs(monkeypatch):
    monkeypatch.setattr(torch, "ones", MagicMock(side_effect=RuntimeError("no kernel image is available")))
    with cuda_driver("T4"):
        torch.cuda.get_device_properties(0).minor = 0
        assert "CUDA 12.6" in machine._gpu(0).remedy


@pytest.mark.processes
def test_deepspeed_starts_with_its_cuda_accelerator():
    program = """
import deepspeed, torch.distributed as dist
from seqloom.utils import private
assert deepspeed.get_accelerator().device_name() == "cuda"
private.skip_shared_memory_extension(deepspeed)
dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
"""
    result = cli("-c", program, command=[sys.executable], env=os.environ | {"DS_ACCELERATOR": "cuda"})
    assert result.returncode == 0, result.stderr


@pytest.mark.processes
def test_deepspeed_overlaps_never_synchronises_for_its_timer_and_is_freed(tmp_path, corpus, monkeypatch):
    """With 32 * 1,000,001 parameters, its buckets would be of an odd size."""
    monkeypatch.setattr("seqloom.trainer.engine.engine.parameter_count", lambda _: 32 * 1_000_001)
    engines, step = [], Engine.start_step

    def watched(engine, *arguments, **options):
        inner = engine.strategy._engine
        assert inner.zero_overlap_comm() and not inner.tput_timer.config.enabled
        engines.append([weakref.ref(each) for each in (inner.optimizer, engine.model)])
        return step(engine, *arguments, **options)

    monkeypatch.setattr(Engine, "start_step", watched)
    for strategy in ("zero1", "zero2", "zero3"):
        assert len(metrics(train(tmp_path / strategy, *corpus, "train.steps=1", f"hardware.strategy={strategy}"))) == 1
    gc.collect()
    assert [[each() is None for each in alive] for alive in engines] == [[True, True]] * 3


def test_an_odd_bucket_in_a_deepspeed_json_is_refused(tmp_path):
    (path := tmp_path / "ds.json").write_text('{"zero_optimization": {"stage": 2, "allgather_bucket_size": 1000001}}')
    with pytest.raises(SeqloomError, match="allgather_bucket_size to 1000001, but DeepSpeed needs an even number"):
        resolved(f"hardware.deepspeed_config={path}")


def test_validation_under_zero3_holds_one_whole_copy_at_a_time(tmp_path, corpus, monkeypatch):
    copies, alive, model_with = [], [], Engine.model_with

    def watched(engine, weights):
        alive.append(sum(each() is not None for each in copies))
        model = model_with(engine, weights)
        copies.append(weakref.ref(model.output_weight))
        return model

    monkeypatch.setattr(Engine, "model_with", watched)
    gc.disable()  # a GPU does not wait for the collector either
    try:
        train(tmp_path, *corpus, "hardware.strategy=zero3", "train={steps: 4, save_every: 1, average: 3, ema: 0.5}")
    finally:
        gc.enable()
    assert alive == [0, 0, 0]
