"""Prints docs/settings.md from the types: python -m seqloom.config.reference"""

import json
from collections.abc import Iterator
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic.fields import FieldInfo

from seqloom.config.data import CorpusConfig, TokenizerFiles
from seqloom.config.schema import RunConfig
from seqloom.config.types import Section

_HEAD = """\
# Settings

Every key, as `make docs` writes it from the types in `seqloom/config/`. A default holds where neither
[the preset nor you](configuration.md) set the key.
"""
_NAMES = {
    int: "integer",
    float: "number",
    str: "text",
    bool: "`true`, `false`",
    NoneType: "",
    TokenizerFiles: "two paths",
}


def reference() -> str:
    fields = RunConfig.model_fields
    sections = {name: type(field.default) for name, field in fields.items() if isinstance(field.default, Section)}
    lines = [_HEAD, *_table("", {name: field for name, field in fields.items() if name not in sections})]
    for name, section in sections.items():
        lines += ["", f"## {name}", "", *_table(f"{name}.", section.model_fields)]
    return "\n".join(lines) + "\n"


def _table(prefix: str, fields: dict[str, FieldInfo]) -> Iterator[str]:
    yield from ("| Key | Takes | Default | Meaning |", "|---|---|---|---|")
    for name, field in fields.items():
        assert field.description, f"{prefix}{name} needs a docstring"
        takes = ", ".join(dict.fromkeys(filter(None, _kinds(field.annotation))))
        default = "" if field.default in (None, []) else json.dumps(field.default, default=str).strip('"')
        meaning = " ".join(field.description.split()).removesuffix(".")
        yield f"| `{prefix}{field.alias or name}` | {takes} | {default} | {meaning} |"


def _kinds(kind: Any) -> list[str]:
    origin = get_origin(kind)
    parts = get_args(kind)
    if origin is Annotated:
        return _kinds(parts[0])
    if origin in (Union, UnionType):
        return [name for part in parts for name in _kinds(part)]
    if origin is Literal:
        return [f"`{value}`" for value in parts]
    if origin:
        return ["list"]
    return ["corpus" if issubclass(kind, CorpusConfig) else _NAMES.get(kind, "path")]


if __name__ == "__main__":
    print(reference(), end="")
