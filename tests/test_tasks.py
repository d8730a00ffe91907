"""Classifiers, taggers, language models and images, through the same loop."""

import json
import math
import re
import shutil
import sys

import datasets
import numpy as np
import pytest
import torch
from examples import PRESETS, bar, conllu, label_of, tag_of, write_examples
from PIL import Image
from support import (
    BOS,
    EOS,
    EXACT,
    PAD,
    ROOT,
    UNK,
    assert_same_experiment,
    assert_same_run,
    cli,
    cut_back,
    launch_many,
    make_batch,
    metrics,
    report_on,
)

import seqloom
from seqloom import SeqloomError
from seqloom.config import load_config
from seqloom.data.plan import Position
from seqloom.diagnostics.doctor import examine
from seqloom.metrics import Scorer
from seqloom.metrics.accuracy import Accuracy, MacroF1
from seqloom.trainer.bench import bench
from seqloom.trainer.plan.experiment import prepare_experiment

each_task = pytest.mark.parametrize("task", PRESETS)
VALID = {"classify": "valid.csv", "tag": "valid.conllu", "lm": "valid.txt", "image": "valid"}


@pytest.fixture(scope="module")
def texts(pairs):
    return list(dict.fromkeys(source for source, _ in pairs))[:800]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("examples")


@pytest.fixture(scope="module")
def arguments(folder, texts):
    settings = write_examples(folder, texts)
    return lambda task, out, *more: [PRESETS[task], f"out={out}", *settings[task], *more]


@pytest.fixture(scope="module")
def runs(arguments, folder):
    quick = "train.steps=120", "model.dropout=0", "wandb.mode=offline"
    return {task: seqloom.train(*arguments(task, folder / task, *quick)) for task in PRESETS}


def reported(arguments):
    return report_on(load_config(arguments[0], arguments[1:]))


@pytest.mark.processes
@each_task
def test_it_learns_and_evaluate_repeats_the_validation(runs, folder, task):
    last = metrics(runs[task])[-1]
    assert last["valid/perplexity"] < 15 if task == "lm" else last["valid/accuracy"] > 0.9
    result = cli("evaluate", runs[task], "--source", folder / VALID[task], "--json")
    scores = json.loads(result.stdout or result.stderr)
    assert scores == seqloom.load(runs[task]).evaluate(folder / VALID[task])
    for name in ["perplexity"] if task == "lm" else ["accuracy", "macro_f1"]:
        assert scores[name] == pytest.approx(last[f"valid/{name}"], rel=1e-5)


@pytest.mark.processes
@pytest.mark.slow
def test_every_task_is_one_experiment_on_any_layout_and_resumes_bit_for_bit(arguments, tmp_path):
    common = "hardware.precision=fp32", "train.log_every=1", "train.save_every=2", "hardware.micro_tokens=200", *EXACT
    layouts = [(task, strategy) for task in PRESETS for strategy in ("ddp", "zero2", "zero3")]

    def settings(task, strategy, out, *more):
        return arguments(
            task,
            out,
            *common,
            "train.optimizer=adam",
            "train.lr=1e-3",
            "train.eps=1e-6",
            f"hardware.strategy={strategy}",
            *more,
        )

    noisy = "model.dropout=0.1", "train.optimizer=muon", "train.keep_checkpoints=9"
    launch_many(
        2,
        [settings(a, b, tmp_path / f"{a}-{b}") for a, b in layouts]
        + [settings(a, "zero1", tmp_path / f"{a}-noisy", *noisy) for a in PRESETS],
    )
    launch_many(
        2,
        [
            settings(a, "zero1", cut_back(tmp_path / f"{a}-noisy", tmp_path / f"{a}-resumed", 2), *noisy)
            for a in PRESETS
        ],
    )
    alone = {
        task: seqloom.train(*settings(task, "ddp", tmp_path / task, "hardware.micro_tokens=9000")) for task in PRESETS
    }
    for task, strategy in layouts:
        assert_same_experiment(tmp_path / f"{task}-{strategy}", alone[task])
    for task in PRESETS:
        assert_same_run(tmp_path / f"{task}-resumed", tmp_path / f"{task}-noisy")


@pytest.mark.processes
@each_task
def test_the_other_commands_serve_it(arguments, runs, tmp_path, task, capsys):
    preset, *settings = arguments(task, tmp_path)
    assert examine(load_config(preset, settings)), capsys.readouterr().out
    assert bench(load_config(preset, settings), 0)["tokens_per_s"] > 0
    facts = reported([preset, *settings])
    assert facts["read"] == facts["kept"] > 0 == facts["unknown_tokens"]
    tuned = seqloom.train(preset, *settings, f"model.init={runs[task]}", "train.steps=2", "train.freeze=*coder")
    assert metrics(tuned)[-1]["valid/nll"] == pytest.approx(metrics(runs[task])[-1]["valid/nll"], abs=0.05)


