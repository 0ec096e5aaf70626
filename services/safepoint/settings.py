"""Loads settings from arguments first, then SAFEPOINT_* variables or their files, then the running local stack."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple, Self
from urllib.parse import urlsplit

import platformdirs
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, InitSettingsSource, PydanticBaseSettingsSource, SettingsConfigDict

from safepoint.core.errors import ConfigError
from safepoint.core.names import DEFAULT_TENANT

# The local stack keeps its addresses in this file, under its home, for as long as it is up.
STACK_ENV_FILE = "stack.env"
# The local stack keeps its encryption key in this file, even when down, with the address of the Kafka that it is for.
STACK_KEY_FILE = "encryption.env"
# Passing None for a credential overrides its variable, so that one server's credentials do not go to another.
CREDENTIALS = (
    "kafka_tls",
    "kafka_ca_file",
    "kafka_cert_file",
    "kafka_key_file",
    "kafka_username",
    "kafka_password",
    "kafka_oauth_token_url",
    "kafka_oauth_client_id",
    "kafka_oauth_client_secret",
    "kafka_oauth_token_function",
    "redis_password",
    "postgres_password",
)
_FILE_CHARACTERS_MAX = 64 * 1024
_POSTGRES_SECONDS = 5


def default_home() -> Path:
    if chosen := os.environ.get("SAFEPOINT_HOME"):
        return Path(chosen).expanduser().absolute()
    # Postgres will not run as root, and no other user can enter root's home.
    if os.geteuid() == 0:
        return Path("/var/lib/safepoint")
    return platformdirs.user_data_path("safepoint")


class Variables(BaseSettings):
    """The base of every group of settings. Each comes from its variable X, or from the file that X_FILE names."""

    model_config = SettingsConfigDict(
        env_prefix="SAFEPOINT_", env_ignore_empty=True, extra="ignore", frozen=True, hide_input_in_errors=True
    )

    @classmethod
    def load(cls, **given: Any) -> Self:
        """Load the settings, or raise `ConfigError`. A None argument counts as left out, except in CREDENTIALS."""
        if unknown := sorted(given.keys() - cls.model_fields.keys() - {"_env_file"}):
            raise ConfigError(f"There is no setting called {unknown[0]}. docs/reference/settings.md lists them.")
        try:
            return cls(**{name: value for name, value in given.items() if value is not None or name in CREDENTIALS})
        except ValidationError as error:
            problems = "; ".join(
                ": ".join([*(cls.variable(str(name)) for name in each["loc"][:1]), each["msg"]])
                for each in error.errors()
            )
        # Outside the handler: the validation error holds the values, and error trackers follow __context__.
        raise ConfigError(f"Check these settings. {problems}.")

    @classmethod
    def variable(cls, name: str) -> str:
        return f"{cls.model_config['env_prefix']}{name}".upper()

    def as_environment(self) -> dict[str, str]:
        """Return the variables that give a child process these settings. They contain secrets, so never print them."""
        values = {self.variable(name): _as_text(value) for name, value in self if value is not None}
        overridden = [*values, *map(self.variable, self.model_fields_set)]
        inherited = [each + suffix for each in overridden for suffix in ("", "_FILE") if each + suffix in os.environ]
        return dict.fromkeys(inherited, "") | values

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        variables = {name: cls.variable(name) for name in cls.model_fields.keys() - init_settings().keys()}
        files = {name: _read_file(each) for name, each in variables.items() if os.environ.get(f"{each}_FILE")}
        return init_settings, env_settings, InitSettingsSource(settings_cls, files), dotenv_settings


def _as_text(value: object) -> str:
    if isinstance(value, SecretStr):
        return value.get_secret_value()
    return f"{value.__module__}:{getattr(value, '__qualname__', '')}" if callable(value) else str(value)


def _read_file(variable: str) -> str:
    """Read the file that `variable`_FILE names. Errors omit the path, which may be a secret in the wrong variable."""
    if os.environ.get(variable):
        raise ConfigError(f"{variable} and {variable}_FILE are both set. Unset one of them.")
    try:
        with Path(os.environ[f"{variable}_FILE"]).open(encoding="utf-8-sig") as file:
            text = file.read(_FILE_CHARACTERS_MAX + 1)
    except OSError as error:
        problem = f"cannot be read ({error.strerror})"
    except UnicodeError:
        problem = "is not UTF-8 text"
    else:
        if len(text) > _FILE_CHARACTERS_MAX:
            problem = f"is longer than {_FILE_CHARACTERS_MAX:,} characters"
        elif "\0" in text:
            problem = "is not UTF-8 text"
        elif not text.strip():
            problem = "is empty"  # Taken as unset, a secret that failed to mount would turn encryption off.
        else:
            return text.strip()
    raise ConfigError(f"The file that {variable}_FILE names {problem}. It must hold the value and nothing else.")


class Settings(Variables):
    kafka: str = "localhost:9092"
    kafka_tls: bool | None = None  # Unless set, on whenever a user name, a token or a certificate is.
    kafka_ca_file: Path | None = None
    kafka_cert_file: Path | None = None
    kafka_key_file: Path | None = None
    kafka_key_password: SecretStr | None = None
    kafka_sasl_mechanism: Literal["SCRAM-SHA-512", "SCRAM-SHA-256", "PLAIN", "OAUTHBEARER"] = "SCRAM-SHA-512"
    kafka_username: str | None = None
    kafka_password: SecretStr | None = None
    kafka_oauth_token_url: str | None = Field(None, repr=False)
    kafka_oauth_client_id: str | None = None
    kafka_oauth_client_secret: SecretStr | None = None
    kafka_oauth_scope: str | None = None
    kafka_oauth_extensions: str | None = None
    kafka_oauth_token_function: str | Callable[[], Any] | None = Field(None, repr=False)  # Or its MODULE:FUNCTION.
    kafka_replicas: int | None = Field(None, ge=1, le=9)  # Of new topics. Unless set, as the namespace has, or up to 3.
    kafka_request_bytes_max: int | None = Field(None, ge=500_000)  # For a cap that the topics' settings do not show.
    redis_url: str = Field("redis://localhost:6379", pattern=r"^(rediss?(\+sentinel)?|unix)://", repr=False)
    redis_password: SecretStr | None = None
    postgres_url: str = Field("postgresql://localhost:5432/safepoint", pattern=r"^postgres(ql)?(\+\w+)?://", repr=False)
    postgres_password: SecretStr | None = None
    encryption_keys: SecretStr | None = None
    archive_url: str | None = Field(None, repr=False)
    namespace: str = Field("safepoint", pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,47}$")
    tenant: str = DEFAULT_TENANT
    lease_seconds: float = Field(3, ge=0.1, le=3600)
    # Kafka takes 9 s to notice a dead broker, and a few more if that was its controller too.
    timeout_seconds: float = Field(20, ge=0.1, le=3600)
    config: Path | None = None
    phone_region: str | None = Field(None, pattern=r"^[A-Z]{2}$")  # Of numbers written with no country code.
    loaders: str | None = None  # MODULE:OBJECT of the client whose loaders the hydrator and the gateway run.

    @field_validator("namespace")
    @classmethod
    def _can_name_a_schema(cls, namespace: str) -> str:
        if namespace.startswith("pg_") or namespace == "information_schema":
            raise ValueError("it names a schema, and Postgres keeps pg_* and information_schema for itself")
        return namespace

    @property
    def postgres_timeout_seconds(self) -> float:
        """The deadline of a query. Its default is shorter than Kafka's, as a run can open without Postgres."""
        return self.timeout_seconds if "timeout_seconds" in self.model_fields_set else _POSTGRES_SECONDS

    def as_environment(self) -> dict[str, str]:
        variables = super().as_environment()
        if "timeout_seconds" not in self.model_fields_set:
            variables[self.variable("timeout_seconds")] = ""
        return variables


