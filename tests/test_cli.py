import json
import os
import pty
import subprocess
import sys
from contextlib import suppress
from importlib.metadata import version

import pytest
from support import SEQLOOM, cli, files, train_arguments


def imported_by(*arguments):
    result = cli(*arguments, stdin="ten", command=[sys.executable, "-X", "importtime", "-m", "seqloom"])
    assert result.returncode == 0
    return {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}


@pytest.mark.processes
def test_help_imports_nothing_heavy():
    assert imported_by("--help") & {"typer", "torch", "numpy", "pydantic"} == {"typer"}


@pytest.mark.processes
def test_translate_imports_no_training_library(trained):
    assert imported_by("translate", trained) & {"torch", "accelerate", "wandb", "seqloom.trainer"} == {"torch"}


@pytest.mark.processes
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["train", "tiny", "train.stpes=1"], "did you mean train.steps?"),
        (["train", "tiny", "model.heads=7"], "heads (7) must divide d_model (64)"),
        (["train", "gone.yaml"], "gone.yaml is neither a file nor a preset"),
        (["train", "small"], "set data.train.source"),
        (["train", "tiny", *files("train", "two", "gone")], "gone does not exist"),
        (["train", "tiny", *files("train", "five", "two")], "five has 5 and {cwd}/two has 2"),
        (["train", "tiny", *files("valid", "two", "five")], "two has 2 and {cwd}/five has 5"),
        (["translate", "gone"], "gone does not exist"),
        (["translate", "{model}", "--beam", "0"], "beam: should be greater than 0"),
        (["translate", "{model}", "-i", "gone", "-o", "two"], "gone: No such file"),
        (["translate", "{model}", "-i", "two", "-o", "two"], "both the input and the output"),
        (["evaluate", "{model}", "--source", "two", "--reference", "five"], "two has 2 and five has 5"),
    ],
    ids=lambda value: None if isinstance(value, list) else value[:24],
)
def test_a_mistake_gets_one_line_and_changes_nothing(tmp_path, trained, arguments, message):
    content = {"two": "a\nb\n", "five": "a\nb\nc\nd\ne\n"}
    for name, text in content.items():
        (tmp_path / name).write_text(text)
    result = cli(*(argument.format(model=trained) for argument in arguments), cwd=tmp_path)
    [line] = result.stderr.splitlines()
    assert (result.returncode, result.stdout) == (1, "")
    assert line.startswith("error: ") and message.format(cwd=tmp_path) in line
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == content


@pytest.mark.processes
def test_progress_is_plain_lines_in_a_log(tmp_path, corpus):
    result = cli("train", *train_arguments(tmp_path, *corpus, "train.steps=3"))
    assert (result.returncode, result.stdout) == (0, "")
    assert "\nstep 2/3  loss " in result.stderr and "ETA 0:00:" in result.stderr and "\x1b" not in result.stderr


@pytest.mark.processes
def test_progress_is_a_bar_on_a_terminal(tmp_path, corpus):
    ours, theirs = pty.openpty()
    command = [*SEQLOOM, "train", *train_arguments(tmp_path, *corpus, "train.steps=3")]
    shown = b""
    with subprocess.Popen(command, stderr=theirs, env=os.environ | {"TERM": "xterm", "COLUMNS": "120"}) as process:
        os.close(theirs)
        with os.fdopen(ours, "rb", buffering=0) as terminal, suppress(OSError):  # Linux ends a pty with an error
            while chunk := terminal.read(4096):
                shown += chunk
    assert process.returncode == 0
    assert all(part in shown.decode() for part in ("━", "3/3", "ETA", "BLEU")) and b"step 2/3" not in shown


@pytest.mark.processes
@pytest.mark.parametrize("data", ["synthetic", "null"])
def test_bench_reports_its_figures_and_keeps_nothing(tmp_path, data):
    result = cli("bench", "tiny", f"data.train={data}", "--seconds=0", "--json", cwd=tmp_path)
    figures = json.loads(result.stdout)
    assert figures.keys() == {"tokens_per_s", "mfu", "peak_memory_mb"} and min(figures.values()) > 0
    assert not list(tmp_path.iterdir())


@pytest.mark.processes
def test_standard_input_is_not_overwritten(trained, tmp_path):
    (path := tmp_path / "text").write_text("ten cats\n")
    with path.open() as text:
        result = subprocess.run([*SEQLOOM, "translate", trained, "-o", path], stdin=text, capture_output=True)
    assert b"both the input and the output" in result.stderr and path.read_text() == "ten cats\n"


@pytest.mark.processes
def test_the_version_is_the_installed_one():
    assert cli("--version").stdout == f"seqloom {version('seqloom')}\n"
