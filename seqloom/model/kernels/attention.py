"""Chooses the kernel for attention within packed sentences, and prepares a batch for it."""

from dataclasses import replace

import torch

from seqloom.batch import Batch, Bins, Packed, send
from seqloom.config import ModelConfig
from seqloom.device import TRITON_NEEDS, backend_of
from seqloom.model.attention import Attend
from seqloom.model.kernels.bins import Relative, tight_bins, tiled_bins, uniform_bins
from seqloom.model.kernels.cpu_attention import CpuAttention
from seqloom.model.kernels.gpu_attention import FlashAttention, FlexAttention, SdpaAttention
from seqloom.model.kernels.linear import compute_dtype


def within_sentences(
    queries: Packed,
    keys: Packed,
    *,
    heads: int,
    causal: bool = False,
    dropout: float | None = None,
    relative: Relative | None = None,
) -> Attend:
    """Lets sentence i of `queries` attend to sentence i of `keys`, by the kernel that `queries` was prepared for.

    `dropout` is None where attention never has any, and may be 0 where it has none yet.
    """
    device = queries.ids.device
    if queries.kernel == "flash":
        return FlashAttention(queries, keys, causal)
    if queries.kernel == "triton":
        from seqloom.model.kernels.triton.attention import TritonAttention

        return TritonAttention(queries, keys, causal)
    query_bins, key_bins = _prepared_bins(queries, keys) or _new_bins(queries, keys, queries.kernel, heads, device)
    if not backend_of(device).is_accelerator:
        return CpuAttention(query_bins, key_bins, causal, dropout or 0.0, relative)
    if queries.kernel == "flex":
        return FlexAttention(query_bins, key_bins, causal, relative, queries.length_bound)
    return SdpaAttention(query_bins, key_bins, causal, dropout, relative, compute_dtype(device, torch.float32))


def prepare_attention(batch: Batch, kernel: str, model: ModelConfig, device: torch.device) -> Batch:
    """A host batch with the bins that `kernel` needs on `device`. The loader calls this, ahead of training."""
    source = replace(batch.source, kernel=kernel)
    target = replace(batch.target, kernel=kernel)
    if kernel == "flash":
        return replace(batch, source=source, target=target)
    if kernel == "triton":  # it has no use for a bound, and a batch then has fewer shapes
        return replace(batch, source=replace(source, length_bound=0), target=replace(target, length_bound=0))
    # On a GPU the joint bins serve self-attention too, which keeps the shapes of a batch few.
    is_cpu = not backend_of(device).is_accelerator
    if not is_cpu or (model.encoder_layers and model.decoder_layers):
        target_bins, source_bins = _host_bins(target, source, kernel, model.heads, device)
        source = replace(source, joint_bins=source_bins)
        target = replace(target, joint_bins=target_bins)
    if is_cpu and model.encoder_layers:
        source = replace(source, own_bins=_host_bins(source, source, kernel, model.heads, device)[0])
    if is_cpu and model.decoder_layers:
        target = replace(target, own_bins=_host_bins(target, target, kernel, model.heads, device)[0])
    return replace(batch, source=source, target=target)


def attention_unsupported_reason(kernel: str, model: ModelConfig, precision: str, device: torch.device) -> str | None:
    """What `kernel` needs and would lack. Whether this very card runs it is for the start-up trial to find."""
    backend = backend_of(device)
    needs = {
        "sdpa": {},
        "flash": {
            "a GPU of compute capability 8.0 or more": backend.may_have_flash_attention(device),
            "bf16 or fp16": precision != "fp32",
            "heads whose width is a multiple of 8, up to 256": model.head_dim % 8 == 0 and model.head_dim <= 256,
            "model.attention_dropout=0": not model.attention_dropout,
            "model.positions other than relative": model.positions != "relative",
        },
        "triton": {
            TRITON_NEEDS: backend.may_have_triton(device),
            "bf16 or fp16": precision != "fp32",
            "heads of width 128 or less": model.head_dim <= 128,
            "model.attention_dropout=0": not model.attention_dropout,
            "model.positions other than relative": model.positions != "relative",
        },
        "flex": {
            "a CUDA GPU": backend.has_flex_attention,
            "heads of width 16 or more": model.head_dim >= 16,
            "model.attention_dropout=0": not model.attention_dropout,
        },
    }
    return next((f"needs {need}" for need, met in needs[kernel].items() if not met), None)


def _prepared_bins(queries: Packed, keys: Packed) -> tuple[Bins, Bins] | None:
    if keys is queries and queries.own_bins:
        return queries.own_bins, queries.own_bins
    if queries.joint_bins and keys.joint_bins:
        return queries.joint_bins, keys.joint_bins
    return None


def _new_bins(queries: Packed, keys: Packed, kernel: str | None, heads: int, device: torch.device) -> tuple[Bins, Bins]:
    query_bins, key_bins = _host_bins(queries, keys, kernel, heads, device)
    sent = send(query_bins, device)
    return sent, sent if key_bins is query_bins else send(key_bins, device)


def _host_bins(
    queries: Packed, keys: Packed, kernel: str | None, heads: int, device: torch.device
) -> tuple[Bins, Bins]:
    lengths = queries.lengths, keys.lengths
    if not backend_of(device).is_accelerator:
        return tight_bins(lengths, heads)
    return tiled_bins(lengths) if kernel == "flex" else uniform_bins(lengths)
