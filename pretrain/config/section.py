"""What the groups of settings share."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

Share = Annotated[float, Field(ge=0, lt=1)]
FILE_ONLY: dict[str, Any] = {"flag": False}  # as `json_schema_extra`: a key of a --config file, and no flag


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, use_attribute_docstrings=True, allow_inf_nan=False)
