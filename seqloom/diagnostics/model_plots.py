"""Plots of what a model computes: positions, masks and attention."""

import torch
from matplotlib.figure import Figure

from seqloom.batch import Packed
from seqloom.inference.translator import Attention
from seqloom.model.positions import PositionalEncoding
from seqloom.model.probes import visible
from seqloom.utils import figures
from seqloom.utils.errors import SeqloomError


@torch.no_grad()
def draw_positions(encoding: PositionalEncoding, length: int) -> Figure:
    if encoding.relative:
        biases = encoding.relative(torch.arange(1 - length, length)).T
        return figures.signed_table(biases, "Relative positions: each head's bias", f"distance + {length - 1}", "head")
    added, rotation = encoding(torch.zeros(length, encoding.width), torch.arange(length))
    if rotation:
        sines = rotation.sin[:, 0, encoding.width // 2 :]
        return figures.signed_table(sines, "Rotary positions: the sine of each angle", "position", "pair of features")
    kind = "Sinusoidal" if encoding.table is None else "Learned"
    return figures.signed_table(added, f"{kind} positions, as added to the embeddings", "position", "feature")


def draw_masks() -> Figure:
    source = Packed.from_lists([[0] * length for length in (3, 5, 4)])
    target = Packed.from_lists([[0] * length for length in (4, 3, 5)])
    masks = {
        "Encoder: source to source": (source, source, False),
        "Decoder: target to target": (target, target, True),
        "Decoder: target to source": (target, source, False),
    }
    panels = {title: (visible(q, k, causal), _labels(q), _labels(k)) for title, (q, k, causal) in masks.items()}
    return figures.heatmaps(panels, "query: sentence and position", "the keys that it sees", largest=1.3)


def draw_attention(attention: Attention, layer: int | None) -> Figure:
    weights = attention.weights
    if layer and layer > len(weights):
        raise SeqloomError(f"--layer {layer}: the decoder has {len(weights)}")
    title = f"Layer {layer}, head" if layer else "Layer"
    shown = weights[layer - 1] if layer else weights.mean(1)
    panels = {f"{title} {number}": (each, attention.target, attention.source) for number, each in enumerate(shown, 1)}
    return figures.heatmaps(panels, "translation", "source", largest=float(shown.max()))


def _labels(packed: Packed) -> list[str]:
    return [
        f"{name}{position}" for name, length in zip("ABC", packed.lengths, strict=True) for position in range(length)
    ]
