"""Compiles the Triton kernels of two presets for a GPU, without one: python tests/compile_kernels.py [CAPABILITY]

It prints each kernel's registers and the bytes that spill from them. No kernel runs.
"""

import re
import subprocess
import sys
from tempfile import NamedTemporaryFile
from unittest.mock import Mock, patch

import torch
import triton
from stand_ins import gpu_stand_ins
from support import make_batch, random_sentences
from triton.backends.compiler import GPUTarget
from triton.runtime import JITFunction, driver

from seqloom.batch import fix_shape
from seqloom.config import load_config
from seqloom.model.kernels import setup
from seqloom.model.kernels.attention import prepare_attention
from seqloom.model.transformer import Transformer


def compiled_kernels(capability):
    found, run = [], JITFunction.run

    def compile_only(function, *arguments, **options):
        found.append(run(function, *arguments, **options | {"warmup": True}))

    driver.set_active(Mock(get_current_device=int, get_current_target=lambda: GPUTarget("cuda", capability, 32)))
    with gpu_stand_ins(), patch.object(JITFunction, "run", compile_only):
        for preset, more in (("base", ["model.ff_dropout=0.1"]), ("small", [])):
            config = load_config(preset, ["model={encoder_layers: 1, decoder_layers: 1}", *more])
            model, device = Transformer(config.model, 9001, 64), torch.device("cpu")
            setup.fuse_linears(model, torch.bfloat16)
            setup.use_triton(model, device, torch.bfloat16)
            batch = make_batch(random_sentences(8, 1), random_sentences(8, 2), fix_shape)
            with torch.autocast("cpu", torch.bfloat16):
                loss = model(prepare_attention(batch, "triton", config.model, device), 0.1).total
            loss.backward()
    return dict.fromkeys(found)


def resources(kernel):
    with NamedTemporaryFile() as file:
        file.write(kernel.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return re.search(r"REG:(\d+) STACK:(\d+)", usage).groups()


if __name__ == "__main__":
    for kernel in compiled_kernels(int(sys.argv[1]) if sys.argv[1:] else 90):
        registers, spills = resources(kernel)
        print(kernel.name, "shared", kernel.metadata.shared, "registers", registers, "spills", spills)
