"""What one check of `seqloom doctor` has found."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A `problem` would stop or spoil a run. A `note` is worth knowing."""

    level: Literal["ok", "note", "problem"]
    topic: str
    text: str
    remedy: str = ""

    def __str__(self) -> str:
        line = f"{self.level.upper() if self.level == 'problem' else self.level:8}{self.topic}: {self.text}"
        return f"{line}\n{'':8}To mend it: {self.remedy}" if self.remedy else line
