"""Reads a confidence as models and their libraries really give it."""

import contextlib
import math
from decimal import Decimal
from numbers import Real

from safepoint.core.errors import InvalidArgument

# A float32 is exact to 1.2e-7 near 1. This allows for a sum of many of them, such as the classes of a softmax.
ROUNDING_MAX = 1e-5

_EXPECTED = "`confidence` must be a number from 0 to 1, such as 0.82"


def as_confidence(value: object) -> float:
    """Return any real number from 0 to 1 as a float. A number that is outside only by rounding becomes 0 or 1."""
    if type(value) is float and 0 < value <= 1:  # Calibration reads tens of thousands.
        return value
    if isinstance(value, bool) or not isinstance(value, Real | Decimal):
        raise InvalidArgument(f"{_EXPECTED}, not a value of type {type(value).__name__}. Convert it to a float.")
    number = _to_float(value)
    if math.isnan(number):
        raise InvalidArgument(f"{_EXPECTED}, not NaN. Check how the score is computed.")
    if not -ROUNDING_MAX <= number <= 1 + ROUNDING_MAX:
        raise InvalidArgument(f"{_EXPECTED}, not {number:g}. Convert a percentage or a logit to a probability.")
    return 0.0 if number <= 0 else min(number, 1.0)


def _to_float(value: Real | Decimal) -> float:
    try:
        number = float(value)
    except OverflowError:
        return -math.inf if value < 0 else math.inf
    except ValueError:  # A signalling NaN.
        return math.nan
    if not isinstance(value, float):
        # A float32 of 0.9 widens to 0.89999998, which would miss a threshold of 0.9. Its text is what was meant.
        with contextlib.suppress(ValueError):  # A Fraction's text is "9/10".
            return float(str(value))
    return number
