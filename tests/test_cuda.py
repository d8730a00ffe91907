"""Run by `make gpu`."""

import copy
import shutil
from importlib.util import find_spec

import pytest
import torch
from support import (
    EXACT,
    LAYOUTS,
    accelerate,
    assert_same_experiment,
    assert_same_run,
    cli,
    gradients,
    metrics,
    random_model,
    random_sentences,
    train_arguments,
)

import seqloom
from seqloom.batch import Batch
from seqloom.model.attention import BinnedAttention, FlashAttention, within_sentences

pytestmark = [pytest.mark.cuda, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")]
CUDA = torch.device("cuda")


@pytest.fixture
def batch():
    return Batch.from_lists(random_sentences(40, seed=1), random_sentences(40, seed=2), 64)


@pytest.fixture
def ampere():
    if torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("flash attention and bf16 need compute capability 8.0")


def train_on_gpu(out, *overrides, **options):
    result = cli("train", *train_arguments(out, *overrides), **options)
    assert result.returncode == 0 and torch.cuda.get_device_name(0) in result.stderr, result.stderr
    return out


@pytest.mark.parametrize("causal", [False, True])
def test_flash_attention_is_chosen_and_equals_sdpa(ampere, batch, causal):
    queries = batch.target.to(CUDA)
    keys = queries if causal else batch.source.to(CUDA)
    with torch.autocast("cuda", torch.bfloat16):
        flash = within_sentences(queries, keys, heads=4, head_dim=32, causal=causal)
    assert isinstance(flash, FlashAttention)
    inputs = [torch.randn(len(side.ids), 4, 32, device=CUDA, requires_grad=True) for side in (queries, keys, keys)]
    got = flash(*(x.bfloat16() for x in inputs)).float()
    expected = BinnedAttention(queries, keys, 4, causal, 0)(*inputs)
    torch.testing.assert_close(got, expected, rtol=0.03, atol=0.03)
    direction = torch.randn_like(got)
    torch.testing.assert_close(
        *(torch.autograd.grad(y, inputs, direction) for y in (got, expected)), rtol=0.06, atol=0.06
    )


@pytest.mark.parametrize("options", LAYOUTS.values(), ids=LAYOUTS)
@pytest.mark.parametrize(
    ("dtype", "compiled", "tolerance"),
    [
        (torch.float32, False, 1e-4),
        (torch.float16, False, 0.02),
        (torch.bfloat16, False, 0.06),
        (torch.bfloat16, True, 0.06),
    ],
)
def test_loss_and_gradients_equal_the_cpus(ampere, batch, options, dtype, compiled, tolerance):
    reference = random_model(**options)
    model = copy.deepcopy(reference).to(CUDA)
    if compiled:
        torch.compiler.reset()
        model.compile_layers()
    with torch.autocast("cuda", dtype, enabled=dtype != torch.float32):
        loss = model(batch.to(CUDA), 0.1).total
    plain = reference(batch, 0.1).total
    assert loss.item() == pytest.approx(plain.item(), rel=tolerance / 10)
    got, expected = (
        torch.cat([g.flatten().cpu() for g in gradients(*each).values()])
        for each in ((loss, model), (plain, reference))
    )
    assert (got - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("precision", ["auto", "fp16"])
def test_training_learns_and_translates_as_the_cpu_does(tmp_path, pairs, precision):
    recipe = "train.optimizer=muon", "train.cooldown=0.3", "data.vocab_size=450", "model.dropout=0"
    out = train_on_gpu(tmp_path, *recipe, f"hardware.precision={precision}")
    assert metrics(out)[-1]["valid/bleu"] > 80
    lines = [source for source, _ in pairs[:50]]
    assert seqloom.load(out, "cuda").translate(lines) == seqloom.load(out, "cpu").translate(lines)


def test_a_deterministic_run_resumes_bit_for_bit(tmp_path, corpus):
    settings = (
        *corpus,
        "train.steps=8",
        "train.save_every=4",
        "hardware.precision=auto",
        "hardware.deterministic=true",
    )
    unbroken = train_on_gpu(tmp_path / "unbroken", *settings)
    resumed = shutil.copytree(unbroken, tmp_path / "resumed")
    shutil.rmtree(resumed / "checkpoints/step-000008")
    assert_same_run(train_on_gpu(resumed, *settings), unbroken)


@pytest.mark.skipif(not find_spec("deepspeed"), reason="needs DeepSpeed")
@pytest.mark.parametrize(
    "layout",
    ["strategy: zero1", "strategy: zero2", "strategy: zero3", "offload_optimizer: true, offload_parameters: true"],
)
def test_zero_follows_the_plain_run(tmp_path, corpus, layout):
    settings = *corpus, *EXACT, "train.optimizer=muon"
    sharded = train_on_gpu(tmp_path / "zero", *settings, f"hardware={{{layout}}}")
    assert metrics(sharded)[0]["run/zero_stage"] > 0
    assert_same_experiment(sharded, train_on_gpu(tmp_path / "plain", *settings))


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_follow_one(tmp_path, corpus):
    settings = *corpus, "train.steps=8", "model.dropout=0"
    two = train_on_gpu(tmp_path / "two", *settings, command=accelerate(2, "--multi_gpu"))
    one = train_on_gpu(tmp_path / "one", *settings)
    assert [row["train/loss"] for row in metrics(two)] == pytest.approx(
        [row["train/loss"] for row in metrics(one)], rel=1e-4
    )