def load_settings(**overrides: Any) -> Settings:
    """Load the settings. The local stack's key applies to the local stack's Kafka, and to no other.

    That is so after `eval "$(safepoint dev env)"` too, or the exported key would hide a missing key on other servers.
    """
    settings = Settings.load(_env_file=default_home() / STACK_ENV_FILE, **overrides)
    local = read_stack_key(default_home())
    if local is None or overrides.get("encryption_keys") is not None:
        return settings
    if settings.encryption_keys not in (None, local.key):
        return settings
    is_local = settings.kafka.replace("localhost:", "127.0.0.1:") == local.kafka
    return settings.model_copy(update={"encryption_keys": local.key if is_local else None})


class StackKey(NamedTuple):
    key: SecretStr
    kafka: str


def read_stack_key(home: Path) -> StackKey | None:
    """Return the key of the local stack in `home`. None if it has none, or it is another user's."""
    try:
        lines = (home / STACK_KEY_FILE).read_text(encoding="utf-8", errors="replace").splitlines()
    except OSError:
        return None
    values = {name: value for name, _, value in (line.partition("=") for line in lines)}
    key = values.get("SAFEPOINT_ENCRYPTION_KEYS")
    return StackKey(SecretStr(key), values.get("SAFEPOINT_KAFKA", "")) if key else None


def address_of(url: str) -> str:
    """Return the part of a URL that is safe to print."""
    try:
        parts = urlsplit(url)
    except ValueError:
        return "the configured address"
    # A password with an unescaped delimiter spills into the later parts.
    spilled = "@" in parts.path + parts.query + parts.fragment
    return "the configured address" if spilled else parts.netloc.rpartition("@")[2] or parts.path
