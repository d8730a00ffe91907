"""The kinds of value that settings have."""

from pathlib import Path
from typing import Annotated

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, TypeAdapter

# Through float, so that `1e5` is a count too; a fraction is still refused.
Count = Annotated[int, Field(gt=0), BeforeValidator(TypeAdapter(float).validate_python)]
Fraction = Annotated[float, Field(ge=0, lt=1)]
Location = Annotated[Path, AfterValidator(lambda path: path.expanduser().absolute())]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)
