"""Whether a model can learn a few sentences by heart. One that cannot will learn nothing else either."""

from math import isfinite

import numpy as np
import torch

from seqloom.config import RunConfig, SearchConfig
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position, Window
from seqloom.data.vocabulary import Vocabulary
from seqloom.diagnostics.findings import Finding
from seqloom.generation.search import search
from seqloom.model.transformer import Generative
from seqloom.trainer.engine import Engine
from seqloom.trainer.loader import Loader
from seqloom.trainer.plan.experiment import Experiment
from seqloom.trainer.schedule import learning_rate, peak_learning_rate

_PAIRS = 20
_CANDIDATE_PAIRS = 200
_STEPS = 400
_WARMUP = 40
_MIN_LEARNING_RATE = 3e-4
_LEARNED_NLL = 0.1
_PASSING_SHARE = 0.9


def for_overfitting(config: RunConfig) -> RunConfig:
    """The run's own optimizer and peak learning rate, reached quickly, with no regularisation."""
    lr = max(peak_learning_rate(config), _MIN_LEARNING_RATE)
    config = config.with_settings("train", steps=_STEPS, lr=lr, lr_factor=None, warmup=_WARMUP, cooldown=0)
    config = config.with_settings("train", label_smoothing=0, ema=0)
    return config.with_settings("model", dropout=0, embedding_dropout=0, attention_dropout=0, ff_dropout=0)


def check_overfitting(experiment: Experiment, engine: Engine, loader: Loader) -> Finding:
    window = next(experiment.data.windows(experiment.config.seed, Position()))
    unknown = experiment.vocabulary.target.special.unk if isinstance(engine.model, Generative) else None
    pairs = _distinct_pairs(window, unknown)
    all_pairs = Window.of(pairs, np.arange(len(pairs)), 0)
    update = next(loader.load([all_pairs, all_pairs], int(pairs.lengths[:, 1].sum())))
    for step in range(1, _STEPS + 1):
        result = engine.step(step, update, learning_rate(experiment.config, step))
        if (result.accuracy == 1 and result.nll < _LEARNED_NLL) or not isfinite(result.loss):
            break

    right = _count_exact(engine, pairs, experiment.vocabulary) if isfinite(result.loss) else 0
    text = f"{right} of {len(pairs)} sentences come out exactly after {step} updates on them; loss {result.nll:.3f}"
    if right >= _PASSING_SHARE * len(pairs):
        return Finding("ok", "overfit", text)
    if result.nll < _LEARNED_NLL:
        remedy = "the model has learned from something that it lacks when translating: see the labels and masks above"
    else:
        remedy = "lower train.lr, or set model.norm=pre"
    return Finding("problem", "overfit", text, remedy)


def _count_exact(engine: Engine, pairs: Pairs, vocabulary: Vocabulary) -> int:
    """How many targets the model gives back exactly."""
    device = engine.ranks.device
    model = engine.whole_model().eval()
    batch = pairs.batch(np.arange(len(pairs)), vocabulary.start_id).to(device)
    lengths = batch.target.lengths
    if isinstance(model, Generative):
        special = vocabulary.target.special
        limits = torch.from_numpy(lengths + 1).clamp(max=model.max_length).to(device)
        found = search([model], batch.source, limits, SearchConfig(beam=1), special)
        predictions = [[*best.ids, special.eos] for [best] in found]
    else:
        best = model.logits(model.hidden_states(batch)).argmax(-1)
        predictions = [each.tolist() for each in best.split(lengths.tolist())]
    targets = [each.tolist() for each in batch.labels.split(lengths.tolist())]
    return sum(prediction == target for prediction, target in zip(predictions, targets, strict=True))


def _distinct_pairs(window: Window, unknown: int | None) -> Pairs:
    """Short pairs with different sources. A target with UNK is left out, since decoding cannot write it."""
    by_source: dict[bytes, Pairs] = {}
    for row in window.rows[:_CANDIDATE_PAIRS]:
        pair = window.pairs.take(np.array([row]))
        source, target = np.split(pair.tokens, [pair.lengths[0, 0]])
        if unknown is None or unknown not in target or not by_source:
            by_source[source.tobytes()] = pair
    return Pairs.join(sorted(by_source.values(), key=lambda pair: len(pair.tokens))[:_PAIRS])
