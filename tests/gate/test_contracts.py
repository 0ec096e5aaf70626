from datetime import date

import pytest
from pydantic import BaseModel, ConfigDict, field_validator

from safepoint import ContractViolation, InvalidArgument, Policy


class Account(BaseModel):
    model_config = ConfigDict(strict=True)

    opened: date
    email: str

    @field_validator("email")
    @classmethod
    def is_ours(cls, email):
        if not email.endswith("@example.com"):
            raise ValueError(f"{email} is not ours")
        return email


class Verified(BaseModel):
    account: Account
    balances: dict[str, int] = {}


ACCOUNT = {"opened": "2024-02-29", "email": "a@example.com"}


def broken_at(contract, state, facts=None):
    try:
        Policy(contracts={"event": contract}).check_contract("event", state, lambda: facts or {})
    except ContractViolation as violation:
        return violation.path
    return None


@pytest.mark.parametrize("account", [{}, {"id": None}, {"id": ""}, {"id": []}, {"id": {}}, None, "id", ["id"]])
def test_a_required_path_must_hold_something(account):
    assert broken_at("state.account.id", {"account": account}) == "state.account.id"


@pytest.mark.parametrize("value", [0, False, "7", [None]])
def test_zero_and_false_are_values(value):
    assert broken_at("state.account.id", {"account": {"id": value}}) is None


def test_a_path_enters_lists_and_keys_with_dots():
    assert broken_at(["state.items.0.sku", "facts.order.id"], {"items": [{"sku": 1}]}, {"order.id": 7}) is None
    assert broken_at("state.items.1", {"items": [1]}) == "state.items.1"


def test_the_state_cannot_stand_in_for_a_fact():
    assert broken_at("facts.intent", {"intent": "refund", "facts": {"intent": "refund"}}) == "facts.intent"


def test_a_model_is_checked_against_the_stored_form():
    assert broken_at(Verified, {"account": ACCOUNT, "other": 1}) is None
    assert broken_at(Verified, {"account": ACCOUNT | {"opened": "soon"}}) == "state.account.opened"


@pytest.mark.parametrize(
    "state", [{"account": ACCOUNT | {"email": "me@private"}}, {"account": ACCOUNT, "balances": {"me@private": "x"}}]
)
def test_a_violation_does_not_quote_the_customer(state):
    with pytest.raises(ContractViolation) as raised:
        Policy(contracts={"event": Verified}).check_contract("event", state, dict)
    assert "private" not in str(raised.value)
    assert raised.value.__suppress_context__


def test_contracts_in_code_add_to_those_of_the_file():
    policy = Policy(tiers={"a": "durable"}, contracts={"a": "facts.intent"}).with_contracts({"a": Verified})
    assert policy == Policy(tiers={"a": "durable"}, contracts={"a": ["facts.intent", Verified]})
    with pytest.raises(InvalidArgument, match=r"contracts\.a: Expected paths"):
        policy.with_contracts({"a": dict})
