"""What every task's model is made of: stacks of layers, embedding tables, and an output with its loss."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqloom.batch import Batch, Fill, Packed, round_tokens
from seqloom.config import ModelConfig
from seqloom.model.attention import Attend, within_sentences
from seqloom.model.dropout import Dropout
from seqloom.model.kernels.fused_linear import WeightCasts
from seqloom.model.kernels.switch import HasTritonKernel
from seqloom.model.layers import DecoderLayer, EncoderLayer, FeedForward
from seqloom.model.linear import Embedding, Linear, compute_dtype, linear
from seqloom.model.loss import Loss, smoothed_cross_entropy
from seqloom.model.norms import NoNorm, make_norm
from seqloom.model.positions import PositionalEncoding
from seqloom.private import with_sizes_apart


class Stack(HasTritonKernel):
    """An encoder or a decoder: positions, layers and a final norm."""

    def __init__(self, config: ModelConfig, max_length: int, layers: Sequence[nn.Module], causal: bool = False) -> None:
        super().__init__()
        self.config, self.causal = config, causal
        self.checkpoint_activations = False  # recompute each layer in the backward pass
        self.train_layer: Callable[..., Tensor] = _call  # or its compiled form. Search has too many shapes for that
        self.scale = config.d_model**0.5 if config.scale_embeddings else 1.0
        self.positions = PositionalEncoding(config, max_length, causal)
        self.dropout = Dropout(config.dropout if config.embedding_dropout is None else config.embedding_dropout)
        self.attention_dropout = Dropout(config.attention_dropout)
        self.layers = nn.ModuleList(layers)
        self.norm = NoNorm() if config.norm == "post" else make_norm(config)

    def forward(self, embedded: Tensor, sentences: Packed) -> Tensor:
        """[tokens, d_model] -> the same, through layers that attend within each sentence."""
        return self.run(embedded, sentences.positions, [self.attend(sentences)] * len(self.layers))

    def run(self, embedded: Tensor, positions: Tensor, attends: Sequence[Attend], *more: Sequence[object]) -> Tensor:
        """As `forward`. The sequences have an argument for each layer."""
        x, rotate = self.positions(embedded * self.scale, positions)
        if self.runs_triton and compute_dtype(x.device, x.dtype) == torch.bfloat16:
            x = x.bfloat16()  # the residual stream. fp16 lacks the range for it
        x = self.dropout(x)
        for layer, attend, *rest in zip(self.layers, attends, *more, strict=True):
            call = partial(self.train_layer, layer) if self.training else layer
            if self.checkpoint_activations and self.training:
                # ZeRO-3 empties a weight between its uses, which torch's check would take for a fault.
                x = checkpoint(call, x, attend, rotate, *rest, use_reentrant=False, determinism_check="none")
            else:
                x = call(x, attend, rotate, *rest)
        return self.norm(x).to(compute_dtype(x.device, x.dtype))  # autocast would keep a copy for each projection

    def attend(self, queries: Packed, others: Packed | None = None) -> Attend:
        """From each sentence to itself, or to the one beside it in `others`."""
        return within_sentences(
            queries,
            queries if others is None else others,
            heads=self.config.heads,
            causal=self.causal and others is None,
            dropout=self.attention_dropout.p if self.training and self.attention_dropout.full_rate else None,
            relative=self.positions.relative if others is None else None,
        )


class Network(HasTritonKernel):
    """A subclass adds its stacks, calls `initialise`, and says how a batch becomes `states`."""

    def __init__(self, config: ModelConfig, max_length: int, tables: Mapping[str, int]) -> None:
        """`tables` has the rows for `source`, `target` and `output`. `shared` stands in for those that it lacks."""
        super().__init__()
        self.config, self.max_length, self.dropout_share = config, max_length, 1.0
        self.vocab_size = tables.get("output") or tables["shared"]
        self.first_class = 0 if config.predict_pad else 1  # the lowest id that has a probability
        # A tied table exists once, so no wrapper or file can untie it.
        self.embeddings = nn.ModuleDict({name: Embedding(size, config.d_model) for name, size in tables.items()})
        self.output_bias = nn.Parameter(torch.zeros(self.vocab_size)) if config.output_bias else None

    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Loss:
        states = self.states(batch)
        return smoothed_cross_entropy(
            states,
            self.output_weight,
            batch.labels,
            label_smoothing,
            self.output_bias,
            self.first_class,
            self.runs_triton,
        )

    def states(self, batch: Batch) -> Tensor:
        """What each label is predicted from: [labels, d_model]."""
        raise NotImplementedError

    def filler(self, fill: Fill = round_tokens) -> Batch:
        """A batch that has no loss."""
        return Batch.from_lists([], [], fill)

    def logits(self, states: Tensor) -> Tensor:
        """[rows, d_model] -> [rows, vocab], for inference. Training never holds them all."""
        logits = linear(states, self.output_weight, self.output_bias)
        logits[:, : self.first_class] = -torch.inf
        return logits

    def embedding(self, role: str) -> Embedding:
        return cast(Embedding, self.embeddings[role if role in self.embeddings else "shared"])

    @property
    def output_weight(self) -> Tensor:
        """[vocab, d_model]."""
        return self.embedding("output").weight

    @property
    def stacks(self) -> list[Stack]:
        return [module for module in self.children() if isinstance(module, Stack)]

    def initialise(self, seed: int) -> None:
        self.apply(partial(_initialise, torch.Generator().manual_seed(seed)))

    def scale_dropout(self, share: float) -> None:
        """Set every kind of dropout to `share` of its configured rate."""
        if share != self.dropout_share:
            self.dropout_share = share
            for dropout in self.dropouts():
                dropout.set_share(share)

    def fusable_layers(self) -> list[list[Linear]]:
        """The groups of linear layers that the forward pass hands to `project`."""
        groups = []
        for module in self.modules():
            if isinstance(module, EncoderLayer | DecoderLayer):
                groups.append(module.self_attention.qkv)
            if isinstance(module, FeedForward) and module.gate is not None:
                groups.append([module.gate, module.up])
        return groups

    def fuse_layers(self, dtype: torch.dtype) -> WeightCasts:
        """For training in mixed precision, once the model is on its device. The caller must refresh the casts."""
        groups = self.fusable_layers()
        grouped = {layer for group in groups for layer in group}
        alone = [[module] for module in self.modules() if isinstance(module, Linear) and module not in grouped]
        return WeightCasts([*groups, *alone], dtype)

    def compile_layers(self, **options: Any) -> None:
        """For training, once the model is on its device. All layers of a kind, and all shapes, share a compilation."""
        compiled = with_sizes_apart(torch.compile(_call, dynamic=True, **options))
        for stack in self.stacks:
            stack.train_layer = compiled
        self._send_dropout_rates(self.output_weight.device)

    def use_triton(self, device: torch.device) -> None:
        """For training on `device`. Offloaded weights lie elsewhere between their uses."""
        for module in self.modules():
            if isinstance(module, HasTritonKernel):
                module.triton = True
        self._send_dropout_rates(device)

    @property
    def has_live_dropout(self) -> bool:
        """Whether every kernel reads its dropout rate on the device, so that a CUDA graph follows a change of it."""
        return self.triton and not self.config.attention_dropout

    def _send_dropout_rates(self, device: torch.device) -> None:
        for dropout in self.dropouts():
            dropout.live_rate = torch.full((), dropout.p, device=device)

    def dropouts(self) -> list[Dropout]:
        return [module for module in self.modules() if isinstance(module, Dropout) and module.full_rate]


def _call(layer: nn.Module, *arguments: object) -> Tensor:
    return layer(*arguments)


def mean_by_group(states: Tensor, begins: Tensor, counted: Tensor, groups: int) -> Tensor:
    """[tokens, d_model] -> [groups, d_model]: the mean of the `counted` tokens, from each that `begins` to the next."""
    group, weight = (begins.cumsum(0) - 1).clamp(0, groups - 1), counted[:, None].float()
    sums = weight.new_zeros(groups, states.shape[1]).index_add_(0, group, states.float() * weight)
    return (sums / weight.new_zeros(groups, 1).index_add_(0, group, weight).clamp(min=1)).to(states.dtype)


@torch.no_grad()
def _initialise(generator: torch.Generator, module: nn.Module) -> None:
    """Drawn on the CPU, so that a seed gives the same model wherever it is built."""
    if isinstance(module, nn.Embedding | nn.Linear):
        fan_in = module.weight.shape[1]
        deviation = (3 * fan_in if isinstance(module, nn.Linear) else fan_in) ** -0.5
        if not module.weight.is_meta:
            module.weight.copy_(torch.randn(module.weight.shape, generator=generator, device="cpu") * deviation)
    if isinstance(module, nn.Linear) and module.bias is not None:
        module.bias.zero_()
