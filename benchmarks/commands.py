"""Each command, and its Python twin, on an input and on one ten times as large: python benchmarks/commands.py DATA

DATA holds tatoeba-zh-en/. The text is English to Chinese, which nothing was tuned on. Times are of whole processes.
"""

import argparse
import json
import random
import shutil
import sys
from pathlib import Path

from peers.common import run, write_lines

from seqloom.data.text import read_lines

QUIET = "wandb.mode=disabled"
LINES = "lines = lambda name: open(name).read().splitlines(); "


def write_inputs(rows, work, scale):
    """More pairs than the corpus has are made by joining two."""
    folder, draw = work / f"x{scale}", random.Random(0)
    folder.mkdir(parents=True, exist_ok=True)
    pairs = [[" ".join(side) for side in zip(*draw.sample(rows, 2), strict=True)] for _ in range(30_000 * scale)]
    for name, some in (("train", pairs), ("valid", rows[:100]), ("test", rows[: 1000 * scale])):
        for side, lines in zip(("en", "zh"), zip(*some, strict=True), strict=True):
            write_lines(folder / f"{name}.{side}", lines)
    write_lines(folder / "line.en", [" ".join(source for source, _ in rows[: 300 * scale])])
    row = json.loads(next(read_lines(work / "model/metrics.jsonl")))
    write_lines(folder / "log/metrics.jsonl", (json.dumps(row | {"step": step}) for step in range(10_000 * scale)))
    return folder


def corpus_in(folder):
    sides = {"source": "en", "target": "zh"}.items()
    return [f"data.{split}.{side}={folder}/{split}.{end}" for split in ("train", "valid") for side, end in sides]


def cases(folder, model, scale):
    """By name: the command's arguments, and the Python that does the same."""
    train = ["small", *corpus_in(folder), QUIET, f"out={folder}/run"]
    source, target, line = (f"{folder}/{name}" for name in ("test.en", "test.zh", "line.en"))
    loaded = f"{LINES}seqloom.load('{model}')"
    shape = f"model={{d_model: 192, d_ff: {512 if scale == 1 else 9600}}}"

    def training(*more):
        return ["train", *train, *more], f"seqloom.train(*{[*train, *more]})"

    return {
        "`data`, 30,000 pairs": (["data", *train], None),
        "`train`, one update on those": training("train.steps=1"),
        "`train`, one update of 3M parameters": training("train.steps=1", shape, "train.batch_tokens=256"),
        "`export` of that, to `ctranslate2`": exporting(folder, "ctranslate2"),
        "`export` of that, to `hf`": exporting(folder, "hf"),
        "`bench`, 30,000 pairs": (["bench", *train, "--seconds=0"], None),
        "`doctor`, 30,000 pairs": (["doctor", *train], None),
        "`submit --dry-run`, 30,000 pairs": (["submit", *train, "--time=60", "--dry-run"], None),
        "`translate`, 1,000 lines": (["translate", model, "-i", source], f"{loaded}.translate(lines('{source}'))"),
        "`translate`, a line of 300 sentences": (
            ["translate", model, "-i", line],
            f"{loaded}.translate(lines('{line}'))",
        ),
        "`predict`, 1,000 lines": (["predict", model, "-i", source], f"{loaded}.predict(lines('{source}'))"),
        "`evaluate`, 1,000 lines": (
            ["evaluate", model, "--source", source, "--reference", target],
            f"{loaded}.evaluate('{source}', '{target}')",
        ),
        "`score`, 1,000 lines": (
            ["score", model, "--source", source, "--target", target],
            f"{loaded}.score(lines('{source}'), lines('{target}'))",
        ),
        "`plot curves`, 10,000 rows": (["plot", "curves", folder / "log", "-o", folder / "curves.png"], None),
    }


def exporting(folder, form):
    arguments = str(folder / "run"), str(folder / form)
    return ["export", *arguments, f"--format={form}", "--force"], f"seqloom.export(*{arguments}, '{form}', force=True)"


def measure(folder, name, command):
    if not name.startswith("`export`"):
        shutil.rmtree(folder / "run", ignore_errors=True)
    return f"{run([sys.executable, *command], ARGUMENTS.threads).seconds:.1f}"


def main():
    work, model = ARGUMENTS.work, ARGUMENTS.work / "model"
    table = ARGUMENTS.data / "tatoeba-zh-en/cmn.txt"
    rows = [line.split("\t")[:2] for line in read_lines(table)]
    random.Random(0).shuffle(rows)
    recipe = f"data.train={{path: {table}, source: 0, target: 1}}", "train.steps=250", f"out={model}", QUIET
    run([sys.executable, "-m", "seqloom", "train", "small", *recipe], ARGUMENTS.threads)
    folders = {scale: write_inputs(rows, work, scale) for scale in (1, 10)}
    print("| Seconds | Command | At 10x | Python | At 10x |\n|---|---|---|---|---|")
    for name in cases(work, model, 1):
        if not ARGUMENTS.only or any(word in name for word in ARGUMENTS.only):
            found = [[], []]
            for scale, folder in folders.items():
                arguments, python = cases(folder, model, scale)[name]
                found[0].append(measure(folder, name, ["-m", "seqloom", *arguments]))
                found[1].append(measure(folder, name, ["-c", f"import seqloom; {python}"]) if python else "")
            print(f"| {name} | {' | '.join([*found[0], *found[1]])} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("only", nargs="*", help="words that a row's name has")
    parser.add_argument("--work", type=lambda path: Path(path).absolute(), default="runs/commands")
    parser.add_argument("--threads", type=int, default=1)
    ARGUMENTS = parser.parse_args()
    main()
