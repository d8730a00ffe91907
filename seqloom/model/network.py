"""What every task's model is made of: stacks of layers, embedding tables, and an output with its loss."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import cast

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqloom.batch import Batch, Fill, Packed
from seqloom.config import ModelConfig
from seqloom.model.attention import Attend
from seqloom.model.kernels.attention import within_sentences
from seqloom.model.kernels.dropout import Dropout
from seqloom.model.kernels.linear import Embedding, compute_dtype, linear
from seqloom.model.kernels.norm import NoNorm, make_norm
from seqloom.model.loss import Loss, smoothed_cross_entropy
from seqloom.model.positions import PositionalEncoding


def call_layer(layer: nn.Module, *arguments: object) -> Tensor:
    return layer(*arguments)


class Stack(nn.Module):
    """An encoder or a decoder: positional encoding, dropout, layers and a final norm."""

    def __init__(self, config: ModelConfig, max_length: int, layers: Sequence[nn.Module], causal: bool = False) -> None:
        super().__init__()
        self.config = config
        self.causal = causal
        self.scale = config.d_model**0.5 if config.scale_embeddings else 1.0
        self.positions = PositionalEncoding(config, max_length, causal)
        self.dropout = Dropout(config.dropout if config.embedding_dropout is None else config.embedding_dropout)
        self.attention_dropout = Dropout(config.attention_dropout)
        self.layers = nn.ModuleList(layers)
        self.norm = NoNorm() if config.norm == "post" else make_norm(config)

        # These change the speed and memory of training only.
        self.checkpoint_activations = False
        self.residual_dtype: torch.dtype | None = None
        self.call_training_layer: Callable[..., Tensor] = call_layer

    def forward(self, embedded: Tensor, sentences: Packed) -> Tensor:
        """[tokens, d_model] -> [tokens, d_model], through layers that attend within each sentence."""
        return self.run(embedded, sentences.positions, [self.attend(sentences)] * len(self.layers))

    def run(
        self, embedded: Tensor, positions: Tensor, attends: Sequence[Attend], *more_arguments: Sequence[object]
    ) -> Tensor:
        """As `forward`, with any self-attention. Each sequence has one argument for each layer."""
        x, rotate = self.positions(embedded * self.scale, positions)
        if self.training and self.residual_dtype:
            x = x.to(self.residual_dtype)
        x = self.dropout(x)
        for layer, attend, *arguments in zip(self.layers, attends, *more_arguments, strict=True):
            x = self._run_layer(layer, x, attend, rotate, *arguments)
        x = self.norm(x)
        return x.to(compute_dtype(x.device, x.dtype))  # or autocast would keep a copy for each projection

    def attend(self, queries: Packed, source: Packed | None = None) -> Attend:
        """Self-attention within each sentence of `queries`, or cross-attention to its sentence in `source`."""
        is_self_attention = source is None
        has_dropout = self.training and self.attention_dropout.full_rate
        return within_sentences(
            queries,
            queries if source is None else source,
            heads=self.config.heads,
            causal=self.causal and is_self_attention,
            dropout=self.attention_dropout.p if has_dropout else None,
            relative=self.positions.relative if is_self_attention else None,
        )

    def _run_layer(self, layer: nn.Module, *arguments: object) -> Tensor:
        if not self.training:
            return layer(*arguments)
        call = partial(self.call_training_layer, layer)
        if self.checkpoint_activations:
            # ZeRO-3 empties a weight between its uses, which torch's determinism check would take for a fault.
            return checkpoint(call, *arguments, use_reentrant=False, determinism_check="none")
        return call(*arguments)


class Network(nn.Module):
    """The base of all models. A subclass adds its stacks, calls `initialise`, and defines `hidden_states`."""

    def __init__(self, config: ModelConfig, max_length: int, tables: Mapping[str, int]) -> None:
        """`tables` has the rows of the `source`, `target` and `output` embeddings. `shared` stands in for any."""
        super().__init__()
        self.config = config
        self.max_length = max_length
        self.vocab_size = tables.get("output") or tables["shared"]
        self.first_class = 0 if config.predict_pad else 1  # the lowest id that has a share of the softmax
        self.dropout_scale = 1.0
        self.loss_function: Callable[..., Loss] = smoothed_cross_entropy
        # A tied table exists once, so no wrapper or file can untie it.
        self.embeddings = nn.ModuleDict({name: Embedding(size, config.d_model) for name, size in tables.items()})
        self.output_bias = nn.Parameter(torch.zeros(self.vocab_size)) if config.output_bias else None

    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Loss:
        return self.loss_function(
            self.hidden_states(batch),
            self.output_weight,
            batch.labels,
            batch.loss_mask,
            smoothing=label_smoothing,
            bias=self.output_bias,
            first_class=self.first_class,
        )

    def hidden_states(self, batch: Batch) -> Tensor:
        """The state from which each label is predicted: [labels, d_model]."""
        raise NotImplementedError

    def logits(self, states: Tensor) -> Tensor:
        """[rows, d_model] -> [rows, vocab], for inference. Training never holds all logits."""
        logits = linear(states, self.output_weight, self.output_bias)
        logits[:, : self.first_class] = -torch.inf
        return logits

    def filler_batch(self, fill: Fill) -> Batch:
        """A batch that this model can run, and that has no loss."""
        return Batch.of_filler(fill)

    def embedding(self, role: str) -> Embedding:
        return cast(Embedding, self.embeddings[role if role in self.embeddings else "shared"])

    @property
    def output_weight(self) -> Tensor:
        """The output projection: [vocab, d_model]."""
        return self.embedding("output").weight

    @property
    def stacks(self) -> list[Stack]:
        return [module for module in self.children() if isinstance(module, Stack)]

    def initialise(self, seed: int) -> None:
        self.apply(partial(_initialise, torch.Generator().manual_seed(seed)))

    def dropouts(self) -> list[Dropout]:
        return [module for module in self.modules() if isinstance(module, Dropout) and module.full_rate]

    def scale_dropout(self, scale: float) -> None:
        """Sets every dropout to `scale` times its configured rate."""
        if scale != self.dropout_scale:
            self.dropout_scale = scale
            for dropout in self.dropouts():
                dropout.set_scale(scale)

    def training_flops(self, source_tokens: int, target_tokens: int) -> int:
        """Six FLOPs for each trained weight that a token is multiplied by. Attention scores do not count."""
        weights = self.vocab_size * self.config.d_model * target_tokens
        reading_source = set(self.source_linears())
        for stack in self.stacks:
            for layer in linears_in(stack):
                if layer.weight.requires_grad:
                    tokens = source_tokens if layer in reading_source else target_tokens
                    weights += layer.in_features * layer.out_features * tokens
        return 6 * weights

    def source_linears(self) -> list[nn.Linear]:
        """The linear layers that run on source tokens."""
        return [layer for stack in self.stacks if not stack.causal for layer in linears_in(stack)]


def linears_in(module: nn.Module) -> list[nn.Linear]:
    return [each for each in module.modules() if isinstance(each, nn.Linear)]


def mean_by_group(states: Tensor, begins_group: Tensor, is_counted: Tensor, groups: int) -> Tensor:
    """Mean pooling, [tokens, d_model] -> [groups, d_model]. A group runs from a token that begins one to the next."""
    group = (begins_group.cumsum(0) - 1).clamp(0, groups - 1)
    weight = is_counted[:, None].float()
    sums = weight.new_zeros(groups, states.shape[1]).index_add_(0, group, states.float() * weight)
    counts = weight.new_zeros(groups, 1).index_add_(0, group, weight)
    return (sums / counts.clamp(min=1)).to(states.dtype)


@torch.no_grad()
def _initialise(generator: torch.Generator, module: nn.Module) -> None:
    """Draws a module's weights on the CPU, so that a seed gives the same model wherever it is built."""
    if isinstance(module, nn.Embedding | nn.Linear):
        fan_in = module.weight.shape[1]
        deviation = (3 * fan_in if isinstance(module, nn.Linear) else fan_in) ** -0.5
        if not module.weight.is_meta:
            module.weight.copy_(torch.randn(module.weight.shape, generator=generator, device="cpu") * deviation)
    if isinstance(module, nn.Linear) and module.bias is not None:
        module.bias.zero_()
