"""The encoder-decoder, and the decoder alone. One definition of each serves training, scoring and cached decoding."""

from collections.abc import Sequence
from typing import cast

from torch import Tensor

from seqloom.batch import Batch, Packed
from seqloom.config import ModelConfig
from seqloom.model.attention import Attend
from seqloom.model.layers import DecoderLayer, EncoderLayer, KeyValue
from seqloom.model.linear import Linear, project
from seqloom.model.network import Network, Stack


class Transformer(Network):
    def __init__(
        self, config: ModelConfig, vocab_size: int, max_length: int, seed: int = 0, source_vocab_size: int | None = None
    ) -> None:
        """With a `source_vocab_size`, the source has a vocabulary of its own."""
        roles = {True: ["shared"], "inputs": ["shared", "output"], False: ["source", "target", "output"]}
        tables = dict.fromkeys(roles[config.tie_embeddings], vocab_size)
        super().__init__(config, max_length, tables | ({"source": source_vocab_size} if source_vocab_size else {}))
        self.encoder = Stack(config, max_length, [EncoderLayer(config) for _ in range(config.encoder_layers)])
        self.decoder = Stack(config, max_length, [DecoderLayer(config) for _ in range(config.decoder_layers)], True)
        self.initialise(seed)

    def states(self, batch: Batch) -> Tensor:
        """The decoder's output for known targets: [target tokens, d_model]."""
        source, target = batch.source, batch.target
        memories = self.encode(source)
        attend_past = [self.decoder.attend(target)] * len(memories)
        return self.decode(target.ids, target.positions, attend_past, self.decoder.attend(target, source), memories)

    def encode(self, source: Packed) -> list[KeyValue]:
        """The source as each decoder layer attends to it: [source tokens, heads, head_dim]."""
        x = self.encoder(self.embedding("source")(source.ids), source)
        projected = [each.unflatten(-1, (self.config.heads, -1)) for each in project(x, self._cross_kv)]
        return [KeyValue(key, value) for key, value in zip(projected[::2], projected[1::2], strict=True)]

    def fusable_layers(self) -> list[list[Linear]]:
        return [self._cross_kv, *super().fusable_layers()]

    @property
    def _cross_kv(self) -> list[Linear]:
        """The key and value projections of every cross-attention, which all read the encoder's output."""
        attentions = [cast(DecoderLayer, layer).cross_attention for layer in self.decoder.layers]
        return [projection for attention in attentions for projection in (attention.key, attention.value)]

    def decode(
        self,
        ids: Tensor,
        positions: Tensor,
        attend_past: Sequence[Attend],
        attend_source: Attend,
        memories: Sequence[KeyValue],
    ) -> Tensor:
        """ids, positions [tokens] -> [tokens, d_model]. The sequences have one entry for each layer."""
        embedded = self.embedding("target")(ids)
        return self.decoder.run(embedded, positions, attend_past, [attend_source] * len(memories), memories)


class DecoderOnly(Network):
    """It has `Transformer`'s methods, and no use for a source."""

    def __init__(self, config: ModelConfig, vocab_size: int, max_length: int, seed: int = 0) -> None:
        roles = ["shared"] if config.tie_embeddings is True else ["target", "output"]
        super().__init__(config, max_length, dict.fromkeys(roles, vocab_size))
        self.decoder = Stack(config, max_length, [EncoderLayer(config) for _ in range(config.decoder_layers)], True)
        self.initialise(seed)

    def states(self, batch: Batch) -> Tensor:
        return self.decoder(self.embedding("target")(batch.target.ids), batch.target)

    def encode(self, source: Packed) -> list[KeyValue]:
        return []

    def decode(self, ids: Tensor, positions: Tensor, attend_past: Sequence[Attend], *_: object) -> Tensor:
        return self.decoder.run(self.embedding("target")(ids), positions, attend_past)


Generative = Transformer | DecoderOnly
