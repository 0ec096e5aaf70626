import json

import pytest
from typer.testing import CliRunner

from safepoint import InvalidArgument
from safepoint.cli.common import actor_or_user, json_option
from safepoint.cli.main import app
from safepoint.cli.recover import _instant, _settings_of
from tests.workers.hosting import command


def test_a_long_integer_is_not_rounded():
    assert json_option('{"iccid": 89441000301234567891}', "--set") == {"iccid": 89441000301234567891}


@pytest.mark.parametrize("text", ["word", "NaN", '"\udcff"'])
def test_what_is_not_json_is_refused(text):
    with pytest.raises(InvalidArgument, match="--set takes JSON"):
        json_option(text, "--set")


def test_a_user_without_a_name_is_asked_for_one(monkeypatch):
    for variable in ("LOGNAME", "USER", "LNAME", "USERNAME"):
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setattr("os.getuid", lambda: 1_000_650_000)
    assert actor_or_user("ana") == "ana"
    with pytest.raises(InvalidArgument, match="--actor"):
        actor_or_user(None)


@pytest.mark.parametrize(
    ("url", "has_its_own"),
    [("u:copy@host/db", True), ("host/db?password=copy", True), ("u@host:5432/db", False), ("host:5432/db", False)],
)
def test_a_copy_takes_the_live_password_only_if_its_url_has_none(monkeypatch, url, has_its_own):
    monkeypatch.setenv("SAFEPOINT_POSTGRES_PASSWORD", "live")
    assert (_settings_of(f"postgresql://{url}").postgres_password is None) == has_its_own


def test_a_replay_needs_a_time_of_day():
    assert _instant("1970-01-02T00:00Z") == 86_400_000_000
    with pytest.raises(InvalidArgument, match="time of day"):
        _instant("1970-01-02")


async def test_dead_letters_are_not_listed_up_to_a_negative_limit(settings):
    with pytest.raises(InvalidArgument, match="from 1 to"):
        await command(settings, "dead-letters", "list", "--limit", "-1")


@pytest.mark.parametrize(("options", "field"), [("--role agent", "token"), ("", "token"), ("--link", "link")])
def test_a_token_is_printed_as_json(options, field):
    secrets = {"SAFEPOINT_GATEWAY_SECRET": "g" * 32, "SAFEPOINT_CONSOLE_SECRET": "c" * 32}
    env = secrets | {"SAFEPOINT_KAFKA": "127.0.0.1:0"}
    printed = json.loads(CliRunner().invoke(app, f"tokens issue ana --json {options}", env=env).stdout)
    assert list(printed) == [field]
    assert printed[field].startswith("http") == (field == "link")
