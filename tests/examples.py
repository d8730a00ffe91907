"""A small corpus for each task, made from the synthetic phrases and from drawn bars."""

import csv

import numpy as np
from PIL import Image

SMALL = ["model.d_model=32", "model.d_ff=48", "data.vocab_size=400", "train.warmup=3", "wandb.mode=disabled"]
PRESETS = {"classify": "classify", "tag": "tag", "lm": "lm", "image": "vit"}


def label_of(text):
    return "digits" if any(map(str.isdigit, text)) else "long" if len(text.split()) > 4 else "short"


def tag_of(word):
    return "NUM" if word[0].isdigit() else "PROPN" if word[0].isupper() else "PLURAL" if word[-1] == "s" else "X"


def conllu(texts):
    def rows(text):
        return "".join(
            f"{at}\t{word}\t_\t{tag_of(word)}\t{len(word)}\t_\t0\t_\t_\t_\n" for at, word in enumerate(text.split(), 1)
        )

    return "".join(f"# text = {text}\n{rows(text)}\n" for text in texts)


def bar(label, seed):
    """White on noise, across or down."""
    random = np.random.default_rng(seed)
    pixels = random.integers(0, 80, (12, 12), np.uint8)
    pixels[random.integers(12)] = 255
    return Image.fromarray(pixels if label == "across" else pixels.T)


def write_examples(folder, texts):
    """Each task's overrides. The first 40 texts are for validation."""
    for split, some in (("valid", texts[:40]), ("train", texts[40:])):
        with (folder / f"{split}.csv").open("w", newline="") as file:
            csv.writer(file).writerows([("text", "kind"), *((text, label_of(text)) for text in some)])
        (folder / f"{split}.conllu").write_text(conllu(some))
        (folder / f"{split}.txt").write_text("".join(f"{text}\n" for text in some))
        for label in ("across", "down"):
            (folder / split / label).mkdir(parents=True)
            for number in range(len(some) // 5):
                bar(label, [len(some), number]).save(folder / split / label / f"{number}.png")
    forms = {
        "classify": "{{path: {}.csv, source: text, target: kind}}",
        "tag": "{}.conllu",
        "lm": "{}.txt",
        "image": "{}",
    }
    own = {
        "image": ["model.image_size=12", "model.patch_size=4"],
        "lm": ["train.batch_tokens=512"],
        "tag": ["train.batch_tokens=256"],
    }
    return {
        task: [
            *SMALL,
            *own.get(task, ()),
            *(f"data.{split}={form.format(folder / split)}" for split in ("train", "valid")),
        ]
        for task, form in forms.items()
    }
