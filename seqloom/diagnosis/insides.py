"""Pictures of what a model computes."""

import torch
from matplotlib.figure import Figure

from seqloom import pictures
from seqloom.batch import EOS, Batch, Packed
from seqloom.errors import SeqloomError
from seqloom.inference.translator import Attention
from seqloom.model.positions import PositionalEncoding
from seqloom.model.probes import visible


@torch.no_grad()
def draw_positions(encoding: PositionalEncoding, length: int) -> Figure:
    if encoding.relative:
        biases = encoding.relative(torch.arange(1 - length, length)).T
        return pictures.signed_table(biases, "Relative positions: each head's bias", f"distance + {length - 1}", "head")
    added, rotation = encoding(torch.zeros(length, encoding.width), torch.arange(length))
    if rotation:
        sines = rotation.sin[:, 0, encoding.width // 2 :]
        return pictures.signed_table(sines, "Rotary positions: the sine of each angle", "position", "pair of features")
    kind = "Sinusoidal" if encoding.table is None else "Learned"
    return pictures.signed_table(added, f"{kind} positions, as added to the embeddings", "position", "feature")


def draw_masks() -> Figure:
    sources, targets = ([[EOS] * length for length in side] for side in ((3, 5, 4), (4, 3, 5)))
    batch = Batch.from_lists(sources, targets)
    masks = {
        "Encoder: source to source": (batch.source, batch.source, False),
        "Decoder: target to target": (batch.target, batch.target, True),
        "Decoder: target to source": (batch.target, batch.source, False),
    }
    panels = {title: (visible(q, k, causal), _labels(q), _labels(k)) for title, (q, k, causal) in masks.items()}
    return pictures.heatmaps(panels, "query: sentence and position", "the keys that it sees", largest=1.3)


def draw_attention(attention: Attention, layer: int | None) -> Figure:
    weights = attention.weights
    if layer and layer > len(weights):
        raise SeqloomError(f"--layer {layer}: the decoder has {len(weights)}")
    title, shown = (f"Layer {layer}, head", weights[layer - 1]) if layer else ("Layer", weights.mean(1))
    panels = {f"{title} {number}": (each, attention.target, attention.source) for number, each in enumerate(shown, 1)}
    return pictures.heatmaps(panels, "translation", "source", largest=float(shown.max()))


def _labels(packed: Packed) -> list[str]:
    return [
        f"{name}{position}" for name, length in zip("ABC", packed.lengths, strict=True) for position in range(length)
    ]
