"""How much memory training needs on each rank, by calculation, so that `auto` gives the same answer each time."""

from statistics import fmean

from seqloom.config import HardwareConfig, RunConfig
from seqloom.data.tokenizers.subword import SubwordTokenizer


def parameter_count(config: RunConfig) -> int:
    """The parameters in the matrices and embeddings. Norms and biases add under 1%."""
    model = config.model
    attention = 4 * model.d_model * model.heads * model.head_dim
    feed_forward = (3 if model.gated else 2) * model.d_model * model.d_ff
    layers = model.encoder_layers + model.decoder_layers
    cross_attentions = model.decoder_layers if model.encoder_layers else 0
    return layers * (attention + feed_forward) + cross_attentions * attention + _embedding_rows(config) * model.d_model


def _embedding_rows(config: RunConfig) -> int:
    data = config.data
    vocab_sizes = [len(SubwordTokenizer.load(path)) for path in data.tokenizer_files]
    if not vocab_sizes:
        vocab_sizes = [data.vocab_size] if data.vocabulary == "joint" else [data.vocab_size, data.vocab_size]
    rows = sum(vocab_sizes)
    if config.model.tie_embeddings is not True:  # the output has its own table
        rows += vocab_sizes[-1]
    if config.model.tie_embeddings is False and len(vocab_sizes) == 1:  # and so has the source
        rows += vocab_sizes[0]
    if config.model.positions == "learned":
        rows += 2 * data.max_length
    return rows


def state_bytes(parameters: int, hardware: HardwareConfig, ranks: int, ema: bool = False) -> float:
    """The bytes of weights, gradients and optimizer state on a device, all in fp32, and the weights' 16-bit casts."""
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
    """The activations that are kept for the backward pass, for each source or target token, with room to spare."""
    model = config.model
    matmuls = 24 * model.d_model + (6 if model.gated else 3) * model.d_ff
    norms = (8 if model.norm == "sandwich" else 4) * model.d_model
    layer = matmuls * (4 if hardware.precision == "fp32" else 2) + norms * 4
    depth = fmean(filter(None, (model.encoder_layers, model.decoder_layers)))
    kept = layer + depth * 12 * model.d_model if hardware.checkpoint_activations else layer * depth
    return kept * (2 if hardware.cuda_graphs is True else 1)  # graphs have memory of their own
