"""Trains each list of arguments in turn, on ranks that start once: train_many.py RANKS PORT RUNS [--stand-ins]

The ranks are forked after the imports, which take longer than the runs. They get the variables that torchrun sets.
"""

import json
import multiprocessing
import os
import sys
from contextlib import nullcontext, redirect_stdout
from importlib import import_module
from multiprocessing.connection import wait

from stand_ins import gpu_stand_ins

import seqloom


def train_all(rank):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    with gpu_stand_ins() if "--stand-ins" in sys.argv else nullcontext():
        for arguments in json.loads(runs):
            seqloom.train(*arguments)


count, port, runs = sys.argv[1:4]
os.environ.update(WORLD_SIZE=count, LOCAL_WORLD_SIZE=count, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
import_module("seqloom.trainer.run")
if os.environ.get("CUDA_VISIBLE_DEVICES") == "":  # on a GPU, DeepSpeed's import starts CUDA, which no fork survives
    os.environ["DS_ACCELERATOR"] = "cpu"
    with redirect_stdout(sys.stderr):
        import_module("deepspeed" if "zero" in runs else "torch._dynamo")

running = [multiprocessing.get_context("fork").Process(target=train_all, args=[rank]) for rank in range(int(count))]
for process in running:
    process.start()
while running:
    ended = wait([process.sentinel for process in running])
    for process in [each for each in running if each.sentinel in ended]:
        process.join()
        running.remove(process)
        if process.exitcode:
            for other in running:
                other.kill()
            sys.exit(1)
