"""The other tasks beside a baseline and transformers' Trainer: python benchmarks/tasks.py DATA quality|speed [TASK …]

DATA holds banking77/, ud-english-ewt/ and multi30k/. The baselines and the digits need scikit-learn.
"""

import argparse
import math
from collections import Counter, defaultdict
from pathlib import Path
from statistics import median

import numpy as np
from peers import hugging_face, ours
from peers.common import speed_of, spread
from PIL import Image

import seqloom
from seqloom.config import load_config
from seqloom.config.data import Table
from seqloom.data.tokenizers.subword import SPECIAL_IDS
from seqloom.metrics import format_scores
from seqloom.tasks import find_task
from seqloom.trainer.plan.experiment import prepare_experiment

_, BOS, EOS, _ = SPECIAL_IDS
PRESETS = {"classify": "classify", "tag": "tag", "lm": "lm", "image": "vit"}


def files(task):
    """To train and to test on."""
    if task == "image":
        return digits(ARGUMENTS.work / "digits")
    pattern, *splits = {
        "classify": ("banking77/{}.csv", "train", "test"),
        "tag": ("ud-english-ewt/en_ewt-ud-{}.conllu", "dev", "test"),
        "lm": ("multi30k/{}.en", "train", "test2016"),
    }[task]
    return [ARGUMENTS.data / pattern.format(split) for split in splits]


def digits(folder):
    """A random fifth is held out."""
    from sklearn.datasets import load_digits

    if not folder.exists():
        whole = load_digits()
        for place, row in enumerate(np.random.default_rng(0).permutation(len(whole.target))):
            (home := folder / ("train" if place % 5 else "test") / str(whole.target[row])).mkdir(
                parents=True, exist_ok=True
            )
            Image.fromarray((whole.images[row] * 255 / 16).round().astype(np.uint8)).save(home / f"{row}.png")
    return folder / "train", folder / "test"


def columns(task):
    return {"source": "text", "target": "category"} if task == "classify" else {}


def settings(task):
    keys = {"path": files(task)[0], **columns(task)}
    return [*(f"data.train.{key}={value}" for key, value in keys.items()), "wandb.mode=disabled"]


def examples(task, path):
    definition = find_task(task)(load_config(PRESETS[task]).model)
    corpus = definition.open_corpus("data", "1", Table(path=path, **columns(task)))
    return list(zip(*(row[1:] for shard in corpus.shards for row in shard.rows()), strict=True))


def tf_idf(train, test, _):
    from sklearn.feature_extraction.text import TfidfVectorizer
    from sklearn.pipeline import make_pipeline, make_union
    from sklearn.svm import LinearSVC

    kinds = {"ngram_range": (1, 2)}, {"analyzer": "char_wb", "ngram_range": (2, 5)}
    features = make_union(*(TfidfVectorizer(sublinear_tf=True, **kind) for kind in kinds))
    return {"accuracy": float(make_pipeline(features, LinearSVC()).fit(*train).score(*test))}


def most_frequent_tag(train, test, _):
    known, wanted = (list(zip(*(" ".join(side).split(" ") for side in split), strict=True)) for split in (train, test))
    counts, usual = defaultdict(Counter), Counter(tag for _, tag in known)
    for word, tag in known:
        counts[word][tag] += 1
    return {"accuracy": float(np.mean([counts.get(word, usual).most_common(1)[0][0] == tag for word, tag in wanted]))}


def kneser_ney(train, test, model, order=5):
    """Interpolated and modified (Chen and Goodman 1998), on the model's own pieces."""
    tokenizer = model.vocabulary.target

    def grams(texts):
        for ids in tokenizer.encode(texts):
            ids = BOS, *ids
            yield from (ids[max(0, end - order) : end] for end in range(2, len(ids) + 1))

    counts = Counter(grams(train[0]))
    for size in range(order, 1, -1):  # a shorter one counts the contexts that it follows
        counts.update(gram[1:] for gram in list(counts) if len(gram) == size)
    have = Counter((len(gram), count) for gram, count in counts.items())

    def discount(gram):
        n, count = len(gram), min(counts.get(gram, 0), 3)
        return (
            count
            and count - (count + 1) * have[n, 1] / (have[n, 1] + 2 * have[n, 2]) * have[n, count + 1] / have[n, count]
        )

    totals, spared = Counter(), Counter()
    for gram, count in counts.items():
        totals[gram[:-1]] += count
        spared[gram[:-1]] += discount(gram)

    def chance(gram):
        lower = chance(gram[1:]) if len(gram) > 1 else 1 / len(tokenizer)
        total = totals[gram[:-1]]
        return (counts.get(gram, 0) - discount(gram) + spared[gram[:-1]] * lower) / total if total else lower

    context = tuple(tokenizer.encode(train[0][:1])[0][:3])
    assert math.isclose(sum(chance((*context, piece)) for piece in range(len(tokenizer))), 1)
    return {"perplexity": math.exp(-np.mean([math.log(chance(gram)) for gram in grams(test[0])]))}


