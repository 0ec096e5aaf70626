"""The shape that a person's value must have, as a JSON Schema: what was declared, or else what the agent proposed."""

import re
from decimal import Decimal
from typing import Any

from safepoint.core.state.values import Json, fingerprint

Shape = dict[str, Any]

DECIMAL = re.compile(r"-?[0-9]{1,40}(\.[0-9]{1,40})?")
_DATE = re.compile(r"[12][0-9]{3}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])")
_DECLARING = frozenset({"type", "enum", "const", "anyOf", "oneOf", "allOf", "$ref"})
_PLACES_MIN = 2  # An amount of 86.4 may become 86.45.
_ITEM_SHAPES_MAX = 8


def shape_for(declared: Json, proposed: Json) -> Shape:
    """Return the declared schema, in which each part that has no type takes the shape of what was proposed."""
    root = declared if isinstance(declared, dict) else {}
    shape: Shape = _completed(root, proposed, root)
    return shape


def resolved(shape: Any, root: Shape) -> Shape:
    """Return the shape with the definition that it refers to, if that is among the root's `$defs`."""
    if not isinstance(shape, dict):
        return {}
    target = root.get("$defs", {}).get(str(shape.get("$ref")).removeprefix("#/$defs/"))
    if not isinstance(target, dict):
        return shape
    return target | {rule: each for rule, each in shape.items() if rule != "$ref"}


def _completed(declared: Any, value: Json, root: Shape) -> Any:
    if declared is False:
        return declared
    shape = resolved(declared, root)
    if not _DECLARING & shape.keys():
        return _shape_like(value) | shape
    if {} in shape.get("anyOf", ()):  # A parameter with no annotation, whose default is None.
        return shape | {"anyOf": [each or _shape_like(value) for each in shape["anyOf"]]}
    if isinstance(value, list) and shape.get("type") == "array" and not (shape.get("items") or "prefixItems" in shape):
        return shape | _shape_like(value)
    if not isinstance(value, dict) or shape.get("type") != "object" or "patternProperties" in shape:
        return shape
    fields, is_open = shape.get("properties"), shape.get("additionalProperties", True) is True
    if fields is None:
        return shape | _shape_like(value) if is_open else shape
    given = (name for name in value if name in fields or is_open)
    return shape | {"properties": fields | {name: _completed(fields.get(name), value[name], root) for name in given}}


def _shape_like(value: Json) -> Shape:
    """Return the shape of values like this: the same fields and types, no blanked text, and numbers of its sign."""
    if isinstance(value, bool):
        return {"type": "boolean"}
    if isinstance(value, int):
        return {"type": "integer", **_sign_of(value)}
    if isinstance(value, float):
        return {"type": "number", **_like_number(Decimal(repr(value)))}
    if isinstance(value, str):
        if "." in value and DECIMAL.fullmatch(value):
            return {"type": "string", "format": "decimal", **_like_number(Decimal(value))}
        if _DATE.fullmatch(value):
            return {"type": "string", "format": "date"}
        return {"type": "string", "minLength": 1} if value else {"type": "string"}
    if isinstance(value, list):
        shapes = list({fingerprint(each): each for each in map(_shape_like, value)}.values())
        if not 0 < len(shapes) <= _ITEM_SHAPES_MAX:
            return {"type": "array"}
        return {"type": "array", "items": shapes[0] if len(shapes) == 1 else {"anyOf": shapes}}
    if not isinstance(value, dict):
        return {}
    fields = {name: _shape_like(each) for name, each in value.items()}
    rules = {"properties": fields, "required": list(value), "additionalProperties": False} if value else {}
    return {"type": "object", **rules}


def _sign_of(number: int | Decimal) -> Shape:
    return {"minimum": 0} if number >= 0 else {"maximum": 0}


def _like_number(number: Decimal) -> Shape:
    step = float(f"1e-{max(_PLACES_MIN, -int(number.as_tuple().exponent))}")
    return _sign_of(number) | ({"multipleOf": step} if step else {})
