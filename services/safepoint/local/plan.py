"""The settings that a stack keeps between runs: its ports, passwords and cluster id."""

import secrets
from pathlib import Path
from typing import Annotated

from pydantic import BaseModel, Field, ValidationError

from safepoint.core.errors import ConfigError
from safepoint.local.files import read_if_present
from safepoint.local.ports import free_ports

PLAN_FILE = "stack.json"

Port = Annotated[int, Field(ge=1, le=65_535)]
# A token goes into URLs and configuration files unquoted.
Token = Annotated[str, Field(pattern=r"^[A-Za-z0-9_-]+$", repr=False)]


class BrokerPorts(BaseModel):
    client: Port
    replication: Port
    controller: Port


class Plan(BaseModel):
    brokers: list[BrokerPorts] = Field(min_length=1)
    cluster_id: Token
    redis_port: Port
    redis_password: Token
    postgres_port: Port
    postgres_password: Token


def new_plan(brokers: int) -> Plan:
    ports = free_ports(2 + 3 * brokers)
    return Plan(
        brokers=[
            BrokerPorts(client=ports.pop(), replication=ports.pop(), controller=ports.pop()) for _ in range(brokers)
        ],
        cluster_id=secrets.token_urlsafe(16),
        redis_port=ports.pop(),
        redis_password=secrets.token_hex(16),
        postgres_port=ports.pop(),
        postgres_password=secrets.token_hex(16),
    )


def read_plan(path: Path) -> Plan | None:
    text = read_if_present(path)
    try:
        return None if text is None else Plan.model_validate_json(text)
    except ValidationError as error:
        first = error.errors()[0]
        where = ".".join(map(str, first["loc"])) or "the file"
        raise ConfigError(
            f"{path} is damaged ({where}: {first['msg']}). Correct it, or start afresh with another SAFEPOINT_HOME."
        ) from None