@pytest.mark.processes
def test_predict_answers_each_input_from_the_command_line_and_python(runs, folder, texts):
    lines = [*texts[:3], "", texts[3]]
    for task in ("classify", "tag", "lm"):
        answers = [
            each if isinstance(each, str) else " ".join(each) for each in seqloom.load(runs[task]).predict(lines)
        ]
        assert cli("predict", runs[task], stdin="\n".join(lines)).stdout.splitlines() == answers
        assert (answers[3] == "") == (task != "lm")
    for task in ("classify", "tag"):
        model = seqloom.load(runs[task])
        assert list(model.read_inputs(folder / VALID[task])) == texts[:40]
    rows = [line.split("\t") for line in cli("predict", runs["image"], "-i", folder / "valid").stdout.splitlines()]
    paths, labels = zip(*rows, strict=True)
    pictures = [Image.open(path) for path in paths]
    model = seqloom.load(runs["image"])
    assert len(rows) == 16 and list(labels) == model.predict(paths) == model.predict(map(np.asarray, pictures))
    assert model.evaluate(pictures, labels)["accuracy"] == 1


def test_evaluate_takes_lists_and_two_files(runs, texts, folder, tmp_path):
    (tmp_path / "labels").write_text("\n".join(map(label_of, texts[:40])))
    classifier, tagger = seqloom.load(runs["classify"]), seqloom.load(runs["tag"])
    expected = classifier.evaluate(folder / "valid.csv")
    assert classifier.evaluate(folder / "valid.txt", tmp_path / "labels") == expected
    assert classifier.evaluate(texts[:40], map(label_of, texts[:40])) == expected
    words = [text.split() for text in texts[:40]]
    assert tagger.evaluate(words, [list(map(tag_of, each)) for each in words]) == tagger.evaluate(
        folder / "valid.conllu"
    )


def test_evaluate_refuses_tags_that_do_not_match_their_words(runs):
    with pytest.raises(SeqloomError, match="reference 2: 2 words and 1 tags"):
        seqloom.load(runs["tag"]).evaluate(["ten", "ten cats"], ["X", "X"])


def test_accuracy_and_macro_f1():
    scores = Scorer([Accuracy, MacroF1], ["a", "a", "b", "c"]).scores(["a", "b", "b", ""])
    assert scores == pytest.approx({"accuracy": 0.5, "macro_f1": (2 / 3 + 2 / 3 + 0) / 3})


def test_over_long_input_is_answered_whole(runs):
    words = ["Friday", "12", "cats", "x" * 900] * 200
    [tags] = seqloom.load(runs["tag"]).predict([words])
    assert len(tags) == len(words)
    assert seqloom.load(runs["classify"]).predict(["March 3, 1987 " * 500]) == ["digits"]
    assert seqloom.load(runs["lm"]).predict([long := "ten cats " * 400])[0].startswith(long.strip())


def test_a_class_of_long_texts_is_learned_in_parts(tmp_path):
    rows = [f"{'long story ' * 20}{number},long\nbrief {number},brief\n" for number in range(40)]
    (table := tmp_path / "texts.csv").write_text("text,label\n" + "".join(rows))
    corpus = {"path": table, "source": "text", "target": "label"}
    settings = {"preset": "classify", "out": tmp_path / "run", "data": {"train": corpus, "valid": corpus}}
    experiment, _ = prepare_experiment(load_config(settings, ["data.max_length=16"]))
    pairs, vocabulary = experiment.prepared.store.pairs, experiment.prepared.vocabulary
    labels = pairs.tokens[pairs.starts + pairs.lengths[:, 0]]
    pieces = sum(map(len, vocabulary.source.encode([row.partition(",")[0] for row in rows], eos=False)))
    assert pairs.lengths.max() == 16 and not experiment.prepared.tallies[0].dropped
    assert (pairs.lengths[labels == vocabulary.label_ids["long"], 0] - 1).sum() == pieces


def test_a_table_of_one_column_gets_an_answer_for_every_row(runs, tmp_path):
    classifier = seqloom.load(runs["classify"])
    name = classifier.trained.columns["source"]
    (table := tmp_path / "input.csv").write_text(f'{name}\nten cats\n\n{name}\n""\n12\n')
    assert list(classifier.read_inputs(table)) == ["ten cats", "", name, "", "12"]


