"""What a micro-batch must look like for a run's device and attention kernel."""

import torch

from seqloom.batch import Batch, fix_shape, round_tokens
from seqloom.config import HardwareConfig, ModelConfig
from seqloom.device import backend_of
from seqloom.model.kernels.attention import prepare_attention


class BatchLayout:
    def __init__(self, model: ModelConfig, settings: HardwareConfig) -> None:
        self._model = model
        self._attention = settings.attention
        self._device = torch.device(settings.device)
        self.fill = fix_shape if backend_of(self._device).is_accelerator else round_tokens

    def prepare(self, batch: Batch) -> Batch:
        """Adds what the attention kernel needs to a batch on the host."""
        return prepare_attention(batch, self._attention, self._model, self._device)
