"""Layers a preset, a YAML file and `key=value` overrides into one checked `RunConfig`."""

import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from difflib import get_close_matches
from functools import reduce
from pathlib import Path
from typing import Any, get_args

import yaml
from pydantic import ValidationError

from seqloom.config.peer_names import answer_for
from seqloom.config.schema import RunConfig
from seqloom.config.types import Section
from seqloom.utils.errors import SeqloomError
from seqloom.utils.files import read_json

ConfigSource = str | Path | Mapping[str, Any] | RunConfig

_NULL = re.compile(r"^(?:~|null|)$")
_FINE_TUNING = "finetune"
# Two ways to say one thing: the later layer's way holds.
_ALTERNATIVES = {"lr": "lr_factor", "lr_factor": "lr"}
# What runs did before a key existed, where its default now does otherwise.
_STORED_DEFAULTS = {"data": {"max_ratio": None}, "train": {"best_by": "bleu"}}


class _TextLoader(yaml.SafeLoader):
    """Leaves scalars as text for the schema to type: YAML would misread `1e-4`, `007` and `no`."""

    yaml_implicit_resolvers = {}  # noqa: RUF012

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        names = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in names[:index]:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is set twice", problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


_TextLoader.add_implicit_resolver("tag:yaml.org,2002:null", _NULL, ["~", "n", ""])


def load_config(source: ConfigSource, overrides: Iterable[str] = ()) -> RunConfig:
    """Merges the preset, the user's settings and the overrides, in that order, and checks the result."""
    if isinstance(source, RunConfig):
        own = source.as_dict()
    elif isinstance(source, Mapping):
        own = dict(source)
    else:
        path = Path(source).expanduser()
        own = {"out": f"runs/{path.stem}"} | (_read(path) if path.is_file() else {"preset": str(source)})
        if _is_a_runs_own(path, own["out"]):  # the run may have been copied or moved since it wrote that
            own["out"] = path.parent
    name = own.pop("preset", None)
    layers = [own, *map(_parse_override, overrides)]
    preset = _read(_preset(str(name))) if name else {}
    model = reduce(_merge, layers).get("model")
    if isinstance(model, Mapping) and model.get("init"):
        preset = _merge(preset | {"model": {}}, _read(_preset(_FINE_TUNING)))
    elif name == _FINE_TUNING:
        raise SeqloomError(f"{name} needs model.init: a run, or a Hugging Face model's name or folder")
    return check(RunConfig, reduce(_merge, layers, preset))


def check[S: Section](kind: type[S], settings: Mapping[str, Any]) -> S:
    """Build `kind` from `settings`, or say which keys are wrong."""
    try:
        return kind.model_validate(settings)
    except ValidationError as error:
        raise SeqloomError(_explain(error, _known_keys(kind))) from None


def stored_config(settings: dict[str, Any]) -> RunConfig:
    """The settings that a run recorded, in this release or an earlier one."""
    return check(RunConfig, _merge(_STORED_DEFAULTS, settings))


def dump_config(config: RunConfig) -> str:
    return yaml.safe_dump(config.as_dict(), sort_keys=False, allow_unicode=True)


def presets() -> dict[str, Path]:
    package = Path(__file__).parent
    in_wheel = package / "presets"
    in_checkout = package.parents[1] / "configs"
    return {path.stem: path for path in sorted((in_wheel if in_wheel.is_dir() else in_checkout).glob("*.yaml"))}


def _is_a_runs_own(path: Path, out: object) -> bool:
    """Whether `path` is a run folder's config.yaml, whose `out` nobody has edited."""
    with suppress(OSError, SeqloomError, KeyError, TypeError):
        return path.name == "config.yaml" and read_json(path.with_name("run.json"))["config"]["out"] == out
    return False


def _preset(name: str) -> Path:
    if name not in (known := presets()):
        raise SeqloomError(f"{name} is neither a file nor a preset ({', '.join(known)})")
    return known[name]


def _read(path: Path) -> dict[str, Any]:
    settings = _parse_yaml(path.read_bytes(), str(path)) or {}
    if not isinstance(settings, dict):
        raise SeqloomError(f"{path} must hold `key: value` lines")
    # A section whose keys are all commented out reads as null.
    return {key: value for key, value in settings.items() if value is not None or key not in RunConfig.model_fields}


