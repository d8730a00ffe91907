"""Where an update's time goes, by kernel: python benchmarks/by_kernel.py CONFIG [key=value ...]"""

import sys
from collections import Counter
from itertools import islice
from time import perf_counter

import torch
from torch.autograd import DeviceType

import seqloom
from seqloom.config import load_config
from seqloom.trainer.bench import LEARNING_RATE, training
from seqloom.trainer.engine.step_queue import StepQueue

GPU = torch.cuda.is_available()
WARM, TIMED, PROFILED = (200, 50, 5) if GPU else (2, 2, 2)


def milliseconds(engine, updates, count):
    began, queue = perf_counter(), StepQueue(engine)
    for step, update in enumerate(islice(updates, count), 1):
        queue.push(step, update, LEARNING_RATE, stop=False, wait=step == count)
    return 1000 * (perf_counter() - began) / count


def print_profile(engine, updates, shown=25):
    whole = milliseconds(engine, updates, TIMED)
    with torch.profiler.profile() as profile:
        milliseconds(engine, updates, PROFILED)
    spent, calls = Counter(), Counter()
    for event in profile.key_averages():
        if event.device_type == (DeviceType.CUDA if GPU else DeviceType.CPU) and not event.is_user_annotation:
            spent[event.key] += (event.self_device_time_total if GPU else event.self_cpu_time_total) / 1000 / PROFILED
            calls[event.key] += event.count / PROFILED
    print(f"An update takes {whole:.1f} ms, and its {calls.total():,.0f} kernels {spent.total():.1f} ms")
    for name, taken in spent.most_common(shown):
        print(f"{taken:8.2f} ms {calls[name]:6.0f} x  {name.replace('at::native::', '')[:150]}")


if __name__ == "__main__":
    seqloom.tune_allocator()
    with training(load_config(sys.argv[1], sys.argv[2:])) as started:
        milliseconds(*started, WARM)
        print_profile(*started)
