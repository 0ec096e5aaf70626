"""Turns declared types into the JSON Schema that is recorded with a request, for checking a person's answer."""

import dataclasses
import functools
from typing import Any

from pydantic import BaseModel, PydanticUserError, TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue
from pydantic_core import core_schema

from safepoint.core.errors import UnstorableValue
from safepoint.core.state.values import Json, through_json

_BOUNDS = {
    "ge": "minimum",
    "gt": "exclusiveMinimum",
    "le": "maximum",
    "lt": "exclusiveMaximum",
    "multiple_of": "multipleOf",
}


class AnswerSchema(GenerateJsonSchema):
    """Keeps a `Decimal`'s constraints. Pydantic's own schema for one lets any text pass, such as "£20"."""

    def decimal_schema(self, schema: core_schema.DecimalSchema) -> JsonSchemaValue:
        given: dict[str, Any] = dict(schema)
        rules = {rule: float(given[name]) for name, rule in _BOUNDS.items() if given.get(name) is not None}
        if (places := given.get("decimal_places")) is not None:
            rules.setdefault("multipleOf", float(f"1e-{places}"))
            if (digits := given.get("max_digits")) is not None:
                rules.setdefault("exclusiveMaximum", float(f"1e{digits - places}"))
        return {"type": ["number", "string"], "format": "decimal", **rules}


def schema_of_instance(value: object) -> Json:
    """Return the schema of a model's or a dataclass's class. Any other value declares no types, and has None."""
    is_declared = isinstance(value, BaseModel) or dataclasses.is_dataclass(value)
    kind: Any = type(value)
    return _schema_of(kind) if is_declared else None


@functools.lru_cache(maxsize=1024)
def _schema_of(kind: Any) -> Json:
    try:
        return through_json(TypeAdapter(kind).json_schema(by_alias=False, schema_generator=AnswerSchema), "schema")
    except (PydanticUserError, UnstorableValue):
        return None
