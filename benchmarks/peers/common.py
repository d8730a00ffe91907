"""Jobs, environments and timed processes."""

import os
import re
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from statistics import median

import torch

from seqloom.config import ModelConfig, load_config
from seqloom.data.prepare import prepare
from seqloom.data.survey import survey
from seqloom.data.text import read_lines
from seqloom.tasks.base import task_of
from seqloom.trainer.engine.hardware import bf16_is_faster

CUDA = torch.cuda.is_available()
# For all systems alike. A processor without bf16 instructions is many times slower in it.
PRECISION = "bf16" if bf16_is_faster(torch.device("cuda" if CUDA else "cpu"), ModelConfig()) else "fp32"
# For the peers. glibc would hand large blocks back at every step; seqloom sets this itself.
TUNING = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
TUNING["TORCH_CUDNN_SDPA_DEPRIORITIZED"] = "1"  # cuDNN's attention would build a plan for each new shape of batch
SMALL, BASE, BIG = (256, 4, 1024, 3), (512, 8, 2048, 6), (1024, 16, 4096, 6)  # as `Job` takes them


class Limits:
    deadline = None  # on `perf_counter`, after which any process is ended
    may_install = True  # or else the peers must be importable here


class Failed(SystemExit):
    pass


@dataclass
class Corpus:
    """One tokenizer serves all systems. The peers get text that is cut already, which is their fastest way."""

    name: str
    sides: dict  # train, valid and test: each a source and a target path
    vocab_size: int
    work: Path

    def __post_init__(self):
        self.folder = self.work / self.name
        config = load_config("small", self.overrides())
        self.prepared = prepare(survey(config.data, config.cache, task_of(config)), config.data, config.cache)
        self.tokenizer = self.prepared.vocabulary.target
        self.pieces = self.tokenizer.tokens_of(range(len(self.tokenizer)))
        for split, paths in self.sides.items():
            for side, path in zip(("source", "target"), paths, strict=True):
                cut = self.tokenizer.encode(list(read_lines(path)), eos=False)
                write_lines(self.cut(split, side), (" ".join(self.tokenizer.tokens_of(ids)) for ids in cut))

    def files(self):
        splits = {split: zip(("source", "target"), self.sides[split], strict=True) for split in ("train", "valid")}
        return [f"data.{split}.{side}={path}" for split, sides in splits.items() for side, path in sides]

    def overrides(self):
        return [*self.files(), f"data.vocab_size={self.vocab_size}", f"data.cache={self.folder / 'cache'}"]

    def cut(self, split, side):
        return self.folder / f"{split}.{side}"

    def join(self, lines):
        return [self.tokenizer.decode([self.tokenizer.id_of(piece) for piece in line.split()]) for line in lines]


@dataclass(frozen=True)
class Job:
    """A model with sinusoids, ReLU, biases and tied embeddings, trained with Adam in `PRECISION`.

    Dropout is 0.1, inside the feed-forward block too, as Eole cannot leave that out. Norms come before the
    sublayers in Eole and seqloom, and after them in Marian, which is the same work.
    """

    corpus: Corpus
    d_model: int
    heads: int
    d_ff: int
    layers: int
    batch_tokens: int
    warm: int  # updates that are not timed
    timed: int
    every: int = 1  # updates to a report, which waits for a GPU

    @property
    def steps(self):
        return self.warm + self.timed

    @property
    def alone_from(self):
        """The report before the last one that is not timed."""
        return self.warm - self.every


@dataclass
class Run:
    lines: list = field(default_factory=list)  # of both outputs, each with the second at which it came
    seconds: float = 0
    peak_mb: float = 0  # resident, or with a GPU what it has in use

    def text(self, last=0):
        return "".join(line for _, line in self.lines[-last:])


