import json

import pytest

from safepoint import InvalidArgument
from safepoint.apps.console.correction import inputs_for, read_value

ACTION = {"type": "refund", "amount": 86.4, "items": 2, "notify": True, "note": None, "lines": ["a"], "text": " a\r\nb"}


@pytest.mark.parametrize(
    ("original", "form", "expected"),
    [
        ("0042", {"value": "007"}, "007"),
        ("billing", {"value": "true"}, "true"),
        ("billing", {"value": " 12 "}, "12"),
        ("billing", {"value": "12", "value-type": "number"}, 12),
        (3, {"value": "4"}, 4),
        (3, {"value": "4.5"}, 4.5),
        (3.5, {"value": "4"}, 4.0),
        (True, {"value": "No"}, False),
        (["a"], {"value": '["a", 1]'}, ["a", 1]),
        ([], {"value": f"[{'9' * 20}]"}, [10**20 - 1]),
        ("billing", {"value": "null", "value-type": "json"}, None),
        (ACTION, {"value-1": "40", "value-3": "no"}, ACTION | {"amount": 40.0, "notify": False}),
        (ACTION, {"value-1": "40", "whole": '{"type": "credit"}'}, {"type": "credit"}),
    ],
)
def test_a_value_gets_the_type_that_the_form_states(original, form, expected):
    assert json.dumps(read_value(original, form)) == json.dumps(expected)


def test_fields_left_alone_come_back_exactly():
    as_a_browser_posts_it = {each.name: each.text for each in inputs_for(ACTION)} | {"value-6": " a\nb"}
    assert json.dumps(read_value(ACTION, as_a_browser_posts_it)) == json.dumps(ACTION)


@pytest.mark.parametrize(
    ("original", "form", "problem"),
    [
        (3, {"value": "1,250"}, "plain number"),
        (3, {"value": "true"}, "plain number"),
        (3, {"value": "NaN"}, "plain number"),
        (3, {"value": "9" * 20}, "more than 64 bits"),
        (3.5, {"value": "9" * 400}, "more than 64 bits"),
        (True, {"value": "maybe"}, "yes or no"),
        ([], {"value": "[1,"}, "line 1 column 3"),
        (ACTION, {"value-1": "£40"}, "amount"),
        ("a", {"value": "b", "value-type": "date"}, "needs a type"),
    ],
)
def test_what_does_not_fit_its_type_is_refused(original, form, problem):
    with pytest.raises(InvalidArgument, match=problem):
        read_value(original, form)
