"""torch's linear layer and embedding, quicker to run and to build."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqloom.private import onednn_linear

_LEAST_ROWS = 32  # oneDNN builds a kernel for each new shape, which fewer would not repay
_ONEDNN_GAINS = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. In fp32 that goes to MKL, which leaves AMD's AVX-512 unused and is then half as fast as oneDNN.

    oneDNN's rounding errors are about three times as large, so it serves only under `torch.inference_mode`.
    """
    suits = x.is_cpu and x.dtype == torch.float32 and len(x) >= _LEAST_ROWS and torch.is_inference_mode_enabled()
    return onednn_linear(x, weight, bias) if suits and _ONEDNN_GAINS else F.linear(x, weight, bias)


class Linear(nn.Linear):
    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x) if self.training else linear(x, self.weight, self.bias)


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing there would import torch's compiler, which takes seconds
            super().reset_parameters()
