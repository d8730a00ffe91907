"""The GPU's tests, benchmark and profile, in one report: python benchmarks/gpu.py [--data DATA] [PART ...]

It installs nothing and needs no network. DATA holds news-en-de/ and multi30k/; without it, only `trial`, `tests`,
`bench` and `profile` run. The report is rewritten after each measurement, and names whatever failed, was skipped or
was not reached in time. Most measurements start up side by side, and each is timed while the others are paused.
Without a GPU this is a rehearsal, on the CPU and at toy sizes.
"""

import argparse
import json
import os
import platform
import sys
import time
from collections.abc import Callable
from concurrent.futures import FIRST_COMPLETED, ThreadPoolExecutor, wait
from dataclasses import dataclass, replace
from functools import partial
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from tempfile import mkdtemp

BEGAN, ROOT = time.perf_counter(), Path(__file__).absolute().parents[1]
sys.path.append(str(ROOT))  # so that a bare clone will do

import torch  # noqa: E402
from peers import eole, hugging_face, ours, texts  # noqa: E402
from peers.common import BASE, BIG, CUDA, Failed, Job, Limits, run, speed_of  # noqa: E402

THREADS = 4 if CUDA else 1
PIECES, TOY = 32_000 if CUDA else 2000, (32, 2, 64, 1)
TRIAL = "hardware.trial=true"  # a GPU's default
EAGER = "hardware.trial=false"
# The model, the tokens in an update, the updates that are not timed and that are, and the targets.
JOBS = {
    "base": (BASE, 25_000, 40, 60, "2x; 900,000 tokens/s; half the memory"),
    "base-4k": (BASE, 4096, 200, 100, "3x"),
    "big": (BIG, 25_000, 40, 40, "2x; 350,000 tokens/s; half the memory"),
}
OURS = {
    "seqloom": [TRIAL],
    "seqloom, compiled": [EAGER, "hardware.compile=true"],
    "seqloom, eager": [EAGER],
    "fp32": [EAGER, "hardware.precision=fp32"],
}
PEERS = {
    "Eole": ("eole", eole.updates),
    "Seq2SeqTrainer": ("transformers", hugging_face.updates),
    "Seq2SeqTrainer, compiled": ("transformers", partial(hugging_face.updates, compiled=True)),
    "Eole, compiled": ("eole", partial(eole.updates, torch_compile=True)),
    "Eole, pure bf16": ("optimi", partial(eole.updates, use_amp=False)),
}
# The GB that seqloom and a peer are expected to take. They decide only what starts side by side.
EXPECTED_GB = {"base": (14, 34), "base-4k": (5, 10), "big": (24, 56)}
CARD_GB = torch.cuda.get_device_properties(0).total_memory / 2**30 if CUDA else 80
MOST_AT_ONCE = 6 if CUDA else 2
sections, measured = {}, {}  # by title: text; by job and system: tokens per second, MB and seconds


@dataclass(frozen=True)
class Measurement:
    take: Callable[[], object]  # gives a section's text, or a row of a speed table
    gb: float = CARD_GB  # the whole card is for one that must run alone


class Skipped(Exception):
    pass


def needs(module):
    if not find_spec(module):
        raise Skipped(f"{module} is not installed")


def corpus(name):
    if not ARGUMENTS.data:
        raise Skipped("it needs --data")
    return texts.corpus(name, ARGUMENTS.data, ARGUMENTS.work, PIECES)


def job_of(name):
    shape, *sizes, _ = JOBS[name]
    return Job(corpus("news"), *shape, *sizes, 20) if CUDA else Job(corpus("news"), *TOY, 512, 2, 4, 2)


def updates(system, job, folder):
    if system in OURS:
        return ours.updates(job, folder, THREADS, True, *OURS[system])
    needs(PEERS[system][0])
    return PEERS[system][1](job, folder, THREADS, True)


def trial(name="base"):
    """Its results are cached, so the timed runs of this job go straight to training."""
    if ARGUMENTS.data:
        command = ["train", "base", f"out={mkdtemp(dir=ARGUMENTS.work)}", *ours.settings(job_of(name)), TRIAL]
    else:
        command = ["bench", *on_random_tokens()]
    result = run([sys.executable, "-m", "seqloom", *command], THREADS, until="^Ranks: ")
    return "Trial on" + result.text().partition("Trial on")[2] + f"It took {result.seconds:.0f} s."


def tests():
    workers = ["-n", "8"] if CUDA and find_spec("xdist") else []
    files = [ROOT / "tests/test_cuda.py", ROOT / "tests/test_triton.py"]
    command = [sys.executable, "-m", "pytest", *files, "-m", "cuda", "-rsf", "--tb=short", "-q", "--show-capture=no"]
    return run([*command, *workers], 1, shown=0, TORCH_COMPILE_DISABLE="0").text()


