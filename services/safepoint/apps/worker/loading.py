"""Finds the client that has the user's agents."""

from safepoint.core.errors import ConfigError
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.importing import import_client


def load_client(target: str) -> Safepoint:
    client = import_client(target)
    if not setup_of(client).agents:
        raise ConfigError(f"{target} has no agents. Register one with `@{target.rpartition(':')[2]}.agent(NAME)`.")
    return client