def quality(task):
    """With no `data.valid`, a run validates on examples that it holds out of the training file."""
    train, test = files(task)
    for seed in ARGUMENTS.seeds:
        out = ARGUMENTS.work / f"task-{task}-{seed}"
        seconds = ours.train(PRESETS[task], out, ARGUMENTS.threads, *settings(task), f"seed={seed}").seconds
        model = seqloom.load(out)
        print(f"{task}, seed {seed}, {seconds:.0f} s: {format_scores(model.evaluate(test))}", flush=True)
    if baseline := {"classify": tf_idf, "tag": most_frequent_tag, "lm": kneser_ney}.get(task):
        print(f"{baseline.__name__}: {format_scores(baseline(examples(task, train), examples(task, test), model))}")


def peer_job(task, trial):
    """EuroBERT and Llama have the text presets' layout."""
    model, pairs, vocabulary = trial.config.model, trial.prepared.store.pairs, trial.prepared.vocabulary
    shape = {"hidden_size": model.d_model, "intermediate_size": model.d_ff, "num_attention_heads": model.heads}
    shape |= {
        "num_hidden_layers": model.encoder_layers + model.decoder_layers,
        "num_labels": len(vocabulary.labels) or 2,
    }
    job = {"batch_size": round(trial.config.train.batch_tokens / pairs.lengths[:, 1].mean()), "smoothing": 0.0}
    if task == "image":
        batch, size = pairs.batch(np.arange(len(pairs)), 0), model.image_size
        pixels = (batch.features / 127.5 - 1).view(len(pairs), model.channels, size, size)
        rows = [
            {"pixel_values": each.clone(), "labels": int(label) - 1}
            for each, label in zip(pixels, batch.labels, strict=True)
        ]
        shape |= {"image_size": size, "patch_size": model.patch_size}
        return job | {"kind": "ViTForImageClassification", "settings": shape, "examples": rows}

    def example(source, target):
        ids, labels = ([BOS, *target],) * 2 if task == "lm" else (source, target[0] - 1)
        if task == "tag":
            tags = iter(target)
            labels = [next(tags) - 1 if begins else -100 for begins in vocabulary.source.word_starts[source]]
        return {"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels}

    kinds = {"classify": "EuroBertForSequenceClassification", "tag": "EuroBertForTokenClassification"}
    shape |= {"vocab_size": len(vocabulary.source), "num_key_value_heads": model.heads, "tie_word_embeddings": True}
    shape |= {"pad_token_id": 0, "bos_token_id": BOS, "eos_token_id": EOS}
    rows = [example(*pair) for pair in hugging_face.id_lists(pairs)]
    return job | {"kind": kinds.get(task, "LlamaForCausalLM"), "settings": shape, "examples": rows}


def speed(task, warm=10, steps=50):
    """Both with Adam, and without the dropout that those classes lack. The peer has the better of bf16 and fp32."""
    same = ["train.optimizer=adam", "train.lr=1e-3", "model.dropout=0", "train.label_smoothing=0"]
    overrides = [*settings(task), *same, "data.subword_sampling=0", f"data.cache={ARGUMENTS.work / 'cache'}"]
    job, work, threads = (
        peer_job(task, prepare_experiment(load_config(PRESETS[task], overrides))[0]),
        ARGUMENTS.work,
        ARGUMENTS.threads,
    )

    def peer(bf16):
        return speed_of(hugging_face.train(work, steps, threads, bf16=bf16, **job)[1], warm)

    bf16 = max((True, False), key=peer)
    speeds = [
        (speed_of(ours.timed(PRESETS[task], work / "scratch", threads, overrides, steps)[1], warm), peer(bf16))
        for _ in range(ARGUMENTS.repeats)
    ]
    mine, theirs = map(median, zip(*speeds, strict=True))
    ratios = spread([a / b for a, b in speeds])
    print(f"{task}: seqloom {mine:,.0f} a second, {job['kind']} ({bf16=}) {theirs:,.0f}: {ratios}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=lambda path: Path(path).absolute())
    parser.add_argument("part", choices=["quality", "speed"])
    parser.add_argument("tasks", nargs="*", help=f"of {', '.join(PRESETS)}")
    parser.add_argument("--work", type=lambda path: Path(path).absolute(), default="runs/versus")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1])
    ARGUMENTS = parser.parse_args()
    for name in ARGUMENTS.tasks or PRESETS:
        {"quality": quality, "speed": speed}[ARGUMENTS.part](name)
