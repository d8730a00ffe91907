"""`classify`: a label for a text."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import torch
from torch import Tensor

from seqloom.batch import EOS, PAD, Batch
from seqloom.config import ModelConfig, SearchConfig
from seqloom.data.pairs import Pairs
from seqloom.data.reader import LabelReader, Reader
from seqloom.data.vocabulary import Vocabulary
from seqloom.inference.metrics import Accuracy, Scorer
from seqloom.inference.predictor import Predictor
from seqloom.model.layers import EncoderLayer
from seqloom.model.network import Network, Stack, mean_by_group


class TextReader(LabelReader):
    drops_long = False

    def shorten(self, pairs: Pairs, max_length: int) -> Pairs:
        """A long text is learned in the parts that it is judged in, each with its label."""
        is_long = pairs.lengths[:, 0] > max_length
        if not is_long.any():
            return pairs
        room, parts = max_length - 1, []
        for start, (length, _) in zip(pairs.starts[is_long], pairs.lengths[is_long], strict=True):
            *ids, _, label = pairs.tokens[start : start + length + 1].tolist()  # the text, EOS and the label
            parts += [([*ids[at : at + room], EOS], [label]) for at in range(0, len(ids), room)]
        return Pairs.join([pairs.take(np.flatnonzero(~is_long)), Pairs.from_lists(parts)])


class PooledEncoder(Network):
    """Each sentence's label comes from the mean of its states."""

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary, max_length: int, seed: int = 0) -> None:
        pieces = {"source": len(vocabulary.source)} if vocabulary.tokenizers else {}
        super().__init__(config, max_length, pieces | {"output": len(vocabulary.labels) + 1})
        self.first_class = 1  # 0 is PAD
        self.encoder = Stack(config, max_length, [EncoderLayer(config) for _ in range(config.encoder_layers)])
        self.add_parts(vocabulary)
        self.initialise(seed)

    def add_parts(self, vocabulary: Vocabulary) -> None:
        """For a subclass."""

    def embed(self, batch: Batch) -> Tensor:
        return self.embedding("source")(batch.source.ids)

    def states(self, batch: Batch) -> Tensor:
        """[labels, d_model]."""
        source = batch.source
        states = self.encoder(self.embed(batch), source)
        return mean_by_group(states, source.positions == 0, source.ids != PAD, len(batch.labels))


class Classifier(Predictor[PooledEncoder]):
    task = "classify"
    reader: ClassVar[type[Reader]] = TextReader
    scorer: ClassVar[type[Scorer]] = Accuracy
    stacks = ("encoder",)
    network: ClassVar[type[PooledEncoder]] = PooledEncoder

    @classmethod
    def build(cls, config: ModelConfig, vocabulary: Vocabulary, max_length: int, seed: int = 0) -> PooledEncoder:
        return cls.network(config, vocabulary, max_length, seed)

    def answers(self, sources: Sequence[str], options: SearchConfig) -> list[str]:
        """A text that is too long is judged in parts, each with the weight of its length. A blank gives a blank."""
        room = self.model.max_length - 1
        texts = self.vocabulary.source.encode(sources, eos=False)
        parts = [(row, ids[at : at + room]) for row, ids in enumerate(texts) for at in range(0, len(ids), room)]
        pairs = Pairs.from_lists([([*ids, EOS], [1]) for _, ids in parts])
        totals: dict[int, Tensor] = {}
        for (row, ids), log_probs in zip(parts, self.label_log_probs(pairs, options.batch_tokens), strict=True):
            totals[row] = len(ids) * log_probs + totals.get(row, 0)
        return [self.best_labels(totals[row])[0] if row in totals else "" for row in range(len(texts))]

    def best_labels(self, log_probs: Tensor) -> list[str]:
        return [self.vocabulary.labels[index] for index in torch.argmax(log_probs, -1).tolist()]
