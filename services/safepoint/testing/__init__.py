"""Test agents without servers. See docs/guides/testing.md."""

from safepoint.testing.crashes import CrashReport, Problem, crash_test
from safepoint.testing.process import Crashed
from safepoint.testing.side_effects import SideEffect, record
from safepoint.testing.spans import Span
from safepoint.testing.world import World

__all__ = ["CrashReport", "Crashed", "Problem", "SideEffect", "Span", "World", "crash_test", "record"]
