"""The manual's commands run, and its links lead somewhere."""

import re
import shlex
import shutil
from pathlib import Path

import pytest
from examples import write_examples
from stock import save_t5
from support import ROOT, write_corpus
from typer.testing import CliRunner

from seqloom.launch.cli import app

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
QUICK = ["train.steps=2", "train.batch_tokens=128", "data.vocab_size=400", "data.max_length=48", "wandb.mode=disabled"]
PLACEHOLDERS = {r" \[[^ ]*[^]]*\]…?(?= |$)": "", "MODEL…?": "runs/demo", "CONFIG": "tiny", "google-t5/t5-small": "t5"}
PLACEHOLDERS[r"(?<=yaml) train\.minutes=2"] = ""


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", page.read_text(), re.DOTALL)


def commands(page):
    """Launchers have tests of their own, and artifacts need a server."""
    for line in "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines():
        if line.startswith("seqloom ") and "wandb://" not in line:
            for pattern, value in PLACEHOLDERS.items():
                line = re.sub(pattern, value, line)
            words = shlex.split(line, comments=True)[1:]
            more = {"train": QUICK, "submit": ["--dry-run"], "bench": ["--seconds=0"]}
            yield words + more.get(words[0], [])


@pytest.fixture(scope="module")
def home(pairs, trained, tmp_path_factory):
    """The files that the pages speak of."""
    folder = tmp_path_factory.mktemp("home")
    for stem, some in {
        "train": pairs[:200],
        "val": pairs[200:204],
        "test": pairs[204:208],
        "mono": pairs[208:230],
    }.items():
        write_corpus(folder / stem, some)[1].rename(folder / f"{stem}.de")
    (folder / "pictures").mkdir()
    write_examples(folder / "pictures", [source for source, _ in pairs[:200]])
    (folder / "pictures/valid").rename(folder / "pictures/test")
    for split, kind in ((split, kind) for split in ("train", "valid") for kind in ("csv", "conllu")):
        text = (folder / f"pictures/{split}.{kind}").read_text().replace("text,kind", "text,category")
        (folder / f"{split.replace('valid', 'test')}.{kind}").write_text(text)
    for name in ("questions.txt", "prompts.txt"):
        shutil.copy(folder / "test.en", folder / name)
    (folder / "en-de.yaml").write_text(blocks(ROOT / "docs/configuration.md", "yaml")[0])
    save_t5(folder / "t5", [*pairs[:200], ("translate English to German:", "")])
    shutil.copytree(trained, folder / "runs/demo")
    return folder


def pages_with_commands():
    for page in PAGES:
        names = {words[0] for words in commands(page)}
        if names:  # `doctor` starts two ranks
            yield pytest.param(page, id=page.stem, marks=[pytest.mark.processes] if "doctor" in names else [])


@pytest.mark.parametrize("page", list(pages_with_commands()))
def test_the_commands_run(home, trained, tmp_path, monkeypatch, page):
    monkeypatch.chdir(shutil.copytree(home, tmp_path / "home"))
    if page.stem not in ("README", "tutorial"):  # these train it
        shutil.copytree(trained, "runs/en-de")
    if page.stem == "tutorial":
        Path("en-de.yaml").write_text(blocks(page, "yaml")[0])
    for words in commands(page):
        result = CliRunner().invoke(app, words, catch_exceptions=False)
        assert result.exit_code == 0, (words, result.output)
    if page.stem != "training":  # its code trains the demo, which the slow tier does
        for code in blocks(page, "python"):
            exec(code, {})


def test_the_walk_through_the_model_prints_what_it_says(capsys):
    code = "\n".join(blocks(ROOT / "docs/model.md", "python"))
    exec(code, {})
    promised = re.findall(r"^print\(.*  # (.*)$", code, re.MULTILINE)
    assert capsys.readouterr().out.splitlines() == promised != []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / name if name else page
        assert path.exists(), name
        if anchor:
            titles = re.findall(r"^#+ (.*)", path.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles], name
    assert page == PAGES[0] or f"docs/{page.name}" in PAGES[0].read_text()
