"""seqloom beside its peers on a CPU: python benchmarks/versus.py DATA [PART ...]

DATA holds multi30k/, news-en-de/ and tatoeba-zh-en/. Each result is kept under --work, and a part that is asked
for again replaces its rows. The tables of all results so far are printed.
"""

import argparse
import json
import sys
from functools import partial
from pathlib import Path
from statistics import median

from peers import eole, hugging_face, ours, texts
from peers.common import BASE, CUDA, PRECISION, SMALL, Job, run, speed_of, spread

import seqloom
from seqloom.data.text import read_lines
from seqloom.metrics.bleu import Bleu

# The corpus, the model, and the updates that are not timed and that are. Only the first two were tuned on.
THROUGHPUT = {
    "small": ("multi30k-de", SMALL, 8, 12),
    "base": ("news", BASE, 2, 4),
    "french": ("multi30k-fr", SMALL, 6, 8),
    "chinese": ("tatoeba", SMALL, 6, 8),
    "deep": ("multi30k-de", (384, 6, 1536, 4), 3, 5),
    "long": ("paragraphs", SMALL, 4, 6),
}
QUALITY = ["multi30k-de", "multi30k-fr", "tatoeba"]  # only the first was tuned on
EOLE_UPDATES = 1400


def corpus(name):
    return texts.corpus(name, ARGUMENTS.data, ARGUMENTS.work)


def job_of(name):
    text, shape, warm, timed = THROUGHPUT[name]
    return Job(corpus(text), *shape, 4096, warm, timed)


def throughput(name, threads):
    job, systems = job_of(name), [ours, eole] + [hugging_face] * (name in ("small", "base"))
    speeds, starts = ({system.NAME: [] for system in systems} for _ in range(2))
    for _ in range(ARGUMENTS.repeats):
        for system in systems:
            _, updates = system.updates(job, scratch(name, system), threads, tuned=True)
            tokens = sum(count for _, count in updates[job.warm :])
            speeds[system.NAME].append(speed_of(updates, job.warm))
            starts[system.NAME].append(updates[0][0])
            print(
                name,
                system.NAME,
                f"{speeds[system.NAME][-1]:,.0f} tokens/s, {tokens / job.timed:,.0f} an update",
                file=sys.stderr,
            )
            if system is ours:
                share = median(
                    json.loads(row)["speed/mfu"] for row in read_lines(scratch(name, ours) / "metrics.jsonl")
                )
    label = f"{name}, {PRECISION}, {threads} thread{'s' * (threads > 1)}"
    keep(
        "Real target tokens per second", label, compared(speeds, "{:,.0f}", max) | {"Share of the peak": f"{share:.0%}"}
    )
    if name in ("small", "base"):
        keep("Seconds to the end of the first update", label, compared(starts, "{:.1f}", min))


def memory(name, threads):
    job = job_of(name)
    peaks = {
        each.NAME: [each.updates(job, scratch(name, each), threads, False)[0].peak_mb]
        for each in (ours, eole, hugging_face)
    }
    keep("Peak resident memory as installed, MB", name, compared(peaks, "{:,.0f}", min))


def quality(name, seed):
    """On one core. Eole's run is kept, so trying another --minutes is quick."""
    text, work = corpus(name), ARGUMENTS.work / name
    folder, job = work / f"eole-{ARGUMENTS.recipe}-{seed}", Job(text, *SMALL, 4096, 0, EOLE_UPDATES)
    if not (folder / "seconds").exists():
        result = eole.train(job, folder, 1, seed=seed, report_every=100, **eole.RECIPES[ARGUMENTS.recipe])
        (folder / "seconds").write_text(str(result.seconds))
    budget = f"train.minutes={ARGUMENTS.minutes}"
    seconds = ours.train("small", work / f"ours-{seed}", 1, *text.files(), f"seed={seed}", budget).seconds
    theirs, row = float((folder / "seconds").read_text()), {}
    systems = {
        eole.NAME: (theirs, partial(eole.translate, text, folder / "model")),
        ours.NAME: (seconds, on_text(text, ours.translate, work / f"ours-{seed}")),
    }
    for system, (taken, translate) in systems.items():
        scores = [bleu(text, split, translate(split, 1)[0]) for split in ("valid", "test")]
        row[f"{system}: s, valid, test"] = "{:,.0f}, {:.1f}, {:.1f}".format(taken, *scores)
    keep(
        "Time to quality, beam 5",
        f"{name}, seed {seed}; {ARGUMENTS.recipe}; {budget}",
        row | {"Sooner": f"{theirs / seconds:.1f}x"},
    )


