"""How many positions an exported model has room for."""

from seqloom.model.transformer import Transformer

_USUAL_POSITIONS = 1024


def max_positions(model: Transformer) -> int:
    if model.config.positions == "learned":
        return model.max_length
    return max(_USUAL_POSITIONS, model.max_length)
