"""`nn.Linear` and `nn.Embedding`, made quicker to run and to build."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqloom.device import backend_of
from seqloom.model.kernels.fused_linear import FusedWeights, fused_linear, split_columns
from seqloom.model.kernels.switch import HasTritonKernel
from seqloom.utils.private import onednn_linear

_MIN_ROWS = 32  # oneDNN builds a kernel for each new shape, which fewer would not repay
_ONEDNN_GAINS = (
    torch.backends.mkl.is_available()
    and torch.backends.mkldnn.is_available()
    and torch.backends.cpu.get_cpu_capability() == "AVX512"
)


def linear(x: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`F.linear`. In fp32 that goes to MKL, which leaves AMD's AVX-512 unused and is then half as fast as oneDNN.

    oneDNN's rounding errors are about three times as large, so it serves only under `torch.inference_mode`.
    """
    is_cpu = not backend_of(x.device).is_accelerator
    suits = is_cpu and x.dtype == torch.float32 and len(x) >= _MIN_ROWS and torch.is_inference_mode_enabled()
    return onednn_linear(x, weight, bias) if suits and _ONEDNN_GAINS else F.linear(x, weight, bias)


def compute_dtype(device: torch.device, otherwise: torch.dtype) -> torch.dtype:
    """The precision of matmuls under autocast."""
    return torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else otherwise


class Linear(nn.Linear, HasTritonKernel):
    """`nn.Linear`, with an optional ReLU that a GPU applies within the matmul."""

    fused: FusedWeights | None = None  # set for mixed-precision training, on the first layer of those it covers

    def forward(self, x: Tensor, relu: bool = False) -> Tensor:
        if self.training and self.fused is not None and len(self.fused.weight) == self.out_features and x.dim() == 2:
            return fused_linear(x, self.fused, [self], relu, self.runs_triton)
        output = super().forward(x) if self.training else linear(x, self.weight, self.bias)
        return output.relu_() if relu else output


def project(x: Tensor, layers: Sequence[Linear]) -> Sequence[Tensor]:
    """Each layer's output for the same `x`. In mixed-precision training they come from one matmul."""
    first = layers[0]
    sizes = [layer.out_features for layer in layers]
    if first.training and first.fused is not None and len(layers) > 1 and len(first.fused.weight) == sum(sizes):
        outputs = fused_linear(x, first.fused, layers, triton=first.runs_triton)
        return split_columns(outputs, sizes) if first.runs_triton else outputs.split(sizes, -1)
    return [layer(x) for layer in layers]


class Embedding(nn.Embedding):
    def reset_parameters(self) -> None:
        if not self.weight.is_meta:  # drawing there would import torch's compiler, which takes seconds
            super().reset_parameters()
