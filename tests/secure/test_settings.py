"""Settings from files, and secrets that stay unprinted. No server is needed."""

import pytest
from pydantic import Field, SecretStr
from pydantic_settings import SettingsConfigDict

from safepoint import ConfigError
from safepoint.adapters.kafka.common import client_options
from safepoint.adapters.redis.endpoint import Endpoint
from safepoint.local import Stack
from safepoint.settings import Settings, Variables, load_settings
from tests.secure.certificates import Authority
from tests.secure.servers import SECRET


class Service(Variables):
    model_config = SettingsConfigDict(env_prefix="SAFEPOINT_SERVICE_")

    port: int = 1
    secret: SecretStr | None = Field(None, min_length=32)


@pytest.fixture
def from_file(monkeypatch, tmp_path):
    monkeypatch.setenv("SAFEPOINT_HOME", str(tmp_path))

    def put(variable, content):
        (tmp_path / variable).write_bytes(content)
        monkeypatch.setenv(f"{variable}_FILE", str(tmp_path / variable))

    return put


@pytest.mark.parametrize("form", [b"%b", b"%b\n", b"%b\r\n", b"\xef\xbb\xbf%b\r\n\r\n"])
def test_a_file_gives_its_text_however_an_editor_saved_it(from_file, form):
    from_file("SAFEPOINT_KAFKA_PASSWORD", form % "pä$ss #w0rd".encode())
    from_file("SAFEPOINT_SERVICE_PORT", form % b"8080")
    assert load_settings().kafka_password.get_secret_value() == "pä$ss #w0rd"
    assert Service.load().port == 8080


def test_an_argument_beats_a_file_which_beats_the_local_stack(from_file, tmp_path):
    (tmp_path / "stack.env").write_text("SAFEPOINT_NAMESPACE=stack\n")
    assert load_settings().namespace == "stack"
    from_file("SAFEPOINT_NAMESPACE", b"file")
    assert load_settings().namespace == "file"
    assert load_settings(namespace="argument").namespace == "argument"


@pytest.mark.parametrize(
    ("content", "why"),
    [
        (b" \n", "is empty"),
        (SECRET.encode("utf-16"), "is not UTF-8"),
        (SECRET.encode("utf-16-le"), "is not UTF-8"),
        (SECRET.encode() * 10_000, "is longer than 65,536"),
    ],
    ids=["empty", "utf-16", "utf-16 with no mark", "long"],
)
def test_a_file_that_holds_no_value_is_refused(from_file, content, why):
    from_file("SAFEPOINT_ENCRYPTION_KEYS", content)
    with pytest.raises(ConfigError, match=f"SAFEPOINT_ENCRYPTION_KEYS_FILE names {why}"):
        load_settings()


def test_a_variable_and_its_file_cannot_both_be_set_except_for_a_child(from_file, monkeypatch):
    from_file("SAFEPOINT_REDIS_PASSWORD", SECRET.encode())
    parent = load_settings(kafka_tls=False, encryption_keys=SECRET)
    monkeypatch.setenv("SAFEPOINT_REDIS_PASSWORD", "other")
    with pytest.raises(ConfigError, match="both set"):
        load_settings()
    for variable, value in parent.as_environment().items():
        monkeypatch.setenv(variable, value)
    assert dict(load_settings()) == dict(parent)


def test_credentials_in_the_shell_do_not_go_to_a_local_stack(from_file, monkeypatch, tmp_path):
    from_file("SAFEPOINT_REDIS_PASSWORD", SECRET.encode())
    monkeypatch.setenv("SAFEPOINT_KAFKA_USERNAME", "production")
    local = Stack(tmp_path / "stack").settings()
    assert (local.redis_password, local.kafka_username) == (None, None)
    assert dict(load_settings(**local.model_dump())) == dict(local)
    for variable, value in local.as_environment().items():
        monkeypatch.setenv(variable, value)
    assert dict(load_settings()) == dict(local)


def test_no_secret_is_in_a_repr_or_an_error(monkeypatch):
    secrets = {name: SECRET for name in Settings.model_fields if name.endswith(("password", "keys"))}
    settings = Settings(**secrets, redis_url=f"redis://:{SECRET}@host", postgres_url=f"postgres://me:{SECRET}@host")
    assert SECRET not in f"{settings} {settings!r}"

    def refused(load, **given):
        with pytest.raises(ConfigError) as raised:
            load(**given)
        assert SECRET not in str(raised.value)
        assert raised.value.__context__ is None
        return str(raised.value)

    assert "SAFEPOINT_SERVICE_SECRET" in refused(Service.load, secret=SECRET)
    assert "SAFEPOINT_REDIS_URL" in refused(load_settings, redis_url=f"http://:{SECRET}@host")
    assert "no setting called kafka_pasword" in refused(load_settings, kafka_pasword=SECRET)
    monkeypatch.setenv("SAFEPOINT_KAFKA_PASSWORD_FILE", SECRET)
    assert "cannot be read (No such file" in refused(load_settings)


def test_credentials_that_cannot_work_are_refused_before_any_connection(tmp_path):
    certificate, key = Authority(tmp_path, "ours").issue("client", SECRET)
    pair = {"kafka_cert_file": certificate, "kafka_key_file": key}
    assert client_options(Settings(**pair, kafka_key_password=SECRET))["security_protocol"] == "SSL"
    for named, given in [
        ("SAFEPOINT_KAFKA_PASSWORD", {"kafka_username": "agent"}),
        ("SAFEPOINT_KAFKA_USERNAME", {"kafka_password": SECRET}),
        ("SAFEPOINT_KAFKA_CA_FILE", {"kafka_ca_file": tmp_path / "missing"}),
        ("SAFEPOINT_KAFKA_CA_FILE", {"kafka_ca_file": key}),
        ("SAFEPOINT_KAFKA_CERT_FILE", {"kafka_key_file": key}),
        ("SAFEPOINT_KAFKA_KEY_FILE", {"kafka_cert_file": certificate}),
        ("SAFEPOINT_KAFKA_KEY_PASSWORD", pair),
        ("SAFEPOINT_KAFKA_KEY_PASSWORD", pair | {"kafka_key_password": "wrong"}),
    ]:
        with pytest.raises(ConfigError, match=named):
            client_options(Settings(**given))
    with pytest.raises(ConfigError, match="rediss://"):
        Endpoint(Settings(redis_url="redis://host?ssl_ca_certs=ca.pem"))
