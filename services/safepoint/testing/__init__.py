"""Test agents without servers. See docs/testing.md."""

from safepoint.testing.process import Crashed
from safepoint.testing.side_effects import SideEffect, record
from safepoint.testing.spans import Span
from safepoint.testing.world import World

__all__ = ["Crashed", "SideEffect", "Span", "World", "record"]
