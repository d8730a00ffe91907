"""Eole, through `eole train` and `eole predict`."""

import os
import re
import shutil
from dataclasses import replace

import torch
import yaml
from safetensors.torch import load_file, save_file

from peers.common import CUDA, PRECISION, TUNING, python_for, run, write_lines
from seqloom.data.text import read_lines
from seqloom.data.tokenizers.subword import SPECIAL_IDS
from seqloom.model.positions import sinusoids

PAD, BOS, EOS, UNK = SPECIAL_IDS
NAME = "Eole"
REPORT = re.compile(r"Step +(\d+)/.* bsz: +\d+/ *(\d+)/")
# For quality. Its Noam rate is learning_rate / sqrt(width * step).
RECIPES = {
    "noam": {"decay_method": "noam", "learning_rate": 2e-3 * (256 * 300) ** 0.5, "warmup_steps": 300},
    "cosine": {"decay_method": "cosine", "learning_rate": 2e-3, "warmup_steps": 300},
    "uniform": {"decay_method": "cosine", "learning_rate": 3e-3, "warmup_steps": 200, "param_init_method": "uniform"},
}
NAMES = {
    r"\.layers\.": ".transformer_layers.",
    r"\.query\.": ".linear_query.",
    r"\.(key|value)\.": r".linear_\1s.",
    r"\.output\.": ".final_linear.",
    "self_attention": "self_attn",
    "cross_attention": "context_attn",
    "self_residual.input_norm": "input_layernorm",
    "cross_residual.input_norm": "precontext_layernorm",
    "feed_residual.input_norm": "post_attention_layernorm",
    "feed_forward.up": "mlp.gate_up_proj",
    "feed_forward.down": "mlp.down_proj",
    r"coder\.norm": "coder.layer_norm",
}


def program(work):
    """Its tokenizer has no build for our Python, and it accepts only an older torch."""
    python = os.environ.get("EOLE_PYTHON", "python3.12")
    return python_for(work, "eole", "eole==0.6.4", "aiohttp", python=python), "-m", "eole.bin.main"


def train(job, folder, threads, tuned=True, seed=1, report_every=1, until=None, alone_from=None, **training):
    corpus = job.corpus
    shutil.rmtree(folder, ignore_errors=True)
    write_lines(folder / "vocab", (f"{piece}\t1" for piece in corpus.pieces[4:]))
    shape = {"hidden_size": job.d_model, "heads": job.heads, "transformer_ff": job.d_ff, "layers": job.layers}
    config = {
        "seed": seed,
        "report_every": report_every,
        "src_vocab": str(folder / "vocab"),
        "src_vocab_size": len(corpus.pieces),
        "share_vocab": True,
        "data": {
            "train": {"path_src": str(corpus.cut("train", "source")), "path_tgt": str(corpus.cut("train", "target"))}
        },
        "model": shape
        | dict.fromkeys(["share_embeddings", "share_decoder_embeddings", "add_qkvbias", "add_ffnbias"], True)
        | {"architecture": "transformer", "generator_bias": False, "add_final_linear_bias": True}
        | {"embeddings": {"word_vec_size": job.d_model}},
        "training": {
            "model_path": str(folder / "model"),
            "train_steps": job.steps,
            "save_checkpoint_steps": 10**6,
            "batch_type": "tokens",
            "normalization": "tokens",
            "batch_size": job.batch_tokens,
            "bucket_size": 262_144 if CUDA else 30_000,
            "num_workers": 3 * CUDA,
            "gpu_ranks": [0] * CUDA,
            "compute_dtype": PRECISION,
            "use_amp": PRECISION == "bf16",
            "self_attn_backend": "pytorch",
            "log_attention_entropy": False,
            "optim": "adam",
            "adam_beta2": 0.98,
            "max_grad_norm": 1,
            "dropout": [0.1],
            "attention_dropout": [0.0],
            "label_smoothing": 0.1,
            "param_init_method": "xavier_uniform",
            **RECIPES["noam"],
            **training,
        },
    }
    (folder / "train.yaml").write_text(yaml.safe_dump(config))
    command = [*program(corpus.work), "train", "-config", folder / "train.yaml"]
    return run(command, threads, until, alone_from=alone_from, **TUNING if tuned else {})


def batch_size(job):
    """Its tokens count padding, the longer side, BOS and EOS. This gives about the job's real target tokens."""
    lengths = job.corpus.prepared.store.pairs.lengths
    return round(job.batch_tokens * 1.03 * (lengths.max(1) + 1).sum() / lengths[:, 1].sum())


def updates(job, folder, threads, tuned, **training):
    """The run, and each report's second and real target tokens."""
    training |= {"report_every": job.every, "until": rf"Step +{job.steps}/", "batch_size": batch_size(job)}
    result = train(job, folder, threads, tuned, alone_from=rf"Step +{job.alone_from}/", **training)
    reports = ((second, REPORT.search(line)) for second, line in result.lines)
    return result, [(second, job.every * int(found[2])) for second, found in reports if found]


def take_weights(model, job, folder):
    """A model folder that Eole wrote, with seqloom's weights and position table in place of its own."""
    train(replace(job, warm=0, timed=1), folder, 1, batch_size=256)
    ours = model.state_dict()
    for pattern, replacement in NAMES.items():
        ours = {re.sub(pattern, replacement, name): value for name, value in ours.items()}
    table = ours["embeddings.shared.weight"][[UNK, PAD, BOS, EOS, *range(4, model.vocab_size)]]
    for path in folder.glob("model/**/model.00.safetensors"):
        theirs = load_file(path)
        for name, value in theirs.items():
            if name.endswith(".pe"):
                value[:, 0] = sinusoids(torch.arange(len(value)), job.d_model)
            elif name.endswith(("embeddings.weight", "generator.weight")):
                value[: len(table)] = table
            elif not name.endswith("layer_scalar"):
                value[:] = 0 if name.endswith("linear_keys.bias") else ours[name]
        save_file({name: value.clone() for name, value in theirs.items()}, path.resolve())
    return folder / "model"


def translate(corpus, model, split, threads, batch_tokens=2048, source_end=""):
    """The translations, and the seconds that it reports for them without its start."""
    source, output = model.parent / f"{split}.in", model.parent / f"{split}.out"
    write_lines(source, (line + source_end for line in read_lines(corpus.cut(split, "source"))))
    options = {"model_path": str(model), "src": str(source), "output": str(output)}
    options |= {"beam_size": 5, "batch_type": "tokens", "batch_size": batch_tokens, "report_time": True}
    options |= {"compute_dtype": "fp32", "gpu_ranks": [0] * CUDA, "self_attn_backend": "pytorch"}
    (model.parent / "predict.yaml").write_text(yaml.safe_dump(options))
    result = run([*program(corpus.work), "predict", "-config", model.parent / "predict.yaml"], threads, **TUNING)
    times = (re.search(r"(?:Step 0 time|including all) \(s\): ([\d.]+)", line) for _, line in result.lines)
    return corpus.join(read_lines(output)), sum(float(found[1]) for found in times if found)
