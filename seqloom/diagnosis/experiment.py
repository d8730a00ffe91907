"""Whether an experiment can learn: its data, its batches, its masks, and overfitting a few sentences."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace
from math import isfinite

import numpy as np
import torch
from rich.cells import cell_len, set_cell_size

from seqloom.batch import BOS, EOS, PAD, UNK, Batch, Ints, Packed, starts_of
from seqloom.config import RunConfig, SearchConfig
from seqloom.data.pairs import Pairs
from seqloom.data.plan import Position, TrainingData, Window
from seqloom.data.vocabulary import Vocabulary
from seqloom.diagnosis.findings import Finding
from seqloom.model.network import Network
from seqloom.model.probes import output_shapes
from seqloom.model.search import search
from seqloom.model.transformer import Generative
from seqloom.trainer.dry_run import DryRun
from seqloom.trainer.engine import Engine, Hardware, Ranks, resolve_hardware
from seqloom.trainer.engine.hardware import describe
from seqloom.trainer.engine.memory import state_bytes, token_bytes
from seqloom.trainer.engine.strategy import mixed_precision
from seqloom.trainer.schedule import peak_rate

_SHOWN_PAIRS, _SHOWN_TOKENS = 3, 14
_OVERFIT_PAIRS, _OVERFIT_STEPS, _OVERFIT_WARMUP, _LEAST_OVERFIT_RATE = 20, 400, 40, 3e-4


def check_experiment(
    config: RunConfig, ranks: Ranks, hardware: Hardware | None, until_done: ExitStack
) -> Iterator[Finding | str]:
    """`hardware` is what the start-up trial chose, if there was one."""
    yield _warmup(config)
    dry_run, warnings = ranks.on_main(lambda: _prepare(config))
    config, prepared, origin = dry_run.config, dry_run.prepared, dry_run.origin
    remedy = "look at those lines in both files, and at the columns that data.train names"
    yield from (Finding("problem", "data", warning, remedy) for warning in warnings or ())
    if warnings == []:
        yield Finding("ok", "data", "the sides look neither identical nor shifted against each other")

    hardware = hardware or resolve_hardware(config, ranks)
    engine = Engine(
        ranks, _for_overfitting(config), hardware, dry_run.build, until_done, origin.weight if origin else None
    )
    with closing(engine.updates(prepared.data, Position())) as updates:
        batch = next(iter(next(updates).batches.values()))
    model = engine.whole_model().eval()
    if isinstance(model, Generative):
        yield _show_batch(batch, prepared.vocabulary)
    yield _show_shapes(model, batch, hardware, ranks.device)
    yield Finding("ok", "hardware", describe(hardware, ranks))
    yield _size(config, engine, hardware)
    if isinstance(model, Generative):
        yield _labels(batch)
        with mixed_precision(ranks.device, hardware.dtype):
            leaks = _leaks(model, batch, ranks.device)
        yield leaks
    model.train()
    yield _overfit(engine, prepared.data)


def _prepare(config: RunConfig) -> tuple[DryRun, list[str] | None]:
    """With the warnings about the sides, if they should be alike."""
    dry_run, corpora = DryRun.of(config)
    return dry_run, corpora.warnings if corpora.reader.parallel else None


def _warmup(config: RunConfig) -> Finding:
    train = config.train
    if train.minutes:
        return Finding("ok", "warm-up", "train.minutes fits it to the run")
    text, remedy = f"{train.warmup:,} of the run's {train.steps:,} updates", f"set train.warmup={train.steps // 10 + 1}"
    if train.warmup > train.steps:
        return Finding("problem", "warm-up", f"longer than the run, so the rate never peaks: {text}", remedy)
    return (
        Finding("note", "warm-up", text, remedy) if train.warmup > train.steps / 2 else Finding("ok", "warm-up", text)
    )


def _show_batch(batch: Batch, vocabulary: Vocabulary) -> str:
    sides = [
        ("source", batch.source.ids, batch.source.lengths, vocabulary.source),
        ("decoder input", batch.target.ids, batch.target.lengths, vocabulary.target),
        ("label", batch.labels, batch.target.lengths, vocabulary.target),
    ]
    pairs = len(_real_lengths(batch))
    lines = [f"\nThe first batch has {pairs:,} pairs, end to end. Its shortest:"]
    for pair in range(min(pairs, _SHOWN_PAIRS)):
        rows = {}
        for name, ids, lengths, tokenizer in sides:
            pieces = tokenizer.pieces(ids.split(lengths.tolist())[pair].tolist())
            rows[name] = pieces[:_SHOWN_TOKENS] + ["…"] * (len(pieces) > _SHOWN_TOKENS)
        widths = [
            max(cell_len(row[at]) for row in rows.values() if at < len(row))
            for at in range(max(map(len, rows.values())))
        ]
        lines += [
            "",
            *(f"  {name:15}{' '.join(map(set_cell_size, row, widths))}".rstrip() for name, row in rows.items()),
        ]
    return "\n".join(lines)


def _real_lengths(batch: Batch) -> Ints:
    """Of the targets that are not filler."""
    return batch.target.lengths[batch.labels.numpy()[starts_of(batch.target.lengths)] != PAD]


def _show_shapes(model: Network, batch: Batch, hardware: Hardware, device: torch.device) -> str:
    with mixed_precision(device, hardware.dtype):  # which the batch's attention kernel may need
        shapes = output_shapes(model, batch.to(device))
    rows = [("Part", "Output", "Parameters")]
    rows += [(name, str(list(shape)), f"{count:,}" if count else "") for name, shape, count in shapes]
    return "".join(f"\n  {name:36}{shape:16}{count:>12}".rstrip() for name, shape, count in rows) + "\n"


def _size(config: RunConfig, engine: Engine, hardware: Hardware) -> Finding:
    settings, ranks = hardware.settings, engine.ranks.count
    state = state_bytes(engine.parameters, settings, ranks, bool(config.train.ema))
    activations = token_bytes(config, settings) * min(int(settings.micro_tokens), 2 * config.train.batch_tokens / ranks)
    memory = (
        f"{state / 2**20:,.0f} MB for the weights and their training, {activations / 2**20:,.0f} MB for a micro-batch"
    )
    return Finding(
        "ok", "size", f"{engine.parameters:,} parameters. Expected memory on a rank, beside the libraries': {memory}"
    )


def _labels(batch: Batch) -> Finding:
    inputs, labels, lengths = batch.target.ids.numpy(), batch.labels.numpy(), _real_lengths(batch)
    sentences = (slice(start, start + length) for start, length in zip(starts_of(lengths), lengths, strict=True))
    if all(inputs[each].tolist() == [BOS, *labels[each][:-1]] for each in sentences):
        return Finding("ok", "labels", "each is the decoder's next input")
    text = "the labels are not shifted by one against the decoder's input, so the model would learn to copy"
    return Finding("problem", "labels", text, "see Batch.of in seqloom/batch.py")


@torch.no_grad()
def _leaks(model: Network, batch: Batch, device: torch.device) -> Finding:
    """Changes some tokens, and looks for a change in the outputs that must not see them."""

    def changed(side: Packed, where: torch.Tensor) -> Packed:
        return replace(side, ids=torch.where(where & (side.ids != PAD), UNK, side.ids))

    def every_other(side: Packed) -> torch.Tensor:
        return torch.from_numpy(np.repeat(np.arange(len(side.lengths)) % 2 == 1, side.lengths))

    source, target = batch.source, batch.target
    later = target.positions >= torch.from_numpy(np.repeat(target.lengths // 2, target.lengths))
    cases = {
        "the causal mask leaks: later target tokens reach earlier ones": (source, later),
        "the mask leaks between sentences": (changed(source, every_other(source)), every_other(target)),
    }
    before = model.states(batch.to(device)).cpu()
    for text, (sources, altered) in cases.items():
        after = model.states(Batch(sources, changed(target, altered), batch.labels).to(device)).cpu()
        if not torch.allclose(before[~altered], after[~altered], rtol=0, atol=1e-4):
            return Finding("problem", "masks", text, "see seqloom/model/attention.py, and `seqloom plot masks`")
    return Finding("ok", "masks", "no token sees a later one, or another sentence")


def _for_overfitting(config: RunConfig) -> RunConfig:
    """The run's own optimizer and peak rate, reached quickly, with nothing that resists overfitting."""
    rate = {"lr": max(peak_rate(config), _LEAST_OVERFIT_RATE), "lr_factor": None, "warmup": _OVERFIT_WARMUP}
    config = config.with_settings("train", steps=_OVERFIT_STEPS, cooldown=0, label_smoothing=0, ema=0, **rate)
    return config.with_settings("model", dropout=0, embedding_dropout=0, attention_dropout=0, ff_dropout=0)


