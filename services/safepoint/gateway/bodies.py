"""Reads a JSON body, within the bound on nesting."""

from pydantic_core import from_json

from safepoint.core.limits import DEPTH_MAX
from safepoint.core.state.values import Json
from safepoint.gateway.problems import Refused

# A value that is as deep as the SDK allows sits a few levels down in a request.
NESTING_MAX = DEPTH_MAX + 8


def parse_json(body: bytes | str) -> Json:
    try:
        # Unlike orjson, this parser keeps a huge integer whole, so that it is refused later and not rounded now.
        parsed = from_json(body, allow_inf_nan=False)
    except ValueError as error:
        if "recursion limit" in str(error):
            raise _too_deep() from None
        raise Refused(422, "invalid_json", f"The body is not JSON in UTF-8: {error}.") from None
    level = [parsed]
    for _ in range(NESTING_MAX + 1):
        level = [each for each in level if isinstance(each, dict | list)]
        if not level:
            return parsed
        level = [item for each in level for item in (each.values() if isinstance(each, dict) else each)]
    raise _too_deep()


def _too_deep() -> Refused:
    return Refused(422, "nested_too_deep", f"The body is nested more than {NESTING_MAX} deep. Flatten it.")
