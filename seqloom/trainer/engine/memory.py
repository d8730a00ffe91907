"""How much memory training needs on each rank, by calculation, so that `auto` gives the same answer each time."""

from statistics import fmean

from seqloom.config import HardwareConfig, RunConfig
from seqloom.data.tokenizer import Tokenizer


def parameter_count(config: RunConfig) -> int:
    """Of the matrices and embeddings. Norms and biases add under 1%."""
    model = config.model
    attention = 4 * model.d_model * model.heads * model.head_dim
    feed_forward = (3 if model.gated else 2) * model.d_model * model.d_ff
    sizes = [len(Tokenizer.load(path)) for path in config.data.tokenizer_files]
    sizes = sizes or [config.data.vocab_size] * (1 if config.data.vocabulary == "joint" else 2)
    rows = sum(sizes) + sizes[-1] * (model.tie_embeddings is not True)
    rows += sizes[0] * (len(sizes) == 1 and not model.tie_embeddings)
    rows += 2 * config.data.max_length * (model.positions == "learned")
    layers = model.encoder_layers + model.decoder_layers
    crossing = model.decoder_layers * bool(model.encoder_layers)
    return layers * (attention + feed_forward) + crossing * attention + rows * model.d_model


def state_bytes(parameters: int, hardware: HardwareConfig, ranks: int, ema: bool = False) -> float:
    """Weights, gradients and optimizer state on the device, all in fp32, and the weights' 16-bit casts."""
    # DeepSpeed holds a master copy of its share, and a flat copy of that share's gradient.
    optimizer = 0 if hardware.offload_optimizer else (4 + 4 + 8) / ranks
    casts = 0 if hardware.precision == "fp32" else 2
    each = {
        "ddp": 4 + 4 + 8 + casts + (4 + 4 if hardware.cuda_graphs is True else 0),
        "zero1": 4 + 4 + optimizer + casts,
        "zero2": 4 + 4 / ranks + optimizer + casts,
        "zero3": (0 if hardware.offload_parameters else 4 / ranks) + 4 / ranks + optimizer,
    }
    average = 4 / (1 if hardware.strategy == "ddp" else ranks) if ema else 0
    return (each[hardware.strategy] + average) * parameters


def validates_a_copy(config: RunConfig, hardware: HardwareConfig) -> bool:
    """Whether validation holds a whole fp32 copy of the weights. It never holds two, and has the activations' room."""
    return hardware.strategy == "zero3" or bool(config.train.ema) or config.train.average > 1


def token_bytes(config: RunConfig, hardware: HardwareConfig) -> float:
    """What a pass keeps for its backward, for each source or target token, with room to spare."""
    model = config.model
    products = 24 * model.d_model + (6 if model.gated else 3) * model.d_ff
    norms = (8 if model.norm == "sandwich" else 4) * model.d_model
    layer = products * (4 if hardware.precision == "fp32" else 2) + norms * 4
    depth = fmean(filter(None, (model.encoder_layers, model.decoder_layers)))
    kept = layer + depth * 12 * model.d_model if hardware.checkpoint_activations else layer * depth
    return kept * (2 if hardware.cuda_graphs is True else 1)  # graphs have memory of their own