class Turns:
    """Lets processes start up and compile side by side, and be timed alone: all the others are paused meanwhile."""

    def __init__(self):
        self.lock = threading.RLock()
        self.running = set()

    @contextmanager
    def sharing(self, start):
        """Yields the process that `start` makes, once no other has the machine to itself."""
        with self.lock:
            self.running.add(process := start())
        try:
            with process:
                yield process
        finally:
            self.running.discard(process)

    @contextmanager
    def alone(self, process=None):
        self.running.discard(process)
        _signal([process] if process else [], signal.SIGSTOP)
        with self.lock:
            others = list(self.running)
            _signal(others, signal.SIGSTOP)
            self.running.difference_update(others)
            time.sleep(0.3 if others else 0)  # for the kernels that they have queued
            _signal([process] if process else [], signal.SIGCONT)
            try:
                yield
            finally:
                self.running.update(others)
                _signal(others, signal.SIGCONT)


TURNS = Turns()


def run(command, threads, until=None, shown=30, alone_from=None, **variables):
    """On the first `threads` cores that this process may use, up to a line that matches `until`.

    From a line that matches `alone_from` on, no other process that was started here runs.
    """
    cores = sorted(os.sched_getaffinity(0))[: None if CUDA else threads]
    environment = os.environ | {"OMP_NUM_THREADS": str(threads), "PYTHONUNBUFFERED": "1"} | variables
    pinned = ["taskset", "-c", ",".join(map(str, cores)), *map(str, command)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    start = partial(subprocess.Popen, pinned, env=environment, text=True, start_new_session=True, **pipes)
    result, ended = Run(), False
    with TURNS.sharing(start) as process, ExitStack() as turn:
        began = time.perf_counter()
        timer = threading.Timer(Limits.deadline - began if Limits.deadline else 10**6, _end, [process])
        timer.start()
        try:
            for line in process.stdout:
                result.lines.append((time.perf_counter() - began, line))
                result.peak_mb = max(result.peak_mb, _gpu_mb(process) if CUDA else _resident_mb(process))
                if alone_from and re.search(alone_from, line):
                    turn.enter_context(TURNS.alone(process))
                    alone_from = None
                if ended := until and re.search(until, line):
                    break
            else:
                process.wait()
        finally:
            timer.cancel()
            _end(process)
            process.wait()
        result.seconds = time.perf_counter() - began
    if process.returncode and not ended:
        late = Limits.deadline and time.perf_counter() >= Limits.deadline
        raise Failed(f"{' '.join(pinned)} {'ran out of time' if late else 'failed'}:\n{result.text(shown)}")
    return result


def _end(process):
    _signal([process], signal.SIGKILL)


def _signal(processes, number):
    """With their workers."""
    for process in processes:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, number)


def _resident_mb(process):
    """Not `ru_maxrss`, which a child inherits from this process."""
    found = re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) / 1024 if found else 0


def _gpu_mb(process):
    """What `nvidia-smi` shows for it."""
    import pynvml

    pynvml.nvmlInit()
    cards = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
    users = [each for card in cards for each in pynvml.nvmlDeviceGetComputeRunningProcesses(card)]
    return sum(each.usedGpuMemory or 0 for each in users if each.pid == process.pid) / 2**20


def python_for(work, name, *packages, python=None):
    """That of an environment of its own. It has our Python and torch, unless another `python` is named."""
    if not Limits.may_install:
        return sys.executable
    folder = work / f"env-{name}"
    if not (folder / "installed").exists():
        subprocess.run([python or sys.executable, "-m", "venv", folder], check=True)
        wanted = packages if python else [*packages, f"torch=={torch.__version__.partition('+')[0]}"]
        subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *wanted], check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


def speed_of(updates, warm):
    """Tokens per second, after the first `warm` of these reports of (second, tokens)."""
    return sum(count for _, count in updates[warm:]) / (updates[-1][0] - updates[warm - 1][0])


def spread(ratios):
    return f"{median(ratios):.2f}x" + f" ({min(ratios):.2f} to {max(ratios):.2f})" * (len(ratios) > 1)


def write_lines(path, lines):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{line}\n" for line in lines), encoding="utf-8")
