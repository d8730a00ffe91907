import json
import shutil
import subprocess
import sys
from random import Random

import pytest
import torch
from support import SEQLOOM, cli, train, write_corpus

import seqloom
from seqloom import SeqloomError
from seqloom.data.segments import join_parts, split_line
from seqloom.data.text import read_lines
from seqloom.launch.cli import lines as lines_module
from seqloom.metrics.bleu import Bleu


@pytest.fixture(scope="module")
def translator(trained):
    return seqloom.load(trained)


@pytest.mark.parametrize("beam", [1, 5])
def test_batch_size_and_order_change_no_translation(translator, pairs, beam):
    lines = [source for source, _ in pairs[:60]] + ["words that it has never seen", "😀"]
    expected = translator.translate(lines, beam=beam)
    assert len(set(expected)) > 55
    for batch_tokens in (1, 150):
        assert translator.translate(lines[::-1], beam=beam, batch_tokens=batch_tokens) == expected[::-1]


def test_a_run_a_checkpoint_and_a_copied_model_folder_translate_alike(trained, tmp_path):
    for path in (trained, trained / "checkpoints/step-000200", shutil.copytree(trained / "model", tmp_path / "copy")):
        assert seqloom.load(path).translate(["forty-two books"]) == ["四十二本书"]


@pytest.mark.processes
def test_one_line_comes_out_for_each_line_in(trained, translator, tmp_path):
    lines = ["\ufeffforty-two books\r", "", "  \t", "one\rtwo\x85three\u2028four", "</s>", "March 3, 1987"]
    (source := tmp_path / "in").write_bytes("\n".join(lines).encode())
    assert cli("translate", trained, "-i", source, "-o", tmp_path / "out").returncode == 0
    written = (tmp_path / "out").read_bytes().decode()
    assert [bool(line) for line in written.splitlines()] == [True, False, False, True, True, True]
    assert written.splitlines()[::5] == translator.translate(["forty-two books", "March 3, 1987"])
    assert cli("translate", trained, stdin="\n".join(lines)).stdout == written


def test_a_model_that_spells_a_line_break_cannot_misalign_the_output(trained, capsys):
    translator = seqloom.load(trained)
    line_feed = translator.vocabulary.target.encode(["\n"])[0][-2]
    with torch.no_grad():
        translator.model.decoder.norm.weight.zero_()
        translator.model.decoder.norm.bias.fill_(1)
        translator.model.output_weight[line_feed] = 1
    assert translator.translate(["one", "two"], beam=1) == ["", ""]
    assert "Lines 1, 2: the translation reached its length limit" in capsys.readouterr().err


def test_a_2000_token_line_is_translated_whole_and_reported(translator, pairs, capsys):
    sentences = [f"{source}." for source, _ in pairs[:330]]
    line = " ".join(sentences)
    assert len(translator.vocabulary.target.encode([line])[0]) > 2000
    expected = join_parts(translator.translate(sentences))
    capsys.readouterr()
    assert translator.translate(["ten", line, ""])[1:] == [expected, ""]
    assert "Line 2: longer than any line in training" in capsys.readouterr().err


def test_splitting_loses_no_text_and_respects_the_limit(translator):
    random = Random(0)
    for _ in range(60):
        alphabet = random.sample(["one ", "two, ", "3.5", ". ", "。", "，", "一", "😀", "x", "?” ", " "], 3)
        line, limit = "".join(random.choices(alphabet, k=200)), random.randint(6, 40)
        parts = split_line(line, translator.vocabulary.target, limit)
        assert "".join(parts).replace(" ", "") == line.replace(" ", "")
        assert all(1 < len(ids) <= limit for ids in translator.vocabulary.target.encode(parts))


def test_parts_are_joined_as_their_script_is_written():
    assert join_parts(["Ja.", "", "Nein.", "你好。", "再见。"]) == "Ja. Nein. 你好。再见。"


@pytest.mark.processes
def test_evaluate_equals_the_sacrebleu_command(trained, translator, pairs, tmp_path):
    sources = [source for source, _ in pairs[:50]]
    references = [f"{target}吧" if index % 3 else target for index, (_, target) in enumerate(pairs[:50])]
    source, reference = write_corpus(tmp_path / "test", zip(sources, references, strict=True))
    scores = json.loads(cli("evaluate", trained, "--source", source, "--reference", reference, "--json").stdout)
    options = "-l", "en-zh", "-m", "bleu", "chrf", "-w", "6"
    output = "\n".join(translator.translate(sources)) + "\n"
    bleu, chrf = json.loads(cli(reference, *options, stdin=output, command=[sys.executable, "-m", "sacrebleu"]).stdout)
    assert 50 < scores["bleu"] < 99
    assert scores == pytest.approx({"bleu": bleu["score"], "chrf": chrf["score"], "signature": bleu["signature"]})


@pytest.mark.parametrize(
    ("reference", "tokenizer"),
    [
        ("Ein Hund namens 小白 rennt über die Wiese.", "13a"),
        ("Tom 喜欢他的狗。", "zh"),
        ("私は犬が好きです。", "ja-mecab"),
        ("나는 개를 좋아한다.", "ko-mecab"),
    ],
)
def test_bleu_takes_the_tokenizer_for_the_script(reference, tokenizer):
    assert f"tok:{tokenizer}" in Bleu([reference]).signature


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.model", "config.json"])
def test_a_damaged_model_file_is_named(trained, tmp_path, name):
    path = shutil.copytree(trained / "model", tmp_path / "model") / name
    path.write_bytes(path.read_bytes()[:100])
    with pytest.raises(SeqloomError, match=name):
        seqloom.load(tmp_path)


