"""Counts work, which is the same on a busy machine as on an idle one."""

import sys


def lines_run(call, *args):
    """Return how many lines of Python the call runs."""
    lines, earlier = 0, sys.gettrace()

    def trace(frame, event, argument):
        nonlocal lines
        lines += event == "line"
        return trace

    sys.settrace(trace)
    try:
        call(*args)
    finally:
        sys.settrace(earlier)
    return lines
