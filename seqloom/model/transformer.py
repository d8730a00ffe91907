"""The encoder-decoder Transformer, and a decoder-only one. Each serves training, scoring and cached decoding."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor, nn

from seqloom.batch import Batch, Packed
from seqloom.config import ModelConfig
from seqloom.model.attention import Attend, KeyValue
from seqloom.model.kernels.linear import Linear, project
from seqloom.model.layers import DecoderLayer, EncoderLayer
from seqloom.model.network import Network, Stack

# The embedding tables for each value of `model.tie_embeddings`.
_TABLES = {True: ["shared"], "inputs": ["shared", "output"], False: ["source", "target", "output"]}


class Transformer(Network):
    """The encoder-decoder of Vaswani et al. 2017."""

    def __init__(
        self, config: ModelConfig, vocab_size: int, max_length: int, seed: int = 0, source_vocab_size: int | None = None
    ) -> None:
        """With a `source_vocab_size`, the source has a vocabulary of its own."""
        tables = dict.fromkeys(_TABLES[config.tie_embeddings], vocab_size)
        if source_vocab_size:
            tables["source"] = source_vocab_size
        super().__init__(config, max_length, tables)
        encoder_layers = [EncoderLayer(config) for _ in range(config.encoder_layers)]
        self.encoder = Stack(config, max_length, encoder_layers)
        decoder_layers = [DecoderLayer(config) for _ in range(config.decoder_layers)]
        self.decoder = Stack(config, max_length, decoder_layers, causal=True)
        self.initialise(seed)

    def hidden_states(self, batch: Batch) -> Tensor:
        """The decoder's output under teacher forcing: [target tokens, d_model]."""
        target = batch.target
        memories = self.encode(batch.source)
        attend_past = [self.decoder.attend(target)] * len(memories)
        attend_source = self.decoder.attend(target, batch.source)
        return self.decode(target.ids, target.positions, attend_past, attend_source, memories)

    def encode(self, source: Packed) -> list[KeyValue]:
        """Runs the encoder. Returns each cross-attention's keys and values, [source tokens, heads, head_dim]."""
        embedded = self.embedding("source")(source.ids)  # [source tokens, d_model]
        encoded = self.encoder(embedded, source)
        projected = [each.unflatten(-1, (self.config.heads, -1)) for each in project(encoded, self.cross_kv)]
        return [KeyValue(key, value) for key, value in zip(projected[::2], projected[1::2], strict=True)]

    def decode(
        self,
        ids: Tensor,
        positions: Tensor,
        attend_past: Sequence[Attend],
        attend_source: Attend,
        memories: Sequence[KeyValue],
    ) -> Tensor:
        """Runs the decoder: ids, positions [tokens] -> [tokens, d_model]. Each sequence has an entry for each layer."""
        embedded = self.embedding("target")(ids)
        return self.decoder.run(embedded, positions, attend_past, [attend_source] * len(memories), memories)

    @property
    def cross_kv(self) -> list[Linear]:
        """The key and value projections of every cross-attention, which all read the encoder's output."""
        attentions = [cast(DecoderLayer, layer).cross_attention for layer in self.decoder.layers]
        return [projection for attention in attentions for projection in (attention.key, attention.value)]

    def source_linears(self) -> list[nn.Linear]:
        return [*super().source_linears(), *self.cross_kv]


class DecoderOnly(Network):
    """A causal language model. It has `Transformer`'s methods, and ignores the source."""

    def __init__(self, config: ModelConfig, vocab_size: int, max_length: int, seed: int = 0) -> None:
        roles = ["shared"] if config.tie_embeddings is True else ["target", "output"]
        super().__init__(config, max_length, dict.fromkeys(roles, vocab_size))
        layers = [EncoderLayer(config) for _ in range(config.decoder_layers)]
        self.decoder = Stack(config, max_length, layers, causal=True)
        self.initialise(seed)

    def hidden_states(self, batch: Batch) -> Tensor:
        return self.decoder(self.embedding("target")(batch.target.ids), batch.target)

    def encode(self, source: Packed) -> list[KeyValue]:
        return []

    def decode(self, ids: Tensor, positions: Tensor, attend_past: Sequence[Attend], *_: object) -> Tensor:
        return self.decoder.run(self.embedding("target")(ids), positions, attend_past)


Generative = Transformer | DecoderOnly
