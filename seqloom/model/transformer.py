"""The encoder-decoder. One definition serves training, scoring and cached decoding."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from seqloom.batch import Batch, Packed
from seqloom.config import ModelConfig
from seqloom.model.attention import Attend, within_sentences
from seqloom.model.layers import DecoderLayer, EncoderLayer, KeyValue, in_compute_precision, make_norm
from seqloom.model.loss import Loss, smoothed_cross_entropy
from seqloom.model.pointwise import Dropout
from seqloom.model.positions import PositionalEncoding, Rotation


class Stack(nn.Module):
    """What the encoder and the decoder have in common: positions, layers and a final norm."""

    def __init__(self, config: ModelConfig, max_length: int, layers: Sequence[nn.Module]) -> None:
        super().__init__()
        self.scale = config.d_model**0.5
        self.positions = PositionalEncoding(config, max_length)
        self.dropout = Dropout(config.dropout if config.embedding_dropout is None else config.embedding_dropout)
        self.layers = nn.ModuleList(layers)
        self.norm = nn.Identity() if config.norm == "post" else make_norm(config)

    def enter(self, embedded: Tensor, positions: Tensor) -> tuple[Tensor, Rotation | None]:
        """[tokens, d_model] -> the first layer's input."""
        x, rotate = self.positions(embedded * self.scale, positions)
        return self.dropout(x), rotate


class Transformer(nn.Module):
    def __init__(
        self, config: ModelConfig, vocab_size: int, max_length: int, seed: int = 0, source_vocab_size: int | None = None
    ) -> None:
        """With a `source_vocab_size`, the source has a vocabulary of its own."""
        super().__init__()
        self.checkpoint_activations = False  # recompute each layer in the backward pass
        self._dropout_share = 1.0
        self.config, self.vocab_size, self.max_length = config, vocab_size, max_length
        # A tied table exists once, so no wrapper or file can untie it.
        sizes = dict.fromkeys(["shared"] if config.tie_embeddings else ["source", "target", "output"], vocab_size)
        sizes |= {"source": source_vocab_size} if source_vocab_size else {}
        self.embeddings = nn.ModuleDict({name: nn.Embedding(size, config.d_model) for name, size in sizes.items()})
        self.encoder = Stack(config, max_length, [EncoderLayer(config) for _ in range(config.encoder_layers)])
        self.decoder = Stack(config, max_length, [DecoderLayer(config) for _ in range(config.decoder_layers)])
        self.apply(partial(self._initialise, torch.Generator().manual_seed(seed)))

    def forward(self, batch: Batch, label_smoothing: float = 0.0) -> Loss:
        return smoothed_cross_entropy(self.states(batch), self.output_weight, batch.labels, label_smoothing)

    def states(self, batch: Batch) -> Tensor:
        """The decoder's output for known targets: [target tokens, d_model]."""
        source, target = batch.source, batch.target
        memories = self.encode(source)
        attend_past = [self._attend(target, target, causal=True)] * len(memories)
        return self.decode(target.ids, target.positions, attend_past, self._attend(target, source), memories)

    def encode(self, source: Packed) -> list[KeyValue]:
        """The source as each decoder layer attends to it: [source tokens, heads, head_dim]."""
        x, rotate = self.encoder.enter(self._embedding("source")(source.ids), source.positions)
        attend = self._attend(source, source)
        for layer in self.encoder.layers:
            x = self._run(layer, x, attend, rotate)
        x = in_compute_precision(self.encoder.norm(x))
        return [layer.cross_attention.remember(x) for layer in self.decoder.layers]  # type: ignore[union-attr, operator]

    def decode(
        self,
        ids: Tensor,
        positions: Tensor,
        attend_past: Sequence[Attend],
        attend_source: Attend,
        memories: Sequence[KeyValue],
    ) -> Tensor:
        """ids, positions [tokens] -> [tokens, d_model]. The sequences have one entry for each layer."""
        x, rotate = self.decoder.enter(self._embedding("target")(ids), positions)
        for layer, attend, memory in zip(self.decoder.layers, attend_past, memories, strict=True):
            x = self._run(layer, x, attend, rotate, attend_source, memory)
        return in_compute_precision(self.decoder.norm(x))

    def scale_dropout(self, share: float) -> None:
        """Set every kind of dropout to `share` of its configured rate."""
        if share != self._dropout_share:
            self._dropout_share = share
            for module in self.modules():
                if isinstance(module, Dropout):
                    module.p = share * module.full_rate

    def compile_layers(self) -> None:
        """Layer by layer, so that all layers of a kind share one compilation."""
        for layer in (*self.encoder.layers, *self.decoder.layers):
            layer.compile(dynamic=True)

    @property
    def output_weight(self) -> Tensor:
        """[vocab, d_model]."""
        return self._embedding("output").get_parameter("weight")

    def _embedding(self, role: str) -> nn.Module:
        return self.embeddings[role if role in self.embeddings else "shared"]

    def _attend(self, queries: Packed, keys: Packed, causal: bool = False) -> Attend:
        config = self.config
        dropout = self._dropout_share * config.attention_dropout if self.training else 0.0
        return within_sentences(
            queries, keys, heads=config.heads, head_dim=config.head_dim, causal=causal, dropout=dropout
        )

    def _run(self, layer: nn.Module, *inputs: object) -> Tensor:
        if self.checkpoint_activations and self.training:
            # ZeRO-3 empties a weight between its uses, which torch's check would take for a fault.
            return checkpoint(layer, *inputs, use_reentrant=False, determinism_check="none")
        return layer(*inputs)

    @torch.no_grad()
    def _initialise(self, generator: torch.Generator, module: nn.Module) -> None:
        """Drawn on the CPU, so that a seed gives the same model wherever it is built."""
        if isinstance(module, nn.Embedding | nn.Linear):
            fan_in = module.weight.shape[1]
            deviation = (3 * fan_in if isinstance(module, nn.Linear) else fan_in) ** -0.5
            if not module.weight.is_meta:
                module.weight.copy_(torch.randn(module.weight.shape, generator=generator, device="cpu") * deviation)
        if isinstance(module, nn.Linear) and module.bias is not None:
            module.bias.zero_()
