"""transformers' Seq2SeqTrainer and `generate`, and CTranslate2, each through hugging_face_worker.py."""

import json
import re
from pathlib import Path

from safetensors.torch import save_file

from peers.common import ALLOCATOR, environment, position_table, renamed, run, write_lines

NAME = "Seq2SeqTrainer"
WORKER = Path(__file__).with_name("hugging_face_worker.py")
NAMES = {
    "^": "model.",
    r"\.(q|k|v)(uery|ey|alue)\.": r".\1_proj.",
    r"\.output\.": ".out_proj.",
    "self_attention": "self_attn",
    "cross_attention": "encoder_attn",
    "self_residual.input_norm": "self_attn_layer_norm",
    "cross_residual.input_norm": "encoder_attn_layer_norm",
    "feed_residual.input_norm": "final_layer_norm",
    "feed_forward.up": "fc1",
    "feed_forward.down": "fc2",
    r"coder\.norm": "coder.layer_norm",
    r"embeddings\.shared": "shared",
}


def work(task, corpus, folder, threads, until=None, tuned=True, **options):
    python = environment(corpus.work, "transformers", "transformers", "accelerate", "ctranslate2") / "python"
    write_lines(folder / "vocab", corpus.pieces)
    # -P, or the modules beside the worker could shadow the libraries.
    return run([python, "-P", WORKER, task, folder, json.dumps(options)], threads, until, **ALLOCATOR if tuned else {})


def shape(job):
    sides = {"layers": job.layers, "attention_heads": job.heads, "ffn_dim": job.d_ff}
    each = {f"{side}_{key}": value for side in ("encoder", "decoder") for key, value in sides.items()}
    return {"vocab_size": len(job.corpus.pieces), "d_model": job.d_model, **each}


def updates(job, folder, threads, tuned):
    """The run, and the second and the real target tokens of each update."""
    files = [str(job.corpus.cut("train", side)) for side in ("source", "target")]
    options = {"shape": shape(job), "files": files, "batch_tokens": job.batch_tokens}
    result = work("train", job.corpus, folder, threads, f"^update {job.steps} ", tuned, **options)
    return result, [
        (second, int(found[1])) for second, line in result.lines if (found := re.match(r"update \d+ (\d+)", line))
    ]


def take_weights(model, job, folder):
    """As Pegasus, which is Marian with the norms first."""
    folder.mkdir(parents=True, exist_ok=True)
    tables = {f"model.{side}.embed_positions.weight": position_table(model, 1024) for side in ("encoder", "decoder")}
    save_file(renamed(model, NAMES) | tables, folder / "ours.safetensors")
    work("convert", job.corpus, folder, 1, shape=shape(job))
    return folder


def translate(corpus, model, split, threads, task="generate"):
    """The translations and their seconds. `task` may be `ctranslate2`."""
    lines, seconds = json.loads(
        work(task, corpus, model, threads, source=str(corpus.cut(split, "source"))).lines[-1][1]
    )
    return corpus.join(lines), seconds
