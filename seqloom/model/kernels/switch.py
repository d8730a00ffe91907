"""What decides between a module's plain form and a hand-written kernel."""

import torch
from torch import Tensor, nn

from seqloom.device import backend_of


def is_eager_cpu(x: Tensor) -> bool:
    return not backend_of(x.device).is_accelerator and not torch.compiler.is_compiling()


class HasTritonKernel(nn.Module):
    triton = False  # `Network.use_triton` sets it

    @property
    def runs_triton(self) -> bool:
        """Validation and decoding take the plain form. So does torch.compile, which fuses it by itself."""
        return self.triton and self.training and not torch.compiler.is_compiling()
