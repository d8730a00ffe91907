"""The corpora that the benchmarks cut from multi30k/, news-en-de/ and tatoeba-zh-en/."""

from functools import cache

from peers.common import Corpus, write_lines
from seqloom.data.text import read_lines

SPLITS = {"train": "train", "valid": "val", "test": "test2016"}


@cache
def corpus(name, data, work, news_pieces=37000):
    def multi30k(language):
        return {
            split: [list(read_lines(data / f"multi30k/{stem}.{side}")) for side in ("en", language)]
            for split, stem in SPLITS.items()
        }

    def news(years):
        return [
            [line for year in years for line in read_lines(data / f"news-en-de/newstest{year}.{side}")]
            for side in ("en", "de")
        ]

    def joined(sides, count):
        return [[" ".join(lines[start : start + count]) for start in range(0, len(lines), count)] for lines in sides]

    if name.startswith("multi30k"):
        text = multi30k(name[-2:])
    elif name == "tatoeba":
        rows = [line.split("\t") for line in read_lines(data / "tatoeba-zh-en/cmn.txt")]
        parts = {"train": [row for number, row in enumerate(rows) if number % 25], "valid": rows[::25]}
        text = {split: [[row[1] for row in part], [row[0] for row in part]] for split, part in parts.items()}
        text["test"] = [list(read_lines(data / f"tatoeba-zh-en/test.{side}")) for side in ("zh", "en")]
    elif name == "captions":  # single ones and pairs of them, which are as long as news sentences
        text = multi30k("de")
        text["train"] = [one + two for one, two in zip(text["train"], joined(text["train"], 2), strict=True)]
        text["long"] = joined(text["test"], 2)
    else:
        text = {"train": news(range(2008, 2016)), "valid": news([2016]), "test": news([2014])}
        text = {split: joined(sides, 3) for split, sides in text.items()} if name == "paragraphs" else text
    paths = {split: [work / name / f"{split}.{side}.txt" for side in ("source", "target")] for split in text}
    for split, sides in text.items():
        for path, lines in zip(paths[split], sides, strict=True):
            if not path.exists():
                write_lines(path, lines)
    return Corpus(name, paths, news_pieces if name == "news" else 8000, work)
