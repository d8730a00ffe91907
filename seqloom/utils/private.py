"""Every use of another library's private names. tests/test_private.py fails when one moves, or is used elsewhere."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

# torch

# In place, on lists of tensors. On a GPU each is one kernel.
foreach_add = torch._foreach_add_
foreach_copy = torch._foreach_copy_
foreach_div = torch._foreach_div_
foreach_lerp = torch._foreach_lerp_
foreach_mul = torch._foreach_mul_
foreach_zero = torch._foreach_zero_


def flash_attention(
    query: Tensor, key: Tensor, value: Tensor, offsets: tuple[Tensor, Tensor], bounds: tuple[int, int], causal: bool
) -> Tensor:
    """The kernel behind `varlen_attn`. That wrapper runs in Python, and launches three more kernels for each call."""
    return torch.ops.aten._flash_attention_forward(query, key, value, *offsets, *bounds, 0.0, causal, False)[0]


def without_duck_sizing(compiled: Callable[..., Tensor]) -> Callable[..., Tensor]:
    """Turns off duck sizing, by which sizes that are equal in the first batch would later force a recompile."""
    from torch.fx.experimental import _config

    return _config.patch(use_duck_shape=False)(compiled)  # type: ignore[attr-defined]


def onednn_linear(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(x, weight, bias, "none", [], "")


def addmm_relu(bias: Tensor, left: Tensor, right: Tensor) -> Tensor:
    return torch._addmm_activation(bias, left, right)


def relu_gradient(grad: Tensor, output: Tensor) -> Tensor:
    return torch.ops.aten.threshold_backward(grad, output, 0)


def softmax_gradient(grad: Tensor, output: Tensor) -> Tensor:
    return torch._softmax_backward_data(grad, output, -1, output.dtype)


def layer_norm_gradients(grad: Tensor, x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor) -> tuple[Tensor, Tensor]:
    """LayerNorm's gradients of `x` and of `weight`."""
    wanted = True, True, False
    return torch.ops.aten.native_layer_norm_backward(grad, x, weight.shape, mean, scale, weight, None, wanted)[:2]


# Accelerate


def forget_accelerator(state_class: Any) -> None:
    """Resets Accelerate's shared state, which would refuse other settings for the next run in this process."""
    state_class._reset_state()


# sacreBLEU


def sentence_statistics(metric: Any, translations: Sequence[str], references: Sequence[str]) -> list[list[int]]:
    return metric._extract_corpus_statistics(translations, [references])


def score_of_sums(metric: Any, statistics: list[int]) -> float:
    return metric._compute_score_from_stats(statistics).score


# W&B

# SLURM signals the client's own process too, which dies with what it has not written. It would write every 15 s.
WANDB_SETTINGS: dict[str, Any] = {"x_transaction_log_flush_interval": 0.5}

# DeepSpeed, which pyproject.toml holds to one minor version for these. `zero` is its engine's optimizer.


def whole_shape(parameter: Tensor) -> torch.Size:
    return getattr(parameter, "ds_shape", parameter.shape)


def gradient_norm(zero: Any) -> Tensor:
    """The global gradient norm, valid during a step."""
    return torch.as_tensor(zero._global_grad_norm, dtype=torch.float32)


def place_in_stage_1_or_2(parameter: Any, zero: Any, group: int) -> tuple[int, int, Tensor, int]:
    """A shard's start, size, holder and offset. A group's parameters lie end to end, and each rank has one stretch."""
    mapping = parameter._hp_mapping
    partition = zero.single_partition_of_fp32_groups[group]
    if mapping is None:
        return 0, 0, partition, 0
    there = mapping.lp_fragment_address
    here = mapping.hp_fragment_address
    return there.start, there.numel, partition, here.start


def place_in_stage_3(parameter: Any, zero: Any, rank: int) -> tuple[int, int, Tensor, int]:
    """A shard's start, size, holder and offset. Each rank has an equal part of every parameter, padded at the end."""
    group, offset, part = zero.grad_position[zero.get_param_id(parameter)]
    start, stop = (min(index * part, parameter.ds_numel) for index in (rank, rank + 1))
    return start, stop - start, zero.fp32_partitioned_groups_flat[group], offset


def skip_shared_memory_extension(deepspeed: Any) -> None:
    """Turns off a CPU extension that needs a compiler. A build of it that is killed hangs every later start."""
    builder = deepspeed.get_accelerator().create_op_builder("ShareMemCommBuilder")
    if builder is not None:  # only its CPU accelerator has one
        deepspeed.ops.__compatible_ops__[builder.NAME] = False
