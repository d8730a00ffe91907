"""Whether an experiment can learn: its data, its batches, its masks, and overfitting a few sentences."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import replace

import numpy as np
import torch
from rich.cells import cell_len, set_cell_size

from seqloom.batch import Batch, Ints, Packed, starts_of
from seqloom.config import RunConfig
from seqloom.data.plan import Position
from seqloom.data.vocabulary import Vocabulary
from seqloom.diagnostics.findings import Finding
from seqloom.diagnostics.overfit import check_overfitting, for_overfitting
from seqloom.model.network import Network
from seqloom.model.probes import output_shapes
from seqloom.model.transformer import Generative
from seqloom.trainer.distributed import Ranks
from seqloom.trainer.engine import Engine, Hardware, resolve_hardware
from seqloom.trainer.engine.hardware import describe
from seqloom.trainer.engine.memory import state_bytes, token_bytes
from seqloom.trainer.engine.strategy import mixed_precision
from seqloom.trainer.loader import Loader
from seqloom.trainer.plan.experiment import Experiment, prepare_experiment

_SHOWN_PAIRS = 3
_SHOWN_TOKENS = 14


def check_experiment(
    config: RunConfig, ranks: Ranks, hardware: Hardware | None, exit_stack: ExitStack
) -> Iterator[Finding | str]:
    """Yields findings, and text to show. `hardware` is what the start-up trial chose, if there was one."""
    yield _check_warmup(config)
    experiment, data_findings = ranks.on_main(lambda: _prepare(config))
    yield from data_findings

    config = experiment.config
    vocabulary = experiment.vocabulary
    hardware = hardware or resolve_hardware(config, ranks)
    overfitting = experiment.with_config(for_overfitting(config))
    engine = Engine(
        ranks, overfitting.config, hardware, overfitting.build_model, exit_stack, experiment.initial_weights
    )
    loader = Loader(config, hardware, ranks, vocabulary.start_id)
    with closing(loader.updates(experiment.data, Position())) as updates:
        batch = next(iter(next(updates).batches.values()))

    model = engine.whole_model().eval()
    if isinstance(model, Generative):
        yield _show_batch(batch, vocabulary)
    yield _show_shapes(model, batch, hardware, ranks.device)
    yield Finding("ok", "hardware", describe(hardware, ranks))
    yield _describe_size(config, engine, hardware)
    if isinstance(model, Generative):
        yield _check_labels(batch, vocabulary)
        with mixed_precision(ranks.device, hardware.dtype):
            masks = _check_masks(model, batch, vocabulary, ranks.device)
        yield masks
    model.train()
    yield check_overfitting(overfitting, engine, loader)


def _prepare(config: RunConfig) -> tuple[Experiment, list[Finding]]:
    experiment, corpora = prepare_experiment(config)
    remedy = "look at those lines in both files, and at the columns that data.train names"
    findings = [Finding("problem", "data", warning, remedy) for warning in corpora.warnings]
    if corpora.task.is_parallel and not findings:
        findings.append(Finding("ok", "data", "the sides look neither identical nor shifted against each other"))
    return experiment, findings


def _check_warmup(config: RunConfig) -> Finding:
    train = config.train
    if train.minutes:
        return Finding("ok", "warm-up", "train.minutes fits it to the run")
    text = f"{train.warmup:,} of the run's {train.steps:,} updates"
    remedy = f"set train.warmup={train.steps // 10 + 1}"
    if train.warmup > train.steps:
        return Finding("problem", "warm-up", f"longer than the run, so the learning rate never peaks: {text}", remedy)
    if train.warmup > train.steps / 2:
        return Finding("note", "warm-up", text, remedy)
    return Finding("ok", "warm-up", text)


def _show_batch(batch: Batch, vocabulary: Vocabulary) -> str:
    sides = [
        ("source", batch.source.ids, batch.source.lengths, vocabulary.source),
        ("decoder input", batch.target.ids, batch.target.lengths, vocabulary.target),
        ("label", batch.labels, batch.target.lengths, vocabulary.target),
    ]
    pairs = len(_real_target_lengths(batch))
    lines = [f"\nThe first batch has {pairs:,} pairs, end to end. Its shortest:"]
    for pair in range(min(pairs, _SHOWN_PAIRS)):
        rows = {}
        for name, ids, lengths, tokenizer in sides:
            tokens = tokenizer.tokens_of(ids.split(lengths.tolist())[pair].tolist())
            rows[name] = [*tokens[:_SHOWN_TOKENS], "…"] if len(tokens) > _SHOWN_TOKENS else tokens
        columns = range(max(map(len, rows.values())))
        widths = [max(cell_len(row[column]) for row in rows.values() if column < len(row)) for column in columns]
        lines.append("")
        for name, row in rows.items():
            lines.append(f"  {name:15}{' '.join(map(set_cell_size, row, widths))}".rstrip())
    return "\n".join(lines)


def _real_target_lengths(batch: Batch) -> Ints:
    target = batch.target
    return target.lengths[target.is_real.numpy()[starts_of(target.lengths)]]


def _show_shapes(model: Network, batch: Batch, hardware: Hardware, device: torch.device) -> str:
    with mixed_precision(device, hardware.dtype):  # which the batch's attention kernel may need
        shapes = output_shapes(model, batch.to(device))
    rows = [("Part", "Output", "Parameters")]
    rows += [(name, str(list(shape)), f"{count:,}" if count else "") for name, shape, count in shapes]
    return "".join(f"\n  {name:36}{shape:16}{count:>12}".rstrip() for name, shape, count in rows) + "\n"


def _describe_size(config: RunConfig, engine: Engine, hardware: Hardware) -> Finding:
    settings = hardware.settings
    ranks = engine.ranks.count
    state_mb = state_bytes(engine.parameters, settings, ranks, bool(config.train.ema)) / 2**20
    micro_tokens = min(int(settings.micro_tokens), 2 * config.train.batch_tokens / ranks)
    activations_mb = token_bytes(config, settings) * micro_tokens / 2**20
    text = (
        f"{engine.parameters:,} parameters. Expected memory on a rank, beside the libraries': "
        f"{state_mb:,.0f} MB for the weights and their training, {activations_mb:,.0f} MB for a micro-batch"
    )
    return Finding("ok", "size", text)


def _check_labels(batch: Batch, vocabulary: Vocabulary) -> Finding:
    inputs = batch.target.ids.numpy()
    labels = batch.labels.numpy()
    lengths = _real_target_lengths(batch)
    sentences = (slice(start, start + length) for start, length in zip(starts_of(lengths), lengths, strict=True))
    if all(inputs[each].tolist() == [vocabulary.start_id, *labels[each][:-1]] for each in sentences):
        return Finding("ok", "labels", "each is the decoder's next input")
    text = "the labels are not shifted by one against the decoder's input, so the model would learn to copy"
    return Finding("problem", "labels", text, "see Batch.of in seqloom/batch.py")


@torch.no_grad()
def _check_masks(model: Network, batch: Batch, vocabulary: Vocabulary, device: torch.device) -> Finding:
    """Changes some tokens, and looks for a change in the outputs that must not see them."""

    def changed(side: Packed, where: torch.Tensor) -> Packed:
        return replace(side, ids=torch.where(where & side.is_real, vocabulary.target.special.unk, side.ids))

    def every_other_sentence(side: Packed) -> torch.Tensor:
        return torch.from_numpy(np.repeat(np.arange(len(side.lengths)) % 2 == 1, side.lengths))

    source = batch.source
    target = batch.target
    second_halves = target.positions >= torch.from_numpy(np.repeat(target.lengths // 2, target.lengths))
    other_source = changed(source, every_other_sentence(source))
    cases = {
        "the causal mask leaks: later target tokens reach earlier ones": (source, second_halves),
        "the mask leaks between sentences": (other_source, every_other_sentence(target)),
    }
    before = model.hidden_states(batch.to(device)).cpu()
    for text, (new_source, is_changed) in cases.items():
        altered = replace(batch, source=new_source, target=changed(target, is_changed))
        after = model.hidden_states(altered.to(device)).cpu()
        if not torch.allclose(before[~is_changed], after[~is_changed], rtol=0, atol=1e-4):
            return Finding("problem", "masks", text, "see seqloom/model/kernels/attention.py, and `seqloom plot masks`")
    return Finding("ok", "masks", "no token sees a later one, or another sentence")
