"""Source prefixes, such as a multilingual model's language tag. Training and inference both add them here."""

from collections.abc import Iterable
from typing import NamedTuple

from seqloom.data.vocabulary import Vocabulary
from seqloom.utils.errors import SeqloomError


class SourceLine(NamedTuple):
    prefix: str
    text: str

    @property
    def joined(self) -> str:
        """The line as the tokenizer gets it."""
        return with_prefix(self.prefix, self.text)


def with_prefix(prefix: str, text: str) -> str:
    return f"{prefix} {text}" if prefix and text else text


def resolve_prefixes(
    lines: Iterable[str], vocabulary: Vocabulary, prefix: str = "", first_line: int = 1
) -> list[SourceLine]:
    """Gives each line its prefix: the one that is asked for, or else its own, or else the model's only one.

    A line that would have none of the model's prefixes is refused, since it could come out in any of its languages.
    """
    if prefix:
        if prefix not in vocabulary.prefixes and not vocabulary.accepts_any_prefix:
            known = ", ".join(filter(None, vocabulary.prefixes))
            raise SeqloomError(f"prefix: the model was trained with {known or 'none'}, not with {prefix}")
        return [SourceLine(prefix, line.strip()) for line in lines]

    longest_first = sorted(filter(None, vocabulary.prefixes), key=len, reverse=True)
    only_prefix = vocabulary.prefixes[0] if len(vocabulary.prefixes) == 1 else ""
    resolved = []
    for number, line in enumerate(map(str.strip, lines), first_line):
        own = next((each for each in longest_first if f"{line} ".startswith(f"{each} ")), "")
        source = SourceLine(own or only_prefix, line.removeprefix(own).lstrip())
        if lacks_prefix(source, vocabulary) and not vocabulary.accepts_any_prefix:
            raise SeqloomError(f"line {number}: {missing_prefix_text(vocabulary)}. Begin it with one, or set a prefix")
        resolved.append(source)
    return resolved


def lacks_prefix(source: SourceLine, vocabulary: Vocabulary) -> bool:
    return bool(source.text) and not source.prefix and "" not in vocabulary.prefixes


def missing_prefix_text(vocabulary: Vocabulary) -> str:
    return f"no prefix, though every line in training had one of {', '.join(vocabulary.prefixes)}"
