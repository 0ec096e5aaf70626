import math
from decimal import Decimal
from fractions import Fraction
from numbers import Real

import pytest

from safepoint.core.confidence import as_confidence
from safepoint.core.errors import InvalidArgument


@Real.register
class Float32:
    """Behaves as numpy.float32(0.9) does: it is a registered Real, and no float."""

    def __float__(self):
        return 0.8999999761581421

    def __str__(self):
        return "0.9"


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        (0.82, 0.82),
        (1, 1.0),
        (Decimal("0.82"), 0.82),
        (Fraction(3, 4), 0.75),
        (Float32(), 0.9),
        (1.0000001192092896, 1.0),
        (Decimal("1.000001"), 1.0),
        (-1e-9, 0.0),
        (-0.0, 0.0),
    ],
)
def test_any_real_number_becomes_a_float_from_0_to_1(given, expected):
    assert repr(as_confidence(given)) == repr(expected)


@pytest.mark.parametrize(
    ("given", "cause"),
    [
        (True, "type bool"),
        ("0.82", "type str"),
        (None, "type NoneType"),
        (0.5j, "type complex"),
        (math.nan, "NaN"),
        (Decimal("sNaN"), "NaN"),
        (math.inf, "inf"),
        (Fraction(10**400), "inf"),
        (1.001, "1.001"),
        (-0.001, "-0.001"),
        (82, "82. Convert a percentage"),
    ],
)
def test_anything_else_is_refused_with_its_cause(given, cause):
    with pytest.raises(InvalidArgument, match=f"from 0 to 1.*{cause}"):
        as_confidence(given)
