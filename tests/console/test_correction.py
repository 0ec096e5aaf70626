import json

import pytest
from pydantic import BaseModel

from safepoint import InvalidArgument
from safepoint.apps.console.correction import ValueForm
from safepoint.core.state.shapes import shape_for

ACTION = {"type": "refund", "amount": 86.4, "items": 2, "notify": True, "note": None, "lines": ["a"], "text": " a\r\nb"}


class Address(BaseModel):
    street: str
    flat: int | None = None


class Delivery(BaseModel):
    to: Address
    express: bool = False
    otherwise: Address | None = None


@pytest.mark.parametrize(
    ("original", "form", "expected"),
    [
        ("0042", {"value": "007"}, "007"),
        ("billing", {"value": "true"}, "true"),
        ("billing", {"value": " 12 "}, "12"),
        (None, {"value": "12", "value-type": "number"}, 12),
        (None, {"value": "No", "value-type": "boolean"}, False),
        (3, {"value": "4"}, 4),
        (3, {"value": "4.5"}, 4.5),
        (3.5, {"value": "4"}, 4.0),
        (True, {"value": "no"}, False),
        (["a"], {"value": '["a", 1]'}, ["a", 1]),
        ([], {"value": f"[{'9' * 18}]"}, [10**18 - 1]),
        ("billing", {"whole": "null"}, None),
        (ACTION, {"value-1": "40", "value-3": "no"}, ACTION | {"amount": 40.0, "notify": False}),
        (ACTION, {"value-1": "40", "whole": '{"type": "credit"}'}, {"type": "credit"}),
    ],
)
def test_a_claims_value_gets_the_type_that_the_form_states(original, form, expected):
    assert json.dumps(ValueForm("Value", None, original).read(form)) == json.dumps(expected)


def test_fields_left_alone_come_back_exactly():
    form = ValueForm("Action", shape_for(None, ACTION), ACTION)
    as_a_browser_posts_it = {each.name: each.text for each in form.inputs} | {"value-6": " a\nb"}
    assert json.dumps(form.read(as_a_browser_posts_it)) == json.dumps(ACTION)
    assert form.read({"value-5": "b\n\n 12"})["lines"] == ["b", "12"]


def test_each_declared_field_has_an_input_and_optional_ones_may_stay_empty():
    form = ValueForm("Result", Delivery.model_json_schema())
    assert [(each.label, each.type) for each in form.inputs] == [
        ("To: Street", "text"),
        ("To: Flat", "integer"),
        ("Express", "choice"),
        ("Otherwise", "json"),
    ]
    assert form.read({"value-0": "1 High St"}) == {"to": {"street": "1 High St"}}
    with pytest.raises(InvalidArgument, match=r"To: Street must be filled in\. To: Flat must be a whole number"):
        form.read({"value-1": "2b"})
    with pytest.raises(InvalidArgument, match=r"Type must be filled in\. Amount must be at least 0"):
        ValueForm("Action", shape_for(None, ACTION), ACTION).read({"value-0": "", "value-1": "-1"})
    assert (ValueForm("Result", {"type": "null"}).inputs, ValueForm("Result", {"type": "null"}).read({})) == ([], None)


@pytest.mark.parametrize(
    ("original", "form", "problem"),
    [
        (3, {"value": "1,250"}, "must be a number"),
        (3, {"value": "true"}, "must be a number"),
        (3, {"value": "NaN"}, "must be a number"),
        (3, {"value": "9" * 20}, "more than 64 bits"),
        (3.5, {"value": "9" * 400}, "more than 64 bits"),
        (True, {"value": "maybe"}, "one of those offered"),
        ([], {"value": "[1,"}, "line 1 column 3"),
        (ACTION, {"value-1": "£40"}, "Amount must be"),
        (ACTION, {"value-0": " "}, "Type must be filled in"),
        (None, {"value": "b", "value-type": "colour"}, "one of those offered"),
    ],
)
def test_what_does_not_fit_its_type_is_refused(original, form, problem):
    with pytest.raises(InvalidArgument, match=problem):
        ValueForm("Value", None, original).read(form)
