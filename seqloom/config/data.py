"""The `data` section: which corpora, and how they are mixed, filtered and tokenized."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    PlainValidator,
    PositiveFloat,
    StringConstraints,
    TypeAdapter,
    ValidatorFunctionWrapHandler,
    field_validator,
    model_validator,
)

from seqloom.config.types import Count, Fraction, Location, Section

RESERVED_TOKENS = 4 + 256 + 1  # special symbols, bytes and the space
_DEFAULT_MAX_RATIO = 5.0


def _encoding(name: str) -> str:
    try:
        "a".encode(name)
    except LookupError:
        raise ValueError(f"'{name}' is not an encoding, such as latin-1, cp1252, gb18030 or utf-16") from None
    return name


def _symbol(symbol: str) -> str:
    if not re.fullmatch(r"[^\s▁]+", symbol) or re.fullmatch(r"<(pad|s|/s|unk|0x[0-9A-F]{2})>", symbol):
        raise ValueError(f"{symbol!r} cannot be reserved: it is blank, has a space, or is SentencePiece's own")
    return symbol


def _dataset(name: str) -> str:
    folder = Path(name).expanduser()
    return str(folder.absolute()) if folder.is_dir() else name


Encoding = Annotated[str, AfterValidator(_encoding)]
Column = Annotated[int | str, BeforeValidator(lambda name: int(name) if re.fullmatch(r"\d+", str(name)) else name)]


class CorpusConfig(Section):
    name: Annotated[str, StringConstraints(pattern=r"^[\w.+-]+$")] | None = None
    prefix: Annotated[str, StringConstraints(strip_whitespace=True)] = ""
    weight: PositiveFloat | None = None


class TextFiles(CorpusConfig):
    source: Location | None = None
    target: Location | None = None
    encoding: Encoding = "utf-8"


class Columns(CorpusConfig):
    source: Column | None = None
    target: Column | None = None

    @model_validator(mode="after")
    def _check_columns(self) -> Self:
        if self.source == self.target is not None:
            raise ValueError(f"source and target are the same column, {self.source}")
        return self


class Table(Columns):
    path: Location
    format: str | None = None  # a key of `data.sources.formats.FORMATS`
    encoding: Encoding = "utf-8"
    header: bool | None = None
    delimiter: Annotated[str, StringConstraints(pattern=r'^[^"\r\n]$')] | None = None
    quoted: bool | None = None
    ragged: bool = False


class Dataset(Columns):
    dataset: Annotated[str, AfterValidator(_dataset)]
    subset: str | None = None
    split: str | None = None
    revision: str | None = None


def _corpus(value: Any) -> Any:
    """Validates a corpus as the class that its keys show. A union would report the errors of all its members."""
    if isinstance(value, CorpusConfig):
        return value
    value = {"path": value} if isinstance(value, str | Path) else value
    keys = value if isinstance(value, Mapping) else ()
    if "dataset" in keys:
        return Dataset.model_validate(value)
    if "path" in keys:
        return Table.model_validate(value)
    return TextFiles.model_validate(value)


AnyCorpus = TextFiles | Table | Dataset
_SEVERAL: TypeAdapter[list[AnyCorpus]] = TypeAdapter(
    Annotated[list[Annotated[AnyCorpus, PlainValidator(_corpus)]], Field(min_length=1)]
)


def listed(corpora: AnyCorpus | list[AnyCorpus] | str | None) -> list[AnyCorpus]:
    """The corpora that a setting names, as a list."""
    if isinstance(corpora, list):
        return corpora
    return [corpora] if isinstance(corpora, AnyCorpus) else []


class TokenizerFiles(Section):
    source: Location
    target: Location


class DataConfig(Section):
    train: AnyCorpus | list[AnyCorpus] | Literal["synthetic"] | None = None
    """A [corpus](data.md#corpora), [several](data.md#mixing), or `synthetic`."""
    valid: AnyCorpus | list[AnyCorpus] | None = None
    """A corpus, or several named ones. Without it, pairs are [held out](data.md#validation)."""
    temperature: PositiveFloat | None = None
    """Mixes corpora in proportion to size^(1/temperature)."""
    stream: bool = False
    """Train [straight from the text](data.md#streaming), with no store."""
    cache: Location | None = None
    """Where the tokenizer and the store are kept, instead of `out`/cache. Runs can share it."""
    vocab_size: Annotated[Count, Field(ge=300)] = 8000
    """The most subwords in a vocabulary; at least 300."""
    vocabulary: Literal["joint", "separate"] = "joint"
    """One vocabulary, or one for each side."""
    tokenizer: Location | TokenizerFiles | None = None
    """Your own SentencePiece model, or `{source: FILE, target: FILE}`, instead of a new one."""
    symbols: list[Annotated[str, AfterValidator(_symbol)]] = []  # noqa: RUF012
    """Symbols that stay whole, such as `[<sep>, <url>]`. With `model.init`, those that it lacks are added."""
    subword_sampling: Fraction = 0.0
    """The chance that a subword is split in two each time that it is read."""
    max_length: Annotated[Count, Field(ge=2)] = 256
    """The most tokens on either side of a training pair, EOS included."""
    max_ratio: Annotated[float, Field(gt=1)] | Literal["auto"] | None = "auto"
    """The [length ratio](data.md#filters) past which a pair is dropped; `null` is no limit. `auto` is 5, or what the
    run being resumed or forked had."""
    allow_shifted: bool = False
    """Train even though a corpus's sides look [shifted or unrelated](data.md#seqloom-data), as dialogue may."""
    deduplicate: bool = False
    """Keep only the first of equal pairs."""

    @property
    def ratio_limit(self) -> float | None:
        return _DEFAULT_MAX_RATIO if self.max_ratio == "auto" else self.max_ratio

    @property
    def prefixes(self) -> tuple[str, ...]:
        """The prefixes of the training corpora. A corpus without one counts as ''."""
        return tuple(dict.fromkeys(corpus.prefix for corpus in listed(self.train))) or ("",)

    @property
    def reserved(self) -> list[str]:
        """The tokens that stay whole: `symbols`, and tags in prefixes. A plain word would be cut out of longer ones."""
        words = " ".join(self.prefixes).split()
        return list(dict.fromkeys([*self.symbols, *(word for word in words if re.fullmatch(r"[\W_].+[\W_]", word))]))

    @property
    def columns(self) -> dict[str, Any]:
        """The column settings of the first training corpus, which a test set is likely to share."""
        first = next(iter(listed(self.train)), None)
        keys = {"source", "target", "header"} if isinstance(first, Columns) else set()
        return first.model_dump(include=keys, exclude_none=True) if first else {}

    @property
    def tokenizer_files(self) -> list[Path]:
        """The user's own tokenizer files: one for both sides, or the source's and the target's."""
        if isinstance(self.tokenizer, TokenizerFiles):
            return [self.tokenizer.source, self.tokenizer.target]
        return [self.tokenizer] if self.tokenizer else []

    @field_validator("train", "valid", mode="wrap")
    @classmethod
    def _one_or_several(cls, value: Any, otherwise: ValidatorFunctionWrapHandler) -> Any:
        if value in (None, "synthetic"):
            return otherwise(value)
        if isinstance(value, Mapping) and value and all(isinstance(each, Mapping) for each in value.values()):
            value = [{"name": name, **corpus} for name, corpus in value.items()]
        if not isinstance(value, list | tuple):
            return _corpus(value)
        corpora = _SEVERAL.validate_python(value)
        names = [corpus.name or str(number) for number, corpus in enumerate(corpora, 1)]
        if twice := [name for name in names if names.count(name) > 1]:
            raise ValueError(f"two corpora are named {twice[0]}")
        return corpora

    @model_validator(mode="after")
    def _check_combinations(self) -> Self:
        refusals = {
            "deduplicate needs the whole corpus, so not stream": self.stream and self.deduplicate,
            "temperature needs the corpora's sizes: with stream, give each a weight": self.stream and self.temperature,
            "a validation set has no weight": any(corpus.weight for corpus in listed(self.valid)),
            "separate vocabularies need tokenizer: {source: FILE, target: FILE}": (
                self.vocabulary == "separate" and len(self.tokenizer_files) == 1
            ),
            f"vocab_size leaves no room for words beside {len(self.reserved)} symbols": (
                not self.tokenizer and self.vocab_size < RESERVED_TOKENS + len(self.reserved) + 8
            ),
        }
        for reason, applies in refusals.items():
            if applies:
                raise ValueError(reason)
        for symbol in self.reserved:
            _symbol(symbol)
        return self
