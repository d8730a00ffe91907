"""The types of value that settings have."""

import re
from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

ARTIFACT = "wandb://"  # begins the name of a W&B artifact, where a folder could stand

# Through float, so that `1e5` is a count too; a fraction is still refused.
Count = Annotated[int, Field(gt=0), BeforeValidator(TypeAdapter(float).validate_python)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Section(BaseModel):
    """A group of settings. It cannot be changed, and refuses unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True)


def is_hub_name(name: object) -> bool:
    """Whether `name` is OWNER/NAME[@REVISION] on the Hugging Face hub.

    If OWNER is `runs` or an existing folder it is a path, so that a mistyped path is not sent to the hub.
    """
    found = isinstance(name, str) and re.fullmatch(r"(\w[\w.-]*)/\w[\w.-]*(@\S+)?", name)
    return bool(found and found[1] != "runs" and not Path(found[1]).exists())


def model_name(name: str) -> str:
    """A W&B artifact or a hub name as it is, and a path made absolute."""
    if name.startswith(ARTIFACT) or is_hub_name(name):
        return name
    return str(Path(name).expanduser().absolute())
