"""What a run's model calls used, in tokens and money.

Usage is not customer content. It holds only models' names and counts, and travels unencrypted in headers and heads.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Annotated

from pydantic import Field

# Usage is in every copy of the head. The fold enforces this bound, so it is part of the stored format.
MODELS_MAX = 16
OTHER_MODELS = "other"
MODEL_CHARS_MAX = 200
# Totals stop here, so that they stay exact in JSON and fit a column.
TOTAL_MAX = 2**53
_COST_DIGITS = 12

Total = Annotated[int, Field(ge=0, le=TOTAL_MAX)]


@dataclass(frozen=True, slots=True, kw_only=True)
class Usage:
    """A sum of model calls. `input_tokens` includes `cached_tokens`, and `cost` covers only the `priced_calls`."""

    calls: Total = 0
    input_tokens: Total = 0
    output_tokens: Total = 0
    cached_tokens: Total = 0
    cost: Annotated[float, Field(ge=0, le=TOTAL_MAX)] = 0.0
    priced_calls: Total = 0

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(
            calls=min(self.calls + other.calls, TOTAL_MAX),
            input_tokens=min(self.input_tokens + other.input_tokens, TOTAL_MAX),
            output_tokens=min(self.output_tokens + other.output_tokens, TOTAL_MAX),
            cached_tokens=min(self.cached_tokens + other.cached_tokens, TOTAL_MAX),
            cost=min(round(self.cost + other.cost, _COST_DIGITS), TOTAL_MAX),
            priced_calls=min(self.priced_calls + other.priced_calls, TOTAL_MAX),
        )

    @property
    def unpriced_calls(self) -> int:
        return max(0, self.calls - self.priced_calls)

    @property
    def known_cost(self) -> float | None:
        """The cost, or None if some call had no price."""
        return None if self.unpriced_calls else self.cost


@dataclass(frozen=True, slots=True, kw_only=True)
class ModelUsage(Usage):
    """What one call of a model used, or several calls."""

    model: Annotated[str, Field(min_length=1, max_length=MODEL_CHARS_MAX, pattern=r"^[^\x00]*$")]

    @property
    def tokens(self) -> tuple[int, int]:
        return self.input_tokens, self.output_tokens


def total(usages: Iterable[Usage]) -> Usage:
    return sum(usages, Usage())


def add_usage(by_model: dict[str, Usage], added: Iterable[ModelUsage]) -> None:
    """Add to each model's total. Models after the first `MODELS_MAX` share one."""
    for each in added:
        model = each.model if each.model in by_model or len(by_model) < MODELS_MAX else OTHER_MODELS
        by_model[model] = by_model.get(model, Usage()) + each
