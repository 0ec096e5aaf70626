"""Test agents without servers. See docs/guides/testing.md."""

from safepoint.testing.crashes import CrashReport, Problem, crash_test
from safepoint.testing.process import Crashed
from safepoint.testing.replaying import assert_replays_same
from safepoint.testing.side_effects import SideEffect, record
from safepoint.testing.spans import Span
from safepoint.testing.world import World

__all__ = [
    "CrashReport",
    "Crashed",
    "Problem",
    "SideEffect",
    "Span",
    "World",
    "assert_replays_same",
    "crash_test",
    "record",
]