@pytest.mark.parametrize(
    ("lines", "options", "message"),
    [
        ("one", {}, "list of lines"),
        ([], {"beams": 2}, "did you mean beam"),
        ([], {"top_k": 2}, "top_k needs sample"),
        ([], {"sample": True, "beam": 3}, "sampling has no beam"),
    ],
)
def test_a_wrong_call_is_refused(translator, lines, options, message):
    with pytest.raises(SeqloomError, match=message):
        translator.translate(lines, **options)


@pytest.mark.processes
def test_n_best_gives_scores_that_score_agrees_with(trained, translator, tmp_path):
    rows = [
        line.split("\t")
        for line in cli("translate", trained, "--n-best", 3, stdin="ten cats\n\nten\n").stdout.splitlines()
    ]
    assert [row[0] for row in rows] == list("111222333") and rows[3] == ["2", "0.0000", ""]
    scores = [float(row[1]) for row in rows[:3]]
    assert scores == sorted(scores, reverse=True) and len({row[2] for row in rows[:3]}) == 3
    assert [rows[0][2]] == translator.translate(["ten cats"])

    pairs = [("ten cats", rows[0][2]), ("ten cats", "三本书"), ("", ""), ("ten " * 5000, "十")]
    source, target = write_corpus(tmp_path / "pairs", pairs)
    result = cli("score", trained, "--source", source, "--target", target, "--per-token")
    found = [float(line) for line in result.stdout.splitlines()]
    assert found[0] == pytest.approx(scores[0], abs=1e-3) and found[3] < found[1] < found[0] and len(found) == 4
    assert "Line 4: a side has over 4096 tokens" in result.stderr
    tokens = len(translator.vocabulary.target.encode([rows[0][2]])[0])
    assert translator.score(*zip(*pairs[:1], strict=True)) == pytest.approx([found[0] * tokens], abs=1e-4)


def test_a_sample_depends_on_the_seed_and_the_line_alone(translator, monkeypatch):
    lines, options = ["ten cats", "March 3, 1987"] * 15, {"sample": True, "temperature": 2}
    first = translator.translate(lines, **options)
    assert len(set(first)) > 15 and first != translator.translate(lines, seed=2, **options)
    monkeypatch.setattr("seqloom.inference.predictor.CHUNK_LINES", 7)
    assert translator.translate(lines, batch_tokens=1, **options) == first
    assert translator.translate(lines, top_k=1, **options) == translator.translate(lines, beam=1)


@pytest.mark.processes
def test_an_ensemble_needs_one_vocabulary(trained, translator, tmp_path, corpus):
    earlier = trained / "checkpoints/step-000100"
    scores = [
        each.score(["ten cats"], ["十只猫"])[0]
        for each in (translator, seqloom.load(earlier), seqloom.load([trained, earlier]))
    ]
    assert len(set(scores)) == 3 and scores[2] > sum(scores[:2]) / 2
    assert cli("translate", trained, earlier, stdin="forty-two books").stdout == "四十二本书\n"
    with pytest.raises(SeqloomError, match="an ensemble needs one vocabulary"):
        seqloom.load([trained, train(tmp_path, *corpus, "train.steps=1")])


@pytest.mark.processes
def test_standard_input_is_answered_before_it_ends(trained):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen([*SEQLOOM, "translate", trained], **pipes) as process:
        for line, expected in (("forty-two books", "四十二本书\n"), ("", "\n")):
            print(line, file=process.stdin, flush=True)
            assert process.stdout.readline() == expected
    assert process.returncode == 0


def test_steady_input_is_answered_while_it_goes_on(monkeypatch):
    """Its lines come sooner than a pause, and the clock gains 0.05 s with each."""
    clock = [0.0]

    def blocks(*_):
        for _ in range(100):
            clock[0] += 0.05
            yield ["a line"]

    monkeypatch.setattr(lines_module, "line_blocks", blocks)
    monkeypatch.setattr(lines_module, "monotonic", lambda: clock[0])
    monkeypatch.setattr(lines_module.select, "select", lambda ready, *_: (ready, [], []))
    sizes = [len(chunk) for chunk in lines_module.standard_input(None)]
    assert sum(sizes) == 100 and max(sizes) <= 12


@pytest.mark.parametrize("suffix", [".gz", ".xz", ".bz2", ".zst"])
def test_an_output_named_as_an_archive_is_one(tmp_path, suffix):
    lines_module.write_outputs("Translating", iter([["一", ""], ["two"]]), 3, path := tmp_path / f"out{suffix}")
    assert list(read_lines(path)) == ["一", "", "two"] and not path.read_bytes().startswith("一".encode())


def test_a_loaded_model_outlives_its_file(trained, tmp_path):
    folder = shutil.copytree(trained / "model", tmp_path / "model")
    translator = seqloom.load(folder)
    before = translator.score(["ten cats"], ["十只猫"])
    with (folder / "model.safetensors").open("r+b") as file:
        file.write(bytes((folder / "model.safetensors").stat().st_size))
    assert translator.score(["ten cats"], ["十只猫"]) == before


@pytest.mark.processes
def test_what_is_not_a_list_of_lines_is_refused(trained, translator):
    import pandas

    for table in (pandas.DataFrame({"en": ["ten cats"]}), {"en": ["ten cats"]}):
        with pytest.raises(SeqloomError, match="such as one column"):
            translator.translate(table)
    assert translator.translate(pandas.Series(["ten cats"])) == translator.translate(["ten cats"])
    for reference in (None, float("nan"), ["十只猫", "十个猫"]):
        with pytest.raises(SeqloomError, match="reference 1 must be one text"):
            translator.evaluate(["ten cats"], [reference])
    result = cli("evaluate", trained, "--source=a", "--reference=b", "--reference=c")
    assert result.returncode == 1 and "--reference is given 2 times" in result.stderr
