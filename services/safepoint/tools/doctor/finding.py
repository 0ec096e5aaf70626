from dataclasses import dataclass
from typing import Literal

from safepoint.core.errors import SafepointError


@dataclass(frozen=True, slots=True)
class Finding:
    check: str
    # A problem stops work or can lose it. A warning may be a choice, as one broker on a laptop is.
    level: Literal["ok", "warning", "problem", "skipped"]
    message: str
    fix: str | None = None


def from_error(check: str, error: SafepointError) -> Finding:
    """Make a problem of an error, whose first sentence gives the cause and whose rest gives the fix."""
    cause, _, step = str(error).partition(". ")
    return Finding(check, "problem", f"{cause.rstrip('.')}.", step or None)


def duration(seconds: float) -> str:
    for unit, length in (("days", 86_400), ("hours", 3600), ("minutes", 60)):
        if seconds >= 2 * length:
            return f"{seconds / length:.0f} {unit}"
    return f"{seconds:.0f} s"
