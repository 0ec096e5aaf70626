"""The local stack's encryption key, and whom it is given to. No server runs."""

import pytest

from safepoint import ConfigError
from safepoint.local import Stack
from safepoint.settings import STACK_KEY_FILE, load_settings
from safepoint.testing import World
from tests.privacy.common import key

KEYS = "SAFEPOINT_ENCRYPTION_KEYS"
ELSEWHERE = "kafka.invalid:9092"


@pytest.fixture
def variables(monkeypatch, tmp_path):
    monkeypatch.setenv("SAFEPOINT_HOME", str(tmp_path))
    return Stack().environment()


def keys_of(settings):
    return settings.as_environment().get(KEYS)


def test_each_stack_keeps_a_key_of_its_own(variables, tmp_path):
    Stack().down()
    assert Stack().environment() == variables
    assert keys_of(Stack().settings()) == variables[KEYS] != Stack(tmp_path / "other").environment()[KEYS]


def test_a_damaged_key_file_is_never_replaced(variables, tmp_path):
    (tmp_path / STACK_KEY_FILE).write_text("damaged")
    with pytest.raises(ConfigError, match="holds no key"):
        Stack().environment()
    assert (tmp_path / STACK_KEY_FILE).read_text() == "damaged"


@pytest.mark.parametrize("exported", [False, True])
def test_the_key_goes_to_the_stacks_kafka_and_to_no_other(variables, monkeypatch, exported):
    if exported:
        monkeypatch.setenv(KEYS, variables[KEYS])
    assert keys_of(load_settings(kafka=variables["SAFEPOINT_KAFKA"])) == variables[KEYS]
    assert load_settings(kafka=ELSEWHERE).encryption_keys is None
    monkeypatch.setenv("SAFEPOINT_KAFKA", ELSEWHERE)
    assert load_settings().encryption_keys is None


@pytest.mark.parametrize("chosen", ["off", key("mine")])
def test_the_users_choice_beats_the_stacks_key(variables, monkeypatch, chosen):
    monkeypatch.setenv(KEYS, chosen)
    assert keys_of(Stack().settings()) == keys_of(load_settings(kafka=variables["SAFEPOINT_KAFKA"])) == chosen


async def test_a_world_is_the_same_whether_or_not_the_stack_is_up(variables, monkeypatch):
    monkeypatch.setenv("SAFEPOINT_KAFKA", variables["SAFEPOINT_KAFKA"])
    async with World() as world:
        assert not world.sp._connected().backend.keys
