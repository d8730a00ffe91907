"""A rank's shard of a parameter, and the rule by which an optimizer updates it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import Tensor

from seqloom.config import TrainConfig
from seqloom.trainer.distributed import Ranks


@dataclass(frozen=True, eq=False)
class Shard:
    """The values `start` to `start + size` of a flattened parameter: all of it, a part, or none."""

    name: str
    shape: torch.Size  # of the whole parameter
    start: int
    size: int
    holder: Tensor  # the fp32 tensor that they lie in: the parameter, or a partition of DeepSpeed's
    offset: int = 0  # in the holder

    @property
    def is_whole(self) -> bool:
        return self.size == self.shape.numel()

    @property
    def weight(self) -> Tensor:
        """The values, in the parameter's shape if the shard is whole, and otherwise flat."""
        return self._within(self.holder.data)

    @property
    def grad(self) -> Tensor:
        assert self.holder.grad is not None
        return self._within(self.holder.grad)

    def slice_of(self, whole: Tensor) -> Tensor:
        """This shard's part of a tensor of the whole parameter's shape."""
        return whole if self.is_whole else whole.view(-1).narrow(0, self.start, self.size)

    def _within(self, held: Tensor) -> Tensor:
        if self.is_whole and held.shape == self.shape:  # views of every parameter would cost the host a millisecond
            return held
        flat = held.view(-1).narrow(0, self.offset, self.size)
        return flat.view(self.shape) if self.is_whole else flat


@dataclass(frozen=True)
class OptimizerSetup:
    """What an update rule may need to know of its run."""

    config: TrainConfig
    ranks: Ranks
    dtype: torch.dtype  # the run's precision
    is_sharded: bool  # some rank holds only a part of a parameter


class UpdateRule:
    """One optimizer's arithmetic and state, for the parameters that it is given."""

    state_names: ClassVar[tuple[str, ...]]  # each is a tensor like the shard, which starts at zero and is saved

    def __init__(self, shards: Sequence[Shard], setup: OptimizerSetup) -> None:
        self.setup = setup
        self.state = {shard: {name: torch.zeros_like(shard.weight) for name in self.state_names} for shard in shards}
        self.step_counts: dict[str, Tensor] = {}  # by parameter name, for a rule that needs them. They are saved too

    def step(self, shards: Sequence[Shard], lr: Tensor, divisor: Tensor, is_finite: Tensor) -> None:
        """Updates the weights from `shard.grad / divisor`, and changes nothing unless `is_finite`.

        The scalars are tensors on the device. Reading one on the host would stall a GPU, and break a CUDA graph.
        """
        raise NotImplementedError
