import copy

import pytest
import torch
from support import random_model
from torch import nn

from seqloom.config import HardwareConfig, TrainConfig, load_config
from seqloom.device import BACKENDS, Cpu, Mps
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.optim import Optimizer, Shard
from seqloom.trainer.schedule import learning_rate


@pytest.mark.parametrize(("preset", "d_model"), [("base", 512), ("big", 1024)])
@pytest.mark.parametrize("step", [1, 2, 3999, 4000, 4001, 50_000, 100_000])
def test_the_noam_learning_rate_is_the_papers_formula(preset, d_model, step):
    paper = d_model**-0.5 * min(step**-0.5, step * 4000**-1.5)
    assert learning_rate(load_config(preset), step) == pytest.approx(paper, rel=1e-12)


def test_lr_is_the_peak_and_the_cool_down_runs_straight_to_zero():
    settings = ["train.steps=100", "train.warmup=10", "train.lr=0.5"]
    plain, cooled = load_config("tiny", settings), load_config("tiny", [*settings, "train.cooldown=0.3"])
    assert max(learning_rate(plain, step) for step in range(1, 101)) == learning_rate(plain, 10) == 0.5
    factors = [learning_rate(cooled, step) / learning_rate(plain, step) for step in range(1, 101)]
    assert factors == pytest.approx([1] * 70 + [left / 31 for left in range(30, 0, -1)])


@pytest.mark.parametrize("backend", [Cpu(), Mps()], ids=["cpu and cuda", "mps"])
@pytest.mark.parametrize(("name", "tolerance"), [("adam", 1e-4), ("muon", 0.03)])
def test_the_optimizer_follows_torchs(name, tolerance, backend, monkeypatch):
    """torch's Muon iterates in bf16, which sets the tolerance."""
    monkeypatch.setitem(BACKENDS, "cpu", backend)
    start = random_model()
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    shards = [Shard(key, p.shape, 0, p.numel(), p) for key, p in ours.named_parameters()]
    matrices = [f"{key}.weight" for key, module in ours.named_modules() if isinstance(module, nn.Linear)]
    config = TrainConfig(optimizer=name, weight_decay=0.5)
    optimizer, optimizers = Optimizer(shards, matrices, config, Ranks(HardwareConfig()), torch.float32), []
    hidden = {module.weight for module in theirs.modules() if isinstance(module, nn.Linear) and name == "muon"}
    for parameter in theirs.parameters():
        decay = 0.5 if parameter.dim() > 1 else 0
        optimizers.append(
            torch.optim.Muon([parameter], weight_decay=decay, adjust_lr_fn="match_rms_adamw")
            if parameter in hidden
            else torch.optim.AdamW([parameter], betas=(0.9, 0.98), eps=1e-9, weight_decay=decay)
        )
    for rate in (0.01, 0.03, 0.02):
        for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
            mine.grad = torch.randn_like(mine)
            other.grad = mine.grad / 4
        optimizer.step(shards, torch.tensor(rate), torch.tensor(4.0))
        for bad in (torch.nan, torch.inf):  # such a step must leave no trace
            for mine in ours.parameters():
                mine.grad.view(-1)[0] = bad
            optimizer.step(shards, torch.tensor(rate), torch.tensor(bad))
        for reference in optimizers:
            reference.param_groups[0]["lr"] = rate
            reference.step()
    for before, mine, other in zip(start.parameters(), ours.parameters(), theirs.parameters(), strict=True):
        assert (mine - other).norm() < tolerance * (other - before).norm()
