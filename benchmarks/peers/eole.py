"""Eole, through `eole train` and `eole predict`."""

import re
import shutil

import yaml

from peers.common import ALLOCATOR, CUDA, environment, run, write_lines

NAME = "Eole"
REPORT = re.compile(r"Step +(\d+)/.* bsz: +\d+/ *(\d+)/")
PADDING = 1.125  # its batch size counts padding, and the longer side
# For quality. Its Noam rate is learning_rate / sqrt(width * step).
RECIPES = {
    "noam": {"decay_method": "noam", "learning_rate": 2e-3 * (256 * 300) ** 0.5, "warmup_steps": 300},
    "cosine": {"decay_method": "cosine", "learning_rate": 2e-3, "warmup_steps": 300},
}


def program(work):
    return environment(work, "eole", "eole==0.6.4", "aiohttp") / "eole"


def train(job, folder, threads, tuned=True, seed=1, report_every=1, **training):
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
        | {"architecture": "transformer", "generator_bias": False}
        | {"embeddings": {"word_vec_size": job.d_model}},
        "training": {
            "model_path": str(folder / "model"),
            "train_steps": job.steps,
            "save_checkpoint_steps": 10**6,
            "batch_type": "tokens",
            "normalization": "tokens",
            "batch_size": round(job.batch_tokens * PADDING),
            "bucket_size": 30_000,
            "num_workers": 2 * CUDA,
            "gpu_ranks": [0] * CUDA,
            "compute_dtype": "bf16",
            "use_amp": True,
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
    return run([program(corpus.work), "train", "-config", folder / "train.yaml"], threads, **ALLOCATOR if tuned else {})


def updates(job, folder, threads, tuned):
    """The run, and the second and the real target tokens of each update."""
    result = train(job, folder, threads, tuned)
    return result, [(second, int(found[2])) for second, line in result.lines if (found := REPORT.search(line))]


def translate(corpus, model, split, threads, batch_tokens=2048, dtype="fp32"):
    """The translations, and the seconds that it reports for them without its start."""
    output = model.parent / f"{split}.out"
    options = {"model_path": str(model), "src": str(corpus.cut(split, "source")), "output": str(output)}
    options |= {"beam_size": 5, "batch_type": "tokens", "batch_size": batch_tokens, "report_time": True}
    options |= {"compute_dtype": dtype, "gpu_ranks": [0] * CUDA, "self_attn_backend": "pytorch"}
    (model.parent / "predict.yaml").write_text(yaml.safe_dump(options))
    result = run([program(corpus.work), "predict", "-config", model.parent / "predict.yaml"], threads, **ALLOCATOR)
    seconds = sum(
        float(found[1])
        for _, line in result.lines
        if (found := re.search(r"Total prediction time \(s\): ([\d.]+)", line))
    )
    return corpus.join(output.read_text(encoding="utf-8").split("\n")[:-1]), seconds