@pytest.mark.parametrize("positions", ["rotary", "relative", "learned"])
def test_cached_generation_equals_running_the_whole_text_again(arguments, tmp_path, positions):
    settings = "train.steps=30", "data.max_length=24", f"model.positions={positions}"
    model = seqloom.load(seqloom.train(*arguments("lm", tmp_path, *settings)))
    tokenizer, prompts, expected = model.vocabulary.target, ["", "Friday evening at", "two hundred"], []
    for ids in tokenizer.encode(prompts, eos=False):
        while len(ids) < 23:
            logits = model.model.logits(model.model.hidden_states(make_batch([[EOS]], [[*ids, EOS]])))[-1]
            logits[[PAD, BOS, UNK, *[EOS] * (not ids)]] = -math.inf
            if (best := int(logits.argmax())) == EOS:
                break
            ids.append(best)
        expected.append(tokenizer.decode(ids))
    assert model.predict(prompts) == expected
    samples = [model.predict(prompts * 3, sample=True, seed=seed) for seed in (1, 1, 2)]
    assert samples[0] == samples[1] != samples[2] and all(map(str.startswith, samples[0], prompts * 3))


@pytest.mark.parametrize("stream", [False, True])
def test_documents_keep_their_line_breaks_and_every_token(arguments, texts, tmp_path, stream):
    documents = ["\n".join(texts[start : start + 20]) for start in range(0, 400, 20)]
    (path := tmp_path / "documents.jsonl").write_text("\n".join(json.dumps({"text": each}) for each in documents))
    preset, *settings = arguments(
        "lm", tmp_path, f"data.train.path={path}", "data.max_length=50", f"data.stream={stream}"
    )
    ready = prepare_experiment(load_config(preset, settings))[0].prepared
    pairs, tokenizer = next(ready.data.windows(1, Position())).pairs, ready.vocabulary.target
    assert pairs.lengths[:, 1].max() == 50
    assert pairs.batch(np.arange(len(pairs)), BOS).labels.tolist() == [
        each for ids in tokenizer.encode(documents) for each in ids
    ]


def test_a_language_model_reads_the_column_that_it_is_given(arguments, texts, folder, tmp_path):
    (path := tmp_path / "table.txt").write_text(
        "".join(f"{number}\t{text}\n" for number, text in enumerate(texts[40:]))
    )
    one, other = (
        reported(arguments("lm", tmp_path / "run", *more)) for more in ([], [f"data.train={{path: {path}, source: 1}}"])
    )
    assert one["lengths"] == other["lengths"]


def test_conllu_as_it_is_published_and_saved(arguments, runs, tmp_path):
    clean, blank = conllu(["ten cats", "March 3"]), "\t_" * 8
    marked = clean.replace("1\tten", f"1-2\ttencats{blank}\n1\tten").replace("2\t3", f"1.1\tghost{blank}\n2\t3")
    model = seqloom.load(runs["tag"])
    for text in (marked, "\ufeff" + clean.replace("\n", "\r\n"), clean.strip(), clean.replace("\n\n", "\n")):
        (path := tmp_path / "file.conllu").write_bytes(text.encode())
        assert list(model.read_inputs(path)) == ["ten cats", "March 3"]
    path.write_text(clean.replace("2\tcats\t", "2 cats "))
    with pytest.raises(SeqloomError, match=r"file\.conllu, line 3: not a CoNLL-U word"):
        model.evaluate(path)
    (table := tmp_path / "tags.tsv").write_text("ten cats\tX PLURAL\nten cats\tX\n")
    with pytest.raises(SeqloomError, match="line 2: 2 words and 1 tags"):
        model.evaluate({"path": table, "source": 0, "target": 1})
    assert "3" in reported(arguments("tag", tmp_path / "run", "data.train.target=xpos", "data.valid=null"))["labels"]


def test_a_data_set_gives_images_and_names_its_class_labels(arguments, texts, runs, tmp_path):
    names = ["down", "across"]
    rows = {"image": [bar(names[n % 2], n) for n in range(40)], "text": texts[:40], "label": [n % 2 for n in range(40)]}
    whole = datasets.Dataset.from_dict(rows).cast_column("label", datasets.ClassLabel(names=names))
    whole.save_to_disk(tmp_path / "set")
    assert seqloom.load(runs["image"]).evaluate({"dataset": str(tmp_path / "set")})["accuracy"] > 0.9
    whole.to_parquet(tmp_path / "set.parquet")
    table = f"data.train={{path: {tmp_path}/set.parquet, source: text, target: label}}"
    assert reported(arguments("classify", tmp_path / "run", table, "data.valid=null"))["labels"] == ("across", "down")


