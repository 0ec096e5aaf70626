"""What must be true of a run before an event may be recorded."""

import re
from collections.abc import Callable, Mapping
from typing import Annotated

import orjson
from pydantic import BaseModel, PlainValidator, ValidationError
from pydantic_core import PydanticCustomError

from safepoint.core.errors import ContractViolation
from safepoint.core.state.values import Json, subscript

# A path that must hold a value, or a model that the state must fit.
Requirement = str | type[BaseModel]
Facts = Callable[[], Mapping[str, Json]]

_PATH = re.compile(r"(state|facts)(\.[^.\s\[\]]([^.\[\]]*[^.\s\[\]])?)+")


def requirements(declared: object) -> tuple[Requirement, ...]:
    listed = tuple(declared) if isinstance(declared, list | tuple) else (declared,)
    for each in listed:
        is_model = isinstance(each, type) and issubclass(each, BaseModel)
        if not is_model and not (isinstance(each, str) and _PATH.fullmatch(each)):
            raise PydanticCustomError(
                "contract",
                'Expected paths such as ["state.account.id", "facts.intent"], or in code a pydantic model, not {got}',
                {"got": repr(each)},
            )
    return listed


Contract = Annotated[Requirement | list[Requirement] | tuple[Requirement, ...], PlainValidator(requirements)]


def check(event: str, contract: Contract, state: Json, facts: Facts) -> None:
    """Raise `ContractViolation` for the first requirement that is not met."""
    for requirement in contract if isinstance(contract, list | tuple) else (contract,):
        if not isinstance(requirement, str):
            _check_model(event, requirement, state)
            continue
        root, *steps = requirement.split(".")
        if _find(state if root == "state" else facts(), steps) in (None, "", [], {}):
            why = "it is missing or empty" if root == "state" else "no committed or approved claim gives it a value"
            raise ContractViolation(event, requirement, why)


def _find(value: Json, steps: list[str]) -> Json:
    if not steps:
        return value
    if isinstance(value, list) and steps[0].isdecimal() and int(steps[0]) < len(value):
        return _find(value[int(steps[0])], steps[1:])
    if isinstance(value, Mapping):
        # A key, such as a claim's field, may have dots of its own.
        for length in range(len(steps), 0, -1):
            if (key := ".".join(steps[:length])) in value:
                return _find(value[key], steps[length:])
    return None


def _check_model(event: str, model: type[BaseModel], state: Json) -> None:
    try:
        # As JSON, so that a strict model takes dates and tuples in their stored form.
        model.model_validate_json(orjson.dumps(state))
    except ValidationError as error:
        first = error.errors()[0]
        steps = ("*" if subscript(step) == "[...]" else str(step) for step in first["loc"])
        # Only the error's type: its message may quote the customer.
        why = f"it does not fit {model.__name__} ({first['type']})"
        raise ContractViolation(event, ".".join(("state", *steps)), why) from None
