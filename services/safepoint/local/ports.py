"""Chooses free loopback ports."""

import random
import socket
from itertools import islice
from pathlib import Path

from safepoint.core.errors import ConfigError

HOST = "127.0.0.1"


def is_free(port: int) -> bool:
    with socket.socket() as probe:
        # As the servers do: connections that linger after a kill do not hold the port.
        probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        try:
            probe.bind((HOST, port))
        except OSError:
            return False
    return True


def free_ports(count: int) -> list[int]:
    """Find free ports below the ephemeral range, so no outgoing connection takes one while its server is down."""
    # Not the shared generator: two stacks made under one test seed would pick the same ports.
    candidates = random.SystemRandom().sample(range(10_000, _ephemeral_start()), 500)
    if len(found := list(islice(filter(is_free, candidates), count))) < count:
        raise ConfigError(f"Found no {count} free ports on {HOST}. Check that loopback is up and may be listened on.")
    return found


def _ephemeral_start() -> int:
    try:
        start = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
    except OSError:
        return 32_768
    # A range widened to nearly every port leaves no room below it.
    return start if 11_000 <= start <= 32_768 else 32_768
