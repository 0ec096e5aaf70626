"""The base of the models that a snapshot stores."""

from pydantic import BaseModel, ConfigDict


class Stored(BaseModel):
    """Refuses an unknown field, which a later release wrote and this one would leave out of its next snapshot."""

    model_config = ConfigDict(extra="forbid")
