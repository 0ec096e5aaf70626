"""Prices a model call. Prices come only from the policy file, so a model that it does not list has no known cost."""

import math
import numbers
from collections.abc import Mapping
from decimal import Decimal
from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

from safepoint.core.errors import InvalidArgument
from safepoint.core.log.usage import MODEL_CHARS_MAX, ModelUsage
from safepoint.core.names import check_name

# Of one call, and far above any real one.
TOKENS_MAX = 10**12
COST_MAX = 10**9

PerMillion = Annotated[float, Field(ge=0, le=COST_MAX, strict=True, allow_inf_nan=False)]


class Price(BaseModel):
    """What a million tokens of a model cost. Tokens read from or written to a cache cost `input`, unless stated."""

    model_config = ConfigDict(extra="forbid", frozen=True)

    input: PerMillion
    output: PerMillion
    cached_input: PerMillion | None = None
    cache_write: PerMillion | None = None

    def of(self, input_tokens: int, output_tokens: int, cached_tokens: int = 0, cache_write_tokens: int = 0) -> float:
        """Return a call's cost. `input_tokens` includes both sorts of cached tokens."""
        parts = (
            (max(0, input_tokens - cached_tokens - cache_write_tokens), self.input),
            (cached_tokens, self.cached_input),
            (cache_write_tokens, self.cache_write),
            (output_tokens, self.output),
        )
        return min(sum(count * (self.input if price is None else price) for count, price in parts) / 1e6, COST_MAX)


def stated_usage(
    prices: Mapping[str, Price], model: str, input_tokens: int, output_tokens: int, cached_tokens: int, cost: object
) -> ModelUsage:
    """Check the arguments of a call of `usage`, and price them unless `cost` is given."""
    if len(check_name(model, "model's name")) > MODEL_CHARS_MAX:
        raise InvalidArgument(f"A model's name may have up to {MODEL_CHARS_MAX} characters.")
    read, written = _tokens(input_tokens, "input_tokens"), _tokens(output_tokens, "output_tokens")
    if (cached := _tokens(cached_tokens, "cached_tokens")) > read:
        raise InvalidArgument("`cached_tokens` is more than `input_tokens`, which must include them.")
    price = prices.get(model)
    known = _cost(cost) if cost is not None else price.of(read, written, cached) if price else None
    return ModelUsage(
        model=str.__str__(model),
        calls=1,
        input_tokens=read,
        output_tokens=written,
        cached_tokens=cached,
        cost=known or 0.0,
        priced_calls=int(known is not None),
    )


def _tokens(count: object, what: str) -> int:
    if isinstance(count, bool) or not isinstance(count, numbers.Integral) or not 0 <= int(count) <= TOKENS_MAX:
        raise InvalidArgument(f"`{what}` must be a whole number from 0 to {TOKENS_MAX:,}.")
    return int(count)


def _cost(cost: object) -> float:
    is_number = isinstance(cost, numbers.Real | Decimal) and not isinstance(cost, bool)
    if not 0 <= (amount := float(cost) if is_number else math.nan) <= COST_MAX:  # type: ignore[arg-type]
        raise InvalidArgument(f"`cost` must be a number from 0 to {COST_MAX:,}, or None for the policy's price.")
    return amount