def test_an_image_is_the_same_however_it_was_saved(runs, tmp_path):
    model, plain = seqloom.load(runs["image"]), bar("across", 0)
    turned = Image.Exif()
    turned[0x0112] = 6  # to be shown a quarter turn clockwise
    plain.rotate(90).save(tmp_path / "turned.png", exif=turned)
    Image.fromarray(np.asarray(plain).astype(np.uint16) * 257).save(tmp_path / "deep.png")
    Image.merge("LA", [plain.point(lambda value: value % 255), plain.point(lambda value: 255 * (value < 255))]).save(
        tmp_path / "clear.png"
    )
    plain.convert("RGB").save(tmp_path / "colour.BMP")
    (tmp_path / ".DS_Store").write_text("not an image")
    assert [model.task.to_source(path) for path in model.read_inputs(tmp_path)] == [model.task.to_source(plain)] * 4


@pytest.mark.parametrize("content", [b"", b"text", b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n", "half"])
def test_an_unreadable_image_is_named_before_anything_is_written(arguments, folder, tmp_path, content):
    path = shutil.copytree(folder / "valid", tmp_path / "images") / "down/3.png"
    path.write_bytes(path.read_bytes()[:90] if content == "half" else content)
    with pytest.raises(SeqloomError, match=r"down/3\.png: not an image"):
        seqloom.train(*arguments("image", tmp_path / "run", f"data.train={tmp_path / 'images'}"))
    assert not (tmp_path / "run").exists()


def test_a_label_unseen_in_training_is_named_with_its_line(arguments, runs, tmp_path):
    (path := tmp_path / "test.csv").write_text("text,kind\nten,short\nten,Short\n")
    message = r"test\.csv, line 3: the label 'Short' was not seen in training"
    with pytest.raises(SeqloomError, match=message):
        seqloom.load(runs["classify"]).evaluate(path)
    for more in ([f"data.valid.path={path}"], [f"data.train.path={path}", f"model.init={runs['classify']}"]):
        with pytest.raises(SeqloomError, match=message):
            seqloom.train(*arguments("classify", tmp_path / "run", *more))
    path.write_text("text,kind\nten,short\nten,\n")
    with pytest.raises(SeqloomError, match="line 3: has no label"):
        seqloom.load(runs["classify"]).evaluate(path)


@pytest.mark.processes
def test_a_model_of_the_wrong_task_is_refused(runs, trained, tmp_path):
    result = cli("translate", runs["classify"], stdin="ten")
    assert (
        result.returncode == 1 and "task classify, not translate" in result.stderr and "Traceback" not in result.stderr
    )
    calls = (
        lambda: seqloom.load(runs["tag"]).translate(["ten"]),
        lambda: seqloom.load([trained, runs["lm"]]),
        lambda: seqloom.export(runs["image"], tmp_path, "hf"),
    )
    for call in calls:
        with pytest.raises(SeqloomError, match="not translate"):
            call()
    with pytest.raises(SeqloomError, match="beam is for models that write text"):
        seqloom.load(runs["classify"]).predict(["ten"], beam=2)


@pytest.mark.parametrize(
    ("task", "setting", "message"),
    [
        ("classify", "task=regress", "none of classify, image"),
        ("classify", "train.best_by=bleu", "has accuracy, macro_f1, loss"),
        ("classify", "model.decoder_layers=2", "has no decoder"),
        ("classify", "data.stream=true", "labels must be known"),
        ("classify", "data.train.target=null", r"data\.train\.target: is missing"),
        ("tag", "data.train.prefix=<x>", "prefix is for translation"),
        ("lm", "model.decoder_layers=0", "needs at least 1"),
        ("lm", "data.train=synthetic", "is for translation"),
        ("image", "model.patch_size=5", "must divide"),
        ("image", "data.subword_sampling=0.1", "reads no text"),
    ],
)
def test_what_a_task_cannot_do_is_refused(arguments, tmp_path, task, setting, message):
    with pytest.raises(SeqloomError, match=message):
        seqloom.train(*arguments(task, tmp_path, setting))


@pytest.mark.processes
def test_the_library_pages_examples_run(tmp_path):
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/library.md").read_text(), re.DOTALL)
    result = cli("-c", "\n".join(blocks), command=[sys.executable], cwd=tmp_path)
    promised = re.findall(r"^print\(.*  # (.*)$", "\n".join(blocks), re.MULTILINE)
    assert result.stdout.splitlines() == promised and len(promised) == 2, result.stderr
    assert torch.isfinite(torch.tensor(metrics(tmp_path / "runs/keywords")[-1]["valid/nll"]))
