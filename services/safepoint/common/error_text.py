"""Describes an exception for a log."""

import traceback

from safepoint.core.errors import EffectRejected, SafepointError


def describe_error(error: BaseException) -> str:
    """Describe an error without customer content: our own by its text, and any other by its type and place."""
    if isinstance(error, SafepointError) and not isinstance(error, EffectRejected):
        return str(error)
    frames = traceback.extract_tb(error.__traceback__)
    return type(error).__name__ + "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames[-1:])