def throughput(name, system):
    job = job_of(name)
    if system == "seqloom" and CUDA:  # its updates are short, and it captures a graph for each shape that it meets
        job = replace(job, warm=3 * job.warm, timed=3 * job.timed)
    result, reports = updates(system, job, Path(mkdtemp(dir=ARGUMENTS.work)))
    return speed_of(reports, job.warm // job.every), result.peak_mb, result.seconds


def on_random_tokens():
    shape = zip(("d_model", "heads", "d_ff", "encoder_layers", "decoder_layers"), (*TOY, 1), strict=True)
    toy = [f"model={json.dumps(dict(shape))}", "train.batch_tokens=512"]
    return ["base", f"data.vocab_size={PIECES}", *toy * (not CUDA), TRIAL]


def bench():
    return run([sys.executable, "-m", "seqloom", "bench", *on_random_tokens(), "--seconds=2"], THREADS).text()


def profile():
    settings = ["base", *ours.settings(job_of("base")), TRIAL] if ARGUMENTS.data else on_random_tokens()
    return run([sys.executable, Path(__file__).with_name("by_kernel.py"), *settings], THREADS).text(26)


def quality():
    text, folder, lines = corpus("multi30k-de"), ARGUMENTS.work / "small", []
    source, reference = text.sides["test"]
    runs = dict.fromkeys(("cold cache", "warm cache (38 in 30 s)"), (TRIAL, f"train.steps={1500 if CUDA else 4}"))
    runs["all its updates (the CPU's BLEU is 40.3)"] = TRIAL, f"train.steps={4000 if CUDA else 4}"
    variables = "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR", "XDG_CACHE_HOME"
    cache = dict.fromkeys(variables, mkdtemp(dir=ARGUMENTS.work))
    for name, settings in runs.items():
        training = ours.train("small", folder, THREADS, *text.files(), "wandb.mode=disabled", *settings, **cache)
        evaluate = [sys.executable, "-m", "seqloom", "evaluate", folder, "--source", source, "--reference", reference]
        bleu = json.loads(run([*evaluate, "--json", f"--beam={5 if CUDA else 1}"], THREADS).text(1))["bleu"]
        lines.append(f"{name}: {training.seconds:.0f} s, BLEU {bleu:.1f} on test2016")
        timeline = [f"  {second:5.1f} s  {line.strip()}" for second, line in training.lines if "  loss " not in line]
        lines += [*timeline, "  " + [line for _, line in training.lines if "  loss " in line][-1].strip()]
    return "\n".join(lines)


def decoding():
    """The model has trained on the text, which tells nothing of quality, and gives translations of real lengths."""
    needs("transformers")
    job, folder, export = job_of("base"), ARGUMENTS.work / "decoder", ARGUMENTS.work / "decoder-hf"
    source, beam = job.corpus.sides["test"][0], 5
    if not CUDA:
        (source := ARGUMENTS.work / "few.txt").write_text("A few words.\n" * 10)
    ours.train_to_decode(job, folder, THREADS, 400 if CUDA else 4)
    run([sys.executable, "-m", "seqloom", "export", folder, export, "--format=hf", "--force"], THREADS)
    (mine, seconds), (theirs, others) = (
        ours.translate(folder, source, THREADS, beam),
        hugging_face.translate(ARGUMENTS.work, export, source, THREADS, beam, 16_384 if CUDA else 1024),
    )
    same = sum(map(str.__eq__, mine, theirs)) / len(mine)
    return f"seqloom {seconds:.1f} s, generate {others:.1f} s: {others / seconds:.2f}x (target 5x); {same:.0%} the same"


def parts():
    """Each with its measurements, the most telling first."""
    first = "seqloom", "seqloom, eager", "Eole", "Seq2SeqTrainer"
    compiled = [system for system in PEERS if system not in first]

    def runs(names, systems):
        return {
            f"{name}: {system}": Measurement(
                partial(throughput, name, system), EXPECTED_GB[name][system in PEERS or system == "fp32"]
            )
            for name in names
            for system in systems
        }

    each = {"trial": {"trial": Measurement(trial)}, "tests": {"tests": Measurement(tests, CARD_GB / 2)}}
    each |= {"profile": {"profile": Measurement(profile)}}
    each |= {name: {f"{name}: trial": Measurement(partial(trial, name))} | runs([name], first) for name in JOBS}
    each |= {"compiled": runs(JOBS, compiled), "modes": runs(["base"], ["fp32", "seqloom, compiled"])}
    return each | {take.__name__: {take.__name__: Measurement(take)} for take in (quality, decoding, bench)}


def choices():
    """The parts, and each measurement by its own title."""
    return {title: {title: each} for part in parts().values() for title, each in part.items()} | parts()


def speed_tables():
    for name, found in measured.items():
        yield f"\n## {name}\n\n| System | Target tokens/s | Peak MB | Seconds |\n|---|---|---|---|"
        yield from ("| {} | {:,.0f} | {:,.0f} | {:.0f} |".format(system, *row) for system, row in found.items())
        ranked = [(row, system) for system, row in found.items() if system != "fp32"]
        mine, peers = ([each for each in ranked if each[1] in some] for some in (OURS, PEERS))
        if mine and peers:
            ((speed, memory, _), mode), ((theirs, held, _), peer) = max(mine), max(peers)
            yield f"\n{mode} over {peer}: {speed / theirs:.2f}x, and {memory / held:.2f}x its memory."
            yield f"Targets: {JOBS[name][-1]}. Peers not measured: {'; '.join(PEERS.keys() - found) or 'none'}."
        if {"fp32", "seqloom, eager"} <= found.keys():
            speed, memory, _ = (a / b for a, b in zip(found["seqloom, eager"], found["fp32"], strict=True))
            yield f"\nbf16 against fp32, both eager: speed {speed - 1:+.0%} (+81%), memory {memory - 1:+.0%} (-43%)."


def write_report(left):
    found = {each.name: each.version for each in metadata.distributions()}
    names = "torch", "triton", "accelerate", "deepspeed", "transformers", "eole"
    versions = ", ".join(f"{name} {found.get(name, 'missing')}" for name in names)
    title = torch.cuda.get_device_name() if CUDA else "A rehearsal on the CPU, which tells nothing of a GPU"
    lines = [f"# {title}\n\nPython {platform.python_version()}, {versions}. {time.perf_counter() - BEGAN:.0f} s."]
    lines += [f"\nNot reached: {'; '.join(left)}."] * bool(left)
    lines += [f"\n## The start-up trial\n\n{sections['trial']}"] if "trial" in sections else []
    lines += speed_tables()
    lines += [f"\n## {title}\n\n````\n{text.strip()}\n````" for title, text in sections.items() if title != "trial"]
    ARGUMENTS.report.write_text("\n".join(lines) + "\n", encoding="utf-8")


def keep(title, future):
    """Returns whether it failed before the time ran out."""
    try:
        found = future.result()
    except Skipped as reason:
        sections["Skipped"] = f"{sections.get('Skipped', '')}{title}: {reason}\n"
    except Failed as error:
        sections[f"{title}: FAILED"] = str(error)
        return time.perf_counter() < Limits.deadline
    else:
        if isinstance(found, str):
            sections[title] = found
        else:
            name, _, system = title.partition(": ")
            measured.setdefault(name, {})[system] = found
    return False


def main():
    asked = [pair for part in ARGUMENTS.parts or parts() for pair in choices()[part].items()]
    left = dict(sorted(asked, key=lambda pair: not pair[0].endswith("trial")))  # each trial needs the whole card
    running, failed = {}, False
    if ARGUMENTS.data:
        corpus("news")  # before several threads ask for it
    with ThreadPoolExecutor(MOST_AT_ONCE) as pool:
        while running or (left and time.perf_counter() < Limits.deadline):
            for title, each in list(left.items()):
                fits = sum(gb for _, gb in running.values()) + each.gb <= CARD_GB and len(running) < MOST_AT_ONCE
                if (running and not fits) or time.perf_counter() >= Limits.deadline:
                    break
                print(title, file=sys.stderr, flush=True)
                running[pool.submit(left.pop(title).take)] = title, each.gb
            for future in wait(running, return_when=FIRST_COMPLETED).done:
                failed |= keep(running.pop(future)[0], future)
            write_report(left)
    print(ARGUMENTS.report)
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(parts())}; or one row, as 'base: Eole'")
    parser.add_argument("--data", type=lambda path: Path(path).absolute())
    parser.add_argument("--report", type=Path, default="runs/gpu/report.md")
    parser.add_argument("--work", type=lambda path: Path(path).absolute(), default="runs/gpu")
    parser.add_argument("--minutes", type=float, default=8, help="by which it has ended")
    ARGUMENTS = parser.parse_args()
    if unknown := set(ARGUMENTS.parts) - choices().keys():
        parser.error(f"no part is named {unknown.pop()}")
    for folder in (ARGUMENTS.work, ARGUMENTS.report.parent):
        folder.mkdir(parents=True, exist_ok=True)
    Limits.deadline, Limits.may_install = BEGAN + 60 * ARGUMENTS.minutes - 10, False
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    os.environ |= {"HF_HUB_OFFLINE": "1", "TORCH_COMPILE_DISABLE": str(int(not CUDA))}
    os.environ["XDG_CACHE_HOME"] = str(ARGUMENTS.work / "cache")  # for the trial's results
    sys.exit(main())
