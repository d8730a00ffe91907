"""Pretrained models and exports: python benchmarks/pretrained.py DATA [agreement | tuning | speed | exports RUN]

DATA holds multi30k/ and news-en-de/. RUN is a Multi30k English to German model.
"""

import argparse
from pathlib import Path
from statistics import median

import torch
import transformers
from peers import hugging_face, ours
from peers.common import speed_of, spread, write_lines

import seqloom
from seqloom.batch import Batch
from seqloom.config import load_config
from seqloom.data.text import read_lines
from seqloom.metrics.bleu import Bleu
from seqloom.trainer.plan.experiment import prepare_experiment

MODEL, PREFIX = "google-t5/t5-small", "translate English to German:"
LINES, BATCH_TOKENS = 300, 2048


def multi30k(split):
    return [ARGUMENTS.data / f"multi30k/{split}.{side}" for side in ("en", "de")]


def tuning_settings():
    corpora = {"train": multi30k("train"), "valid": multi30k("val")}
    keys = {split: {"source": a, "target": b, "prefix": PREFIX} for split, (a, b) in corpora.items()}
    files = [f"data.{split}.{key}={value}" for split in keys for key, value in keys[split].items()]
    common = f"data.cache={ARGUMENTS.work / 'cache'}", f"train.batch_tokens={BATCH_TOKENS}", "wandb.mode=disabled"
    return [f"model.init={MODEL}", *files, *common]


@torch.no_grad()
def agreement():
    sources, targets = (list(read_lines(ARGUMENTS.data / f"news-en-de/newstest2014.{side}")) for side in ("en", "de"))
    sources = [f"{PREFIX} {line}" for line in sources[:LINES]]
    translator, stock = seqloom.load(MODEL, "cpu"), transformers.AutoModelForSeq2SeqLM.from_pretrained(MODEL)
    encoded = [translator.vocabulary.source.encode(side) for side in (sources, targets[:LINES])]
    theirs = transformers.AutoTokenizer.from_pretrained(MODEL)(sources)["input_ids"]
    same = sum([each - 1 for each in ids] == wanted for ids, wanted in zip(encoded[0], theirs, strict=True))
    print(f"{same} of {LINES} lines are cut alike")

    start_id = translator.vocabulary.start_id
    batches = [Batch.from_lists([a], [b], start_id=start_id) for a, b in zip(*encoded, strict=True)][::5]
    inputs = [
        {"input_ids": each.source.ids[None] - 1, "decoder_input_ids": each.target.ids[None] - 1} for each in batches
    ]
    model, gaps = translator.model, {"ours": [], "ours with the search's faster matmuls": []}
    for batch, arguments in zip(batches, inputs, strict=True):
        wanted = stock(**arguments).logits[0]
        for name, mode in zip(gaps, (torch.no_grad, torch.inference_mode), strict=True):
            with mode():
                gaps[name].append(float((model.logits(model.hidden_states(batch))[:, 1:] - wanted).abs().max()))
    for name, each in gaps.items():
        within = sum(gap <= 1e-4 for gap in each)
        print(f"transformers' logits and {name}: {max(each):.1e} apart at most; within 1e-4 in {within} of {len(each)}")

    write_lines(path := ARGUMENTS.work / "news.en", sources)
    wanted, _ = hugging_face.translate(ARGUMENTS.work, MODEL, path, ARGUMENTS.threads, beam=1)
    differing = [pair for pair in zip(translator.translate(sources, beam=1), wanted, strict=True) if pair[0] != pair[1]]
    print(f"{LINES - len(differing)} of {LINES} greedy translations agree", *differing, sep="\n")


def tuning():
    result = ours.train(
        "finetune", out := ARGUMENTS.work / "tuned", ARGUMENTS.threads, *tuning_settings(), "train.steps=100"
    )
    for model in (MODEL, out):
        print(model, seqloom.load(model).evaluate(*multi30k("val"), beam=1, prefix=PREFIX))
    print(f"Fine-tuning took {result.seconds:.0f} s")


def speed():
    """T5 has the same dropout everywhere, so ours does too."""
    settings, warm, steps = [*tuning_settings(), "model.attention_dropout=0.1", "model.ff_dropout=0.1"], 4, 10
    pairs = prepare_experiment(load_config("finetune", settings))[0].prepared.store.pairs
    job = {"kind": "T5ForConditionalGeneration", "settings": MODEL} | hugging_face.translation_job(
        pairs, BATCH_TOKENS, 1
    )
    speeds = [
        (
            speed_of(ours.timed("finetune", ARGUMENTS.work / "scratch", ARGUMENTS.threads, settings, steps)[1], warm),
            speed_of(hugging_face.train(ARGUMENTS.work, steps, ARGUMENTS.threads, **job)[1], warm),
        )
        for _ in range(ARGUMENTS.repeats)
    ]
    mine, theirs = map(median, zip(*speeds, strict=True))
    print(f"Tokens per second: seqloom {mine:,.0f}, Seq2SeqTrainer {theirs:,.0f}: {spread([a / b for a, b in speeds])}")


def exports():
    source, reference = multi30k("test2016")
    scorer, threads = Bleu(list(read_lines(reference))), ARGUMENTS.threads
    found = {"seqloom": [ours.translate(ARGUMENTS.run, source, threads, beam) for beam in (1, 5)]}
    for form, precision in (("hf", "float32"), *(("ctranslate2", each) for each in ("float32", "float16", "int8"))):
        seqloom.export(ARGUMENTS.run, folder := ARGUMENTS.work / f"{form}-{precision}", form, precision, force=True)
        found[folder.name] = [hugging_face.translate(ARGUMENTS.work, folder, source, threads, beam) for beam in (1, 5)]
    print("| | Greedy: the same as seqloom's | BLEU | Seconds | Beam 5: BLEU | Seconds |\n|---|---|---|---|---|---|")
    for name, searches in found.items():
        same = sum(map(str.__eq__, searches[0][0], found["seqloom"][0][0])) / len(searches[0][0])
        print(
            f"| {name} | {same:.1%} |", *(f"{scorer.score(lines):.2f} | {seconds:.1f} |" for lines, seconds in searches)
        )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (agreement, tuning, speed, exports)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("part", choices=parts)
    parser.add_argument("run", nargs="?", type=Path)
    parser.add_argument("--work", type=lambda path: Path(path).absolute(), default="runs/versus")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    ARGUMENTS = parser.parse_args()
    parts[ARGUMENTS.part]()
