"""`image`: a label for an image, from a Vision Transformer (Dosovitskiy et al. 2021)."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from seqloom.batch import Batch, Fill
from seqloom.config import ModelConfig, RunConfig, SearchConfig
from seqloom.config.data import AnyCorpus
from seqloom.data.pairs import Pairs
from seqloom.data.sources import Corpus
from seqloom.data.sources.images import IMAGE_SUFFIXES, ImageCorpus, files_under, read_pixels
from seqloom.data.vocabulary import Vocabulary
from seqloom.model.kernels.linear import Linear
from seqloom.tasks.base import TrainedModel
from seqloom.tasks.labels import ANY_LABEL, LabelTask, PooledEncoder, best_labels, label_log_probs
from seqloom.utils.errors import SeqloomError


class VisionTransformer(PooledEncoder):
    """An encoder whose tokens are an image's patches."""

    def add_modules(self, vocabulary: Vocabulary) -> None:
        self.patches = Linear(_values_per_patch(self.config), self.config.d_model)

    def filler_batch(self, fill: Fill) -> Batch:
        batch = super().filler_batch(fill)
        return replace(batch, features=torch.zeros(len(batch.source.ids), self.patches.in_features, dtype=torch.uint8))

    def embed(self, batch: Batch) -> Tensor:
        """[patches, values] in bytes -> [patches, d_model]."""
        assert batch.features is not None
        return self.patches(batch.features / 127.5 - 1).float() / self.encoder.scale


class ImageTask(LabelTask):
    name = "image"
    network = VisionTransformer
    text_sides = ()
    source_type = pa.binary()
    inputs_at_once = 256

    @classmethod
    def resolve_config(cls, config: RunConfig) -> RunConfig:
        model = config.model
        if model.image_size % model.patch_size:
            raise SeqloomError(f"model.patch_size ({model.patch_size}) must divide image_size ({model.image_size})")
        if model.channels not in (1, 3):
            raise SeqloomError(f"model.channels: 1 is grey and 3 is colour, not {model.channels}")
        patches = (model.image_size // model.patch_size) ** 2
        return super().resolve_config(config).with_settings("data", max_length=max(2, patches))

    @property
    def cache_key(self) -> object:
        return super().cache_key, self.config.image_size, self.config.patch_size, self.config.channels

    def open_corpus(self, key: str, name: str, spec: AnyCorpus | None) -> Corpus:
        return ImageCorpus(key, name, spec, self.config.image_size, self.config.channels)

    def token_dtype(self, vocabulary: Vocabulary) -> str:
        """A record of a 16-bit id, `f0`, and a patch's bytes, `f1`."""
        return f"u2,({_values_per_patch(self.config)},)u1"

    def encode(self, vocabulary: Vocabulary, sources: pa.Array, targets: pa.Array) -> Pairs:
        """An image's tokens are its patches, row by row, and then its label."""
        size = self.config.patch_size
        across = self.config.image_size // size
        pixels = np.frombuffer(b"".join(sources.to_pylist()), np.uint8)
        patches = pixels.reshape(len(sources), across, size, across, size * self.config.channels).swapaxes(2, 3)
        labels = self.encode_labels(vocabulary, targets).to_pylist()
        tokens = np.zeros((len(sources), across**2 + 1), self.token_dtype(vocabulary))
        tokens["f1"][:, :-1] = patches.reshape(tokens["f1"][:, :-1].shape)
        tokens["f0"][:, -1] = [ids[0] if ids else ANY_LABEL for ids in labels]
        return Pairs.of(tokens.ravel(), np.tile([across**2, 1], len(sources)))

    def predict(
        self,
        trained: TrainedModel[PooledEncoder],
        sources: Sequence[bytes],
        options: SearchConfig,
        first_index: int = 0,
    ) -> list[str]:
        images = pa.array(filter(None, sources), self.source_type)
        pairs = self.encode(trained.vocabulary, images, pa.repeat("", len(images)))
        log_probs = iter(label_log_probs(trained, pairs, options.batch_tokens))
        return [best_labels(trained.vocabulary, next(log_probs))[0] if source else "" for source in sources]

    def to_source(self, given: Any) -> bytes:
        name = str(given) if isinstance(given, str | Path) else "an input"
        return read_pixels(given, name, self.config.image_size, self.config.channels) if name else b""

    def read_inputs(self, path: Path, open_table: Callable[[Path], Corpus]) -> Iterable[Any]:
        """The images under a folder, one image, or a list of their names."""
        if path.is_dir():
            return files_under(path)
        return [path] if path.suffix.lower() in IMAGE_SUFFIXES else super().read_inputs(path, open_table)


def _values_per_patch(config: ModelConfig) -> int:
    return config.patch_size**2 * config.channels
