"""transformers' Trainer and `generate`, and CTranslate2, each through a worker in their own environment."""

import json
import re
from pathlib import Path
from threading import get_ident

import numpy as np
import torch

from peers.common import CUDA, PRECISION, TUNING, python_for, run
from seqloom.data.tokenizers.subword import SPECIAL_IDS

PAD, BOS, EOS, _ = SPECIAL_IDS
NAME = "Seq2SeqTrainer"


def work(folder, worker, *arguments, threads, until=None, alone_from=None, tuned=True):
    packages = "transformers", "accelerate", "ctranslate2", "sentencepiece"
    python, script = python_for(folder, "transformers", *packages), Path(__file__).with_name(worker)
    # -P, or the modules beside the worker could shadow the libraries.
    return run([python, "-P", script, *arguments], threads, until, alone_from=alone_from, **TUNING if tuned else {})


def train(folder, steps, threads, tuned=True, alone_from=None, **job):
    """The run, and each report's second and real target tokens."""
    (path := folder / f"scratch-trainer-{get_ident()}" / "job.pt").parent.mkdir(parents=True, exist_ok=True)
    torch.save({"bf16": PRECISION == "bf16", "smoothing": 0.1} | job, path)
    lines = {"until": f"^update {steps} ", "alone_from": f"^update {alone_from} "}
    result = work(folder, "trainer_worker.py", path, threads=threads, tuned=tuned, **lines)
    found = ((second, re.match(r"update \d+ (\d+)", line)) for second, line in result.lines)
    return result, [(second, int(each[1])) for second, each in found if each]


def id_lists(pairs):
    ids = [part.tolist() for part in np.split(pairs.tokens.astype(int), np.cumsum(pairs.lengths)[:-1])]
    return list(zip(ids[::2], ids[1::2], strict=True))


def translation_job(pairs, batch_tokens, first=0):
    """`first` is our id of its first token."""
    examples = [
        {"input_ids": a, "attention_mask": [1] * len(a), "decoder_input_ids": [BOS - first, *b[:-1]], "labels": b}
        for a, b in (([each - first for each in side] for side in pair) for pair in id_lists(pairs))
    ]
    return {"examples": examples, "batch_size": round(batch_tokens / pairs.lengths[:, 1].mean())}


def updates(job, folder, threads, tuned, compiled=False):
    sides = {"layers": job.layers, "attention_heads": job.heads, "ffn_dim": job.d_ff}
    settings = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()}
    settings |= {"vocab_size": len(job.corpus.pieces), "d_model": job.d_model, "activation_function": "relu"}
    settings |= {"pad_token_id": PAD, "eos_token_id": EOS, "decoder_start_token_id": BOS, "scale_embedding": True}
    settings |= {"dropout": 0.1, "activation_dropout": 0.1}
    passes = 2 if CUDA and job.batch_tokens > 10_000 else 1  # its batch of the longest sentences must fit
    data = translation_job(job.corpus.prepared.store.pairs, job.batch_tokens / passes)
    data |= {"every": job.every, "gradient_accumulation_steps": passes, "torch_compile": compiled}
    data |= {"alone_from": job.alone_from}
    return train(job.corpus.work, job.steps, threads, tuned, kind="MarianMTModel", settings=settings, **data)


def translate(folder, export, source, threads, beam=5, batch_tokens=1024):
    """The translations and their seconds, tokenizing included, by the library that `export` is for."""
    arguments = export, source, beam, batch_tokens
    return json.loads(work(folder, "decoding_worker.py", *arguments, threads=threads, alone_from="^ready").text(1))