def _parse_yaml(text: str | bytes, origin: str) -> Any:
    try:
        return yaml.load(text, _TextLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise SeqloomError(f"{origin}{line}: {error.problem}") from None
    except yaml.YAMLError as error:
        raise SeqloomError(f"{origin} is not UTF-8 text: {error}") from None


def parse_value(text: str, origin: str) -> Any:
    """A value from the command line. It stays text, unless it is null or YAML in brackets."""
    if _NULL.match(text) or text[0] + text[-1] in ("{}", "[]"):
        return _parse_yaml(text, origin)
    return text


def _parse_override(override: str) -> dict[str, Any]:
    key, equals, text = override.partition("=")
    if not equals or not key:
        raise SeqloomError(f"'{override}' is not of the form key=value, such as train.steps=500")
    value = parse_value(text, override)
    for name in reversed(key.split(".")):
        value = {name: value}
    return value


def _merge(base: Mapping[str, Any], layer: Mapping[str, Any]) -> dict[str, Any]:
    merged = {key: value for key, value in base.items() if layer.get(_ALTERNATIVES.get(key, "")) is None}
    for key, value in layer.items():
        below = merged.get(key)
        if key in ("train", "valid") and isinstance(below, str) and below != "synthetic":
            below = {"path": below}
        if isinstance(value, Mapping) and isinstance(below, list):
            value = _merge_corpora(below, value)
        elif isinstance(value, Mapping):
            whole_corpus = {"source", "target"} <= value.keys()
            value = _merge(below if isinstance(below, Mapping) and not whole_corpus else {}, value)
        if key == "steps":  # the later holds within a layer too
            merged.pop("minutes", None)
        merged[key] = value
    return merged


def _merge_corpora(corpora: list[Any], layer: Mapping[str, Any]) -> Any:
    """`data.train.news.weight=2` changes the corpus of that name or number. Anything else replaces the list."""
    if not all(isinstance(each, Mapping) for each in (*corpora, *layer.values())):
        return dict(layer)
    named = {corpus.get("name") or str(number): corpus for number, corpus in enumerate(corpora, 1)}
    return _merge(named, layer)


def _explain(error: ValidationError, known: list[str]) -> str:
    problems: dict[str, str] = {}
    for problem in error.errors():
        key = ".".join(str(part + 1) if isinstance(part, int) else part for part in problem["loc"])
        if problem["type"] == "extra_forbidden":
            for unknown in _keys_within(key, problem["input"], known):
                problems[unknown] = f"unknown key{_suggestion(_unnumbered(unknown), known)}"
        elif problem["type"] == "missing":
            problems[key] = "is missing"
        elif problem["type"] == "value_error":
            problems[key] = problem["msg"].removeprefix("Value error, ")
        else:
            while _unnumbered(key) not in known and "." in key:  # drop the name of a union's member
                key = key.rpartition(".")[0]
            wanted = "should hold keys and values" if problem["type"] == "model_type" else problem["msg"]
            problems.setdefault(key, f"{wanted.removeprefix('Input ')}, not {problem['input']!r}")
    return "\n".join(f"{key}: {message}" if key else message for key, message in problems.items())


def _known_keys(kind: type[Section]) -> list[str]:
    keys = []
    for name, field in kind.model_fields.items():
        keys.append(key := field.alias or name)
        for member in (field.annotation, *get_args(field.annotation)):
            if isinstance(member, type) and issubclass(member, Section):
                keys += [f"{key}.{inner}" for inner in _known_keys(member)]
    return list(dict.fromkeys(keys))


def _keys_within(key: str, value: Any, known: list[str]) -> list[str]:
    """An unknown section, such as Eole's `training`, is answered key by key if a peer's names are among them."""
    inner = [f"{key}.{name}" for name in value] if isinstance(value, Mapping) and "out" in known else []
    return inner if any(map(answer_for, inner)) else [key]


def _unnumbered(key: str) -> str:
    return re.sub(r"\.\d+", "", key)


def _suggestion(key: str, known: list[str]) -> str:
    if key in known:
        return " for this kind of corpus; a table has a `path`, and a Hugging Face data set a `dataset`"
    misplaced = [other for other in known if other.rpartition(".")[2] == key.rpartition(".")[2]]
    is_of_a_run = "out" in known
    if is_of_a_run and not misplaced and (answer := answer_for(key)):
        return f"; {answer}"
    near = get_close_matches(key, misplaced or known, n=1, cutoff=0 if misplaced else 0.6)
    return f"; did you mean {near[0]}?" if near else ""
