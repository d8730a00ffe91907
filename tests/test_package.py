import ast
import os
import subprocess
import sys
import tomllib

import pytest
from support import ROOT, cli, metrics

# Each part may import from those after it.
ORDER = [
    "launch",
    "diagnostics",
    "trainer",
    "loading",
    "tracking",
    "interop",
    "inference",
    "tasks",
    "generation|metrics",
    "model|data",
    "batch",
    "config|device",
    "utils",
]
PARALLELISM = {"distributed", "engine"}
CONFINED = {"accelerate": PARALLELISM, "deepspeed": PARALLELISM, "torch.distributed": PARALLELISM, "wandb": {"wandb"}}


def imports(path):
    for node in ast.walk(ast.parse(path.read_bytes())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def test_imports_point_one_way():
    level = {part: index for index, parts in enumerate(ORDER) for part in parts.split("|")}
    for path in (ROOT / "seqloom").rglob("[!_]*.py"):
        part = path.relative_to(ROOT / "seqloom").parts[0].removesuffix(".py")
        for name in imports(path):
            if name.startswith("seqloom.") and name != "seqloom.SeqloomError":
                other = name.split(".")[1]
                assert other == part or level[other] > level[part], f"{path} imports {name}"
            assert all(homes & set(path.parts) for library, homes in CONFINED.items() if name.startswith(library)), path


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_demo_reaches_90_bleu_outside_the_checkout(tmp_path, origin):
    """The git URL installs the last commit."""

    def pip(*arguments):
        result = cli(*arguments, "--no-deps", command=[sys.executable, "-m", "pip"])
        assert result.returncode == 0, result.stderr

    if origin == "wheel":
        pip("wheel", ROOT, "--wheel-dir", tmp_path)
    site = tmp_path / "site"
    pip("install", next(tmp_path.glob("*.whl"), f"git+{ROOT.as_uri()}"), "--target", site)
    outside = {"cwd": tmp_path, "env": os.environ | {"PYTHONPATH": str(site)}}
    where = "from seqloom.config.loading import presets; print(presets()['demo'])"
    assert cli("-c", where, command=[sys.executable], **outside).stdout.startswith(str(site))

    installed = {"command": [site / "bin" / "seqloom"], **outside}
    assert cli("train", "demo", **installed).returncode == 0
    assert metrics(tmp_path / "runs/demo")[-1]["valid/bleu"] > 90
    assert cli("translate", "runs/demo", stdin="March 3, 1987", **installed).stdout == "一九八七年三月三日\n"


@pytest.mark.slow
def test_the_lowest_allowed_versions_work(tmp_path):
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    required = [*project["dependencies"], *project["optional-dependencies"]["export"]]
    python = tmp_path / "bin/python"
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    lowest = [each.replace(">=", "==") for each in required]
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--only-binary=:all:", *lowest, "pytest"], check=True)
    subprocess.run([python, "-m", "pip", "install", "--quiet", "--no-deps", "--editable", ROOT], check=True)
    some = ["cli", "config", "sources", "stored", "export", "diagnosis", "training"]
    tests = [f"tests/test_{name}.py" for name in some]
    subprocess.run([python, "-m", "pytest", "-q", *tests], cwd=ROOT, check=True)
