"""Real Kafka, Redis and Postgres on loopback, with no Docker."""

from safepoint.local.ports import free_ports
from safepoint.local.server import Server, ServerStatus
from safepoint.local.stack import Stack
from safepoint.local.temporary import temporary_stack
from safepoint.local.tools import Tools

__all__ = ["Server", "ServerStatus", "Stack", "Tools", "free_ports", "temporary_stack"]
