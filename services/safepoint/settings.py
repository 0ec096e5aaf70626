"""Where the servers are: arguments first, then SAFEPOINT_* variables, then the running local stack."""

import os
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from safepoint.core.errors import ConfigError

# The local stack keeps its addresses in this file, under its home, for as long as it is up.
STACK_ENV_FILE = "stack.env"


def default_home() -> Path:
    if chosen := os.environ.get("SAFEPOINT_HOME"):
        return Path(chosen).expanduser().absolute()
    # Postgres will not run as root, and no other user can enter root's home.
    if os.geteuid() == 0:
        return Path("/var/lib/safepoint")
    return platformdirs.user_data_path("safepoint")


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="SAFEPOINT_", env_ignore_empty=True, extra="ignore", frozen=True, hide_input_in_errors=True
    )

    kafka: str = "localhost:9092"
    redis_url: str = Field("redis://localhost:6379", pattern=r"^(rediss?|unix)://", repr=False)
    postgres_url: str = Field("postgresql://localhost:5432/safepoint", pattern=r"^postgres(ql)?://", repr=False)
    namespace: str = Field("safepoint", pattern=r"^[A-Za-z0-9][A-Za-z0-9_-]{0,47}$")
    lease_seconds: float = Field(3, ge=0.1, le=3600)
    timeout_seconds: float = Field(5, ge=0.1, le=3600)
    config: Path | None = None

    def as_environment(self) -> dict[str, str]:
        """The variables that give a child process these settings."""
        return {f"SAFEPOINT_{name.upper()}": str(value) for name, value in self if value is not None}


def load_settings(**overrides: Any) -> Settings:
    given = {name: value for name, value in overrides.items() if value is not None}
    try:
        return Settings(_env_file=default_home() / STACK_ENV_FILE, **given)
    except ValidationError as error:
        problems = "; ".join(f"SAFEPOINT_{str(each['loc'][0]).upper()}: {each['msg']}" for each in error.errors())
        raise ConfigError(f"Check these settings. {problems}.") from None
