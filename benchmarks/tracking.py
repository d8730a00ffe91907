"""What tracking costs: python benchmarks/tracking.py CONFIG [key=value ...]

Two runs of the same command differ by more than 1%, so this adds up the processor time of every part of tracking
in one real run instead, as if training had to give up all of it.
"""

import sys
from collections import Counter
from time import perf_counter, thread_time

import psutil

import seqloom
from seqloom.tracking.wandb import session
from seqloom.tracking.wandb.artifacts import Uploader
from seqloom.tracking.wandb.sink import WandbSink
from seqloom.trainer.loop import Trainer
from seqloom.trainer.meters import Meters

TARGET = 0.01
during, once = Counter(), Counter()
training = {}


def count(owner, *names):
    for name in names:

        def wrapper(*arguments, _name=name, _original=getattr(owner, name), **options):  # noqa: B008
            began, spent = thread_time(), during if training.keys() == {"began"} else once
            try:
                return _original(*arguments, **options)
            finally:
                spent[_name] += thread_time() - began

        setattr(owner, name, wrapper)


def client_seconds():
    return sum(sum(child.cpu_times()[:2]) for child in psutil.Process().children(recursive=True))


def watch_loop():
    """Up to the last validation: what follows it comes once, however long the run."""
    loop, validate = Trainer._loop, Trainer._validate

    def timed_loop(*arguments):
        once["the client's processes"], training["began"] = client_seconds(), perf_counter()
        return loop(*arguments)

    def timed_validation(trainer, step):
        if step == trainer.plan.config.train.steps:
            training["ended"] = perf_counter()
            during["the client's processes"] = client_seconds() - once["the client's processes"]
        return validate(trainer, step)

    Trainer._loop, Trainer._validate = timed_loop, timed_validation


if __name__ == "__main__":
    count(session, "start")
    count(Meters, "read")
    count(WandbSink, "log_samples", "_log", "_add_table", "_add_picture", "checkpoint_saved")
    count(Uploader, "_send")
    watch_loop()
    seqloom.tune_allocator()
    seqloom.train(*sys.argv[1:])
    seconds = training["ended"] - training["began"]
    for title, spent in ((f"In {seconds:.0f} s of training", during), ("At the start and the end", once)):
        print(f"{title}: {spent.total():.2f} s ({', '.join(f'{name} {each:.2f}' for name, each in spent.items())})")
    print(f"Tracking costs {during.total() / seconds:.2%} of the throughput; the target is {TARGET:.0%}")
    sys.exit(0 if during.total() / seconds < TARGET else 1)