def decoding(threads):
    text, work = corpus("captions"), ARGUMENTS.work
    job, folder = Job(text, *SMALL, 2048, 0, 0), work / "decoder"
    if not (folder / "model").exists():
        ours.train_to_decode(job, folder, threads, 500)
    model = seqloom.load(folder, "cpu").model
    for form in ("hf", "ctranslate2"):
        seqloom.export(folder, work / f"decoder-{form}", form, force=True)
    systems = {
        ours.NAME: on_text(text, ours.translate, folder),
        eole.NAME: partial(
            eole.translate, text, eole.take_weights(model, job, work / "decoder-eole"), source_end=" </s>"
        ),
        "generate": on_text(text, hugging_face.translate, work, work / "decoder-hf"),
        "CTranslate2": on_text(text, hugging_face.translate, work, work / "decoder-ctranslate2"),
    }
    for split, label in (("test", "1,000 captions"), ("long", "500 pairs of captions")):
        runs = [
            {name: translate(split, threads) for name, translate in systems.items()} for _ in range(ARGUMENTS.repeats)
        ]
        row = {}
        for name, (lines, _) in runs[0].items():
            ratios = f"; {spread([each[name][1] / each[ours.NAME][1] for each in runs])}" * (name != ours.NAME)
            row[name] = f"{median(each[name][1] for each in runs):.1f} s, BLEU {bleu(text, split, lines):.1f}{ratios}"
        keep(
            "Beam-5 decoding in fp32, and how much faster seqloom is",
            f"{label}, {threads} thread{'s' * (threads > 1)}",
            row,
        )


def start():
    seconds = [run([sys.executable, "-m", "seqloom", "--help"], 1).seconds for _ in range(5)]
    keep("Start-up", "`seqloom --help`", {"Seconds": f"{median(seconds):.2f}"})


def on_text(text, translate, *arguments):
    return lambda split, threads: translate(*arguments, text.sides[split][0], threads)


def bleu(text, split, lines):
    return Bleu(list(read_lines(text.sides[split][1]))).score(lines)


def scratch(name, system):
    return ARGUMENTS.work / f"scratch-{name}-{system.NAME}"


def compared(values, form, best):
    """Each system's median, and ours over the best peer's in each repeat."""
    ratios = [mine / best(peers) for mine, *peers in zip(*values.values(), strict=True)]
    return {name: form.format(median(each)) for name, each in values.items()} | {"Ours / best peer": spread(ratios)}


def results():
    path = ARGUMENTS.work / "results.jsonl"
    tables = {}
    for title, label, row in map(json.loads, read_lines(path) if path.exists() else ()):
        tables.setdefault(title, {})[label] = row
    return tables


def keep(title, label, row):
    with (ARGUMENTS.work / "results.jsonl").open("a") as file:
        print(json.dumps([title, label, row]), file=file)


def parts():
    threads = ARGUMENTS.threads
    each = {
        name: [partial(throughput, name, count) for count in threads[: None if name in ("small", "base") else 1]]
        for name in THROUGHPUT
    }
    each["memory"] = [partial(memory, name, threads[-1]) for name in ("small", "base")]
    each["quality"] = [partial(quality, name, seed) for name in ARGUMENTS.corpora for seed in ARGUMENTS.seeds]
    return each | {"decoding": [partial(decoding, threads[-1])], "start": [start], "tables": []}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument(
        "parts", nargs="*", help=f"of {', '.join(THROUGHPUT)}, memory, quality, decoding, start, tables"
    )
    parser.add_argument("--work", type=lambda path: Path(path).absolute(), default="runs/versus")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--corpora", nargs="+", choices=QUALITY, default=QUALITY, help="those of `quality`")
    parser.add_argument("--minutes", type=float, default=2.2, help="seqloom's budget in `quality`")
    parser.add_argument("--recipe", choices=eole.RECIPES, default="cosine", help="Eole's in `quality`")
    ARGUMENTS = parser.parse_args()
    if CUDA:
        parser.error("this measures a CPU: set CUDA_VISIBLE_DEVICES= to hide the GPU, or run gpu.py")
    ARGUMENTS.work.mkdir(parents=True, exist_ok=True)
    if unknown := set(ARGUMENTS.parts) - parts().keys():
        parser.error(f"no part is named {unknown.pop()}")
    for part in ARGUMENTS.parts or parts():
        for measure in parts()[part]:
            measure()
    for title, rows in results().items():
        columns = list(dict.fromkeys(column for row in rows.values() for column in row))
        print(f"\n| {title} | {' | '.join(columns)} |\n|{'---|' * (len(columns) + 1)}")
        for label, row in rows.items():
            print(f"| {label} | {' | '.join(row.get(column, '') for column in columns)} |")