def _overfit(engine: Engine, data: TrainingData) -> Finding:
    window, ranks = next(data.windows(engine.config.seed, Position())), engine.ranks
    pairs = _distinct_pairs(window, isinstance(engine.model, Generative))
    rows, tokens = np.arange(len(pairs)), int(pairs.lengths[:, 1].sum())
    update = next(engine.load([Window.of(pairs, rows, 0)] * 2, tokens))
    for step in range(1, _OVERFIT_STEPS + 1):
        outcome = engine.step(step, update)
        if (outcome.accuracy == 1 and outcome.nll < 0.1) or not isfinite(outcome.loss):
            break

    batch, right = pairs.batch(rows).to(ranks.device), 0
    if isfinite(outcome.loss):
        model, lengths = engine.whole_model().eval(), batch.target.lengths
        wanted = batch.labels.split(lengths.tolist())
        if isinstance(model, Generative):
            limits = torch.from_numpy(lengths + 1).clamp(max=model.max_length).to(ranks.device)
            found = [[*best.ids, EOS] for [best] in search([model], batch.source, limits, SearchConfig(beam=1))]
        else:
            found = [each.tolist() for each in model.logits(model.states(batch)).argmax(-1).split(lengths.tolist())]
        right = sum(ours == each.tolist() for ours, each in zip(found, wanted, strict=True))
    text = f"{right} of {len(pairs)} sentences come out exactly after {step} updates on them; loss {outcome.nll:.3f}"
    if right >= 0.9 * len(pairs):
        return Finding("ok", "overfit", text)
    cheats = "the model has learned from something that it lacks when translating: see the labels and masks above"
    return Finding("problem", "overfit", text, cheats if outcome.nll < 0.1 else "lower train.lr, or set model.norm=pre")


def _distinct_pairs(window: Window, writes_text: bool) -> Pairs:
    """Short ones with different sources, and none whose target the model could not write."""
    by_source: dict[bytes, Pairs] = {}
    for row in window.rows[:200]:
        pair = window.pairs.take(np.array([row]))
        if not (writes_text and by_source and UNK in pair.tokens[pair.lengths[0, 0] :]):
            by_source[pair.tokens[: pair.lengths[0, 0]].tobytes()] = pair
    return Pairs.join(sorted(by_source.values(), key=lambda pair: len(pair.tokens))[:_OVERFIT_PAIRS])
