"""A type for a model's structured output, which holds what a claim needs."""

import re
from typing import Any, Generic, TypedDict, TypeVar

from pydantic import BaseModel, ConfigDict, Field, field_validator

from safepoint.core.evidence.matching import Excerpt
from safepoint.core.evidence.sources import TRANSCRIPT
from safepoint.core.log.records import Evidence

Value = TypeVar("Value")

_SCHEMA_NAME_CHARS_MAX = 64


class ClaimArguments(TypedDict):
    value: Any
    confidence: float
    evidence: list[Evidence]


# The docstring and the descriptions are in the JSON Schema, so the model reads them. The quote is first, so that the
# model writes it before the value. Strict structured output needs every field to be required.
class Inference(BaseModel, Generic[Value]):
    """A value that was inferred, with the words that support it and how sure the inference is."""

    model_config = ConfigDict(extra="forbid", hide_input_in_errors=True)

    quote: str = Field(
        description="The words of the customer or of a tool's result that support the value, copied exactly. "
        "Never your own words. Empty if there are none."
    )
    value: Value
    confidence: float = Field(description="The probability that the value is right, from 0 to 1.")

    @field_validator("confidence")
    @classmethod
    def _is_a_probability(cls, confidence: float) -> float:
        """Check the range here and not in the schema, as some providers refuse `minimum` and `maximum`."""
        if not 0 <= confidence <= 1:
            raise ValueError("it must be from 0 to 1")
        return confidence

    def as_claim(self, source: str = TRANSCRIPT, *, confidence: float | None = None) -> ClaimArguments:
        """Return the arguments for `claim(field, **...)`. `confidence` replaces the one that the model stated.

        An empty quote gives no evidence, so the gate holds the claim.
        """
        return ClaimArguments(
            value=self.model_dump(mode="json")["value"],
            confidence=self.confidence if confidence is None else confidence,
            evidence=[Evidence(source=source, excerpt=self.quote)] if Excerpt.of(self.quote).parts else [],
        )

    @classmethod
    def model_parametrized_name(cls, params: tuple[Any, ...]) -> str:
        """Name `Inference[str]` without brackets, which OpenAI refuses in a schema's name."""
        name = re.sub(r"[^A-Za-z0-9]+", "_", super().model_parametrized_name(params))
        return name[:_SCHEMA_NAME_CHARS_MAX].strip("_")
