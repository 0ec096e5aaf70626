"""Identifies a `wait_for` that a hosted agent reaches only once in a pass from the top.

An agent that comes back to such a wait, after its value was stored, would wait for a second value, or take the next
wait's. A wait in a loop looks the same in the log, so the two are told apart by the agent's source.
"""

import ast
import functools
import inspect
import linecache
from collections.abc import Coroutine, Iterator
from types import FrameType
from typing import Any

from safepoint.core.names import key_of

_NOT_THE_AGENTS = ("asyncio", "safepoint")


def straight_line_site(agent: Coroutine[Any, Any, Any], signal: str) -> str | None:
    """Return an id for the caller's place in the agent's source. None if it is in a loop, or there is no source.

    The id is made of function names and the text of lines, so it outlasts a deploy that only moves them.
    """
    own = list(_calling_frames(agent))
    # A wait in a task of its own is in a loop if the agent, which awaits that task, is.
    frames = own if agent.cr_running else [*own, *_suspended_frames(agent)]  # type: ignore[attr-defined]
    lines = [_straight_line(frame.f_code.co_filename, frame.f_lineno) for frame in frames]
    if not own or None in lines:
        return None
    return key_of(signal, *(f"{frame.f_code.co_qualname}:{line}" for frame, line in zip(own, lines, strict=False)))


def _calling_frames(agent: Coroutine[Any, Any, Any]) -> Iterator[FrameType]:
    frame = inspect.currentframe()
    while frame is not None and not (_package(frame) == "asyncio" and frame.f_code.co_name == "_run"):
        if frame.f_code.co_flags & (inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR) and _is_the_agents(frame):
            yield frame
        frame = None if frame is agent.cr_frame else frame.f_back  # type: ignore[attr-defined]


def _suspended_frames(awaited: Any) -> Iterator[FrameType]:
    while (frame := getattr(awaited, "cr_frame", None)) is not None:
        if _is_the_agents(frame):
            yield frame
        awaited = awaited.cr_await


def _package(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__")).partition(".")[0]


def _is_the_agents(frame: FrameType) -> bool:
    return _package(frame) not in _NOT_THE_AGENTS


@functools.lru_cache(maxsize=4096)
def _straight_line(filename: str, number: int) -> str | None:
    """Return the line's text, numbered among equal lines. None if it is in a loop, or cannot be read."""
    lines = linecache.getlines(filename)
    try:
        tree = ast.parse("".join(lines))
    except SyntaxError:  # The file has changed on disk.
        return None
    if number > len(lines) or _is_in_a_loop(tree, number):
        return None
    text = lines[number - 1].strip()
    return f"{text}#{sum(line.strip() == text for line in lines[:number])}"


def _is_in_a_loop(node: ast.AST, number: int, in_loop: bool = False) -> bool:
    for child in ast.iter_child_nodes(node):
        if getattr(child, "lineno", number + 1) <= number <= (getattr(child, "end_lineno", None) or 0):
            repeats = isinstance(child, ast.For | ast.AsyncFor | ast.While | ast.ListComp | ast.DictComp | ast.SetComp)
            is_function = isinstance(child, ast.FunctionDef | ast.AsyncFunctionDef)
            if _is_in_a_loop(child, number, repeats or (in_loop and not is_function)):
                return True
            in_loop = in_loop and not is_function
        elif not hasattr(child, "lineno") and _is_in_a_loop(child, number):  # Such as a `case` or a `with` item.
            return True
    return in_loop
