"""What the tasks that predict labels share: an encoder with a pooled output, and labels as ids."""

from collections.abc import Sequence
from typing import ClassVar

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from seqloom.batch import Batch
from seqloom.config import ModelConfig
from seqloom.data.pairs import Pairs
from seqloom.data.plan import length_batches
from seqloom.data.vocabulary import Vocabulary
from seqloom.metrics import Metric
from seqloom.metrics.accuracy import Accuracy, MacroF1
from seqloom.model.layers import EncoderLayer
from seqloom.model.network import Network, Stack, mean_by_group
from seqloom.tasks.base import Task, TrainedModel
from seqloom.utils.errors import SeqloomError

ANY_LABEL = 1  # stands in a target whose label is to be predicted


class PooledEncoder(Network):
    """An encoder that predicts each sentence's label from the mean of its hidden states."""

    def __init__(self, config: ModelConfig, vocabulary: Vocabulary, max_length: int, seed: int = 0) -> None:
        tables = {"source": len(vocabulary.source)} if vocabulary.tokenizers else {}
        tables["output"] = len(vocabulary.labels) + 1
        super().__init__(config, max_length, tables)
        self.first_class = 1  # labels are numbered from 1
        self.encoder = Stack(config, max_length, [EncoderLayer(config) for _ in range(config.encoder_layers)])
        self.add_modules(vocabulary)
        self.initialise(seed)

    def add_modules(self, vocabulary: Vocabulary) -> None:
        """A subclass adds its own modules here, so that the seed initialises them too."""

    def embed(self, batch: Batch) -> Tensor:
        """[source tokens, d_model]."""
        return self.embedding("source")(batch.source.ids)

    def hidden_states(self, batch: Batch) -> Tensor:
        source = batch.source
        states = self.encoder(self.embed(batch), source)
        return mean_by_group(states, source.positions == 0, source.is_real, len(batch.labels))


class LabelTask(Task):
    """A task whose targets are labels from a fixed set."""

    stacks = ("encoder",)
    metrics: ClassVar[tuple[type[Metric], ...]] = Accuracy, MacroF1
    text_sides: ClassVar[tuple[str, ...]] = ("source",)
    has_labels = True
    network: ClassVar[type[PooledEncoder]] = PooledEncoder

    def labels_in(self, target: str) -> Sequence[str]:
        return [target] if target else []

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs:
        return Pairs.from_columns(vocabulary.source.encode_column(sources), self.encode_labels(vocabulary, targets))

    def encode_labels(self, vocabulary: Vocabulary, targets: pa.Array) -> pa.ListArray:
        try:
            ids = [[vocabulary.label_ids[label] for label in self.labels_in(each)] for each in targets.to_pylist()]
        except KeyError as label:
            raise SeqloomError(f"the label {label} is not among those that the model was first trained on") from None
        return pa.array(ids, pa.list_(pa.int32()))

    def build_model(self, vocabulary: Vocabulary, max_length: int, seed: int = 0) -> PooledEncoder:
        return self.network(self.config, vocabulary, max_length, seed)


@torch.inference_mode()
def label_log_probs(trained: TrainedModel[PooledEncoder], pairs: Pairs, batch_tokens: int) -> list[Tensor]:
    """For each pair, [its target's length, labels]. Only the target's length matters, and not what it holds."""
    model = trained.model
    found: dict[int, Tensor] = {}
    for rows in length_batches(pairs.lengths[:, 0].tolist(), batch_tokens):
        batch = pairs.batch(np.array(rows), trained.vocabulary.start_id).to(trained.device)
        log_probs = model.logits(model.hidden_states(batch))[:, model.first_class :].log_softmax(-1)
        found |= zip(rows, log_probs.cpu().split(pairs.lengths[rows, 1].tolist()), strict=True)
    return [found[row] for row in range(len(pairs))]


def best_labels(vocabulary: Vocabulary, log_probs: Tensor) -> list[str]:
    """The likeliest label of each row."""
    return [vocabulary.labels[index] for index in log_probs.argmax(-1).tolist()]
