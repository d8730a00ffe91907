"""Looks inside a model, for pictures and diagnosis."""

import torch
from torch import Tensor

from seqloom.batch import Batch, Packed
from seqloom.model.kernels.attention import within_sentences
from seqloom.model.network import Network
from seqloom.model.transformer import Transformer


@torch.no_grad()
def cross_attention_weights(model: Transformer, pair: Batch) -> Tensor:
    """The cross-attention weights of one pair: [layers, heads, target tokens, source tokens]."""
    weights = []
    target = pair.target
    config = model.config

    def attend_source(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        weights.append((torch.einsum("thd,shd->hts", query, key) / config.head_dim**0.5).softmax(-1))
        return torch.einsum("hts,shd->thd", weights[-1], value)

    attend_past = model.decoder.attend(target)
    memories = model.encode(pair.source)
    model.decode(target.ids, target.positions, [attend_past] * len(memories), attend_source, memories)
    return torch.stack(weights)


def visible(queries: Packed, keys: Packed, causal: bool = False) -> Tensor:
    """[queries, keys]: which keys reach each query, as measured through the attention that training uses."""
    width = len(keys.ids)
    attend = within_sentences(queries, keys, heads=1, causal=causal)
    marks = torch.eye(width)[:, None]
    return attend(torch.zeros(len(queries.ids), 1, width), marks * 0, marks)[:, 0] > 0


@torch.no_grad()
def output_shapes(model: Network, batch: Batch) -> list[tuple[str, tuple[int, ...], int]]:
    """The name, output shape and parameter count of each embedding, layer and sublayer, in the order they finish."""
    found: list[tuple[str, tuple[int, ...], int]] = []
    names = {
        module: name
        for name, module in model.named_modules()
        if name.startswith("embeddings.") or name.endswith(("attention", "feed_forward"))
    }

    def note(module: torch.nn.Module, _: object, output: Tensor) -> None:
        found.append((names[module], tuple(output.shape), sum(each.numel() for each in module.parameters())))

    hooks = [module.register_forward_hook(note) for module in names]
    tokens = len(model.hidden_states(batch))
    for hook in hooks:
        hook.remove()
    return [*found, ("logits, a chunk at a time", (tokens, model.vocab_size), 0)]
