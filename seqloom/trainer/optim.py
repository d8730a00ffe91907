"""Adam, and Muon for the hidden matrices, in one optimizer whose state goes by parameter name."""

from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.adamw import adamw

from seqloom.config import TrainConfig

_MUON_MOMENTUM = 0.95
_NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)  # Jordan et al. 2024
_NEWTON_SCHULZ_STEPS = 5
_ADAM_RMS = 0.2  # Muon's update is scaled to Adam's, so that one rate suits both (Liu et al. 2025)


class Optimizer(torch.optim.Optimizer):
    """torch's own Muon takes matrices one by one, and always in bf16, which an fp32 run must not."""

    def __init__(self, model: nn.Module, config: TrainConfig, muon_dtype: torch.dtype) -> None:
        self.config, self.muon_dtype = config, muon_dtype
        self.names = {parameter: name for name, parameter in model.named_parameters()}
        hidden = {module.weight for module in model.modules() if isinstance(module, nn.Linear)}
        groups = defaultdict(list)
        for parameter in self.names:
            muon = config.optimizer == "muon" and parameter in hidden
            # Muon's matrices are grouped by shape, to be orthogonalised in one batch.
            groups[parameter.shape if muon else None, parameter.dim() > 1].append(parameter)
        super().__init__(
            [
                {
                    "params": parameters,
                    "muon": shape is not None,
                    "weight_decay": config.weight_decay * decays,
                }
                for (shape, decays), parameters in groups.items()
            ],
            {"lr": 0.0},
        )
        for group in self.param_groups:
            for parameter in group["params"]:
                moments = ["momentum"] if group["muon"] else ["exp_avg", "exp_avg_sq"]
                self.state[parameter] = {moment: torch.zeros_like(parameter) for moment in moments}
                if not group["muon"]:
                    self.state[parameter]["step"] = torch.zeros((), device=parameter.device)

    def named_state(self) -> dict[str, Tensor]:
        return {
            f"{name}/{key}": tensor
            for parameter, name in self.names.items()
            for key, tensor in self.state[parameter].items()
        }

    @torch.no_grad()
    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            (self._muon if group["muon"] else self._adam)(group)

    def _adam(self, group: dict[str, Any]) -> None:
        parameters = group["params"]
        first, second, steps = (
            [self.state[p][key] for p in parameters] for key in ("exp_avg", "exp_avg_sq", "step")
        )
        beta1, beta2 = self.config.betas
        adamw(
            parameters, [p.grad for p in parameters], first, second, [], steps,
            beta1=beta1, beta2=beta2, eps=self.config.eps, lr=group["lr"], weight_decay=group["weight_decay"],
            fused=True, amsgrad=False, maximize=False,
        )  # fmt: skip

    def _muon(self, group: dict[str, Any]) -> None:
        parameters, rate = group["params"], group["lr"]
        directions = parameters[0].new_empty(len(parameters), *parameters[0].shape, dtype=self.muon_dtype)
        for parameter, direction in zip(parameters, directions, strict=True):
            momentum = self.state[parameter]["momentum"].lerp_(parameter.grad, 1 - _MUON_MOMENTUM)
            nesterov = parameter.grad.lerp(momentum, _MUON_MOMENTUM)
            direction.copy_(nesterov.div_(nesterov.norm().clamp(min=1e-7)))
        size = _ADAM_RMS * max(parameters[0].shape) ** 0.5
        for parameter, update in zip(parameters, orthogonalise(directions), strict=True):
            parameter.mul_(1 - rate * group["weight_decay"]).add_(update, alpha=-rate * size)


def orthogonalise(x: Tensor) -> Tensor:
    """[matrices, rows, columns], each of norm at most 1 -> the same, with singular values near 1."""
    a, b, c = _NEWTON_SCHULZ
    tall = x.shape[1] > x.shape[2]
    for _ in range(_NEWTON_SCHULZ_STEPS):
        gram = x.mT @ x if tall else x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, x, polynomial, beta=a) if tall else torch.baddbmm(x, polynomial, x, beta=a)
    return x
