"""Registers the conversation that live calls attach to."""

from typing import Any

from safepoint.core.engine.schema import Migration
from safepoint.core.errors import InvalidArgument
from safepoint.core.times import Duration
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.conversation.handler import Handler, Registration
from safepoint.sdk.conversation.tool import Tool
from safepoint.sdk.conversation.turn import Turn, attempt_of
from safepoint.sdk.hosting.live_call.recorder import Recorder


def conversation(
    sp: Safepoint,
    name: str,
    *,
    state: Any = dict,
    idle: Duration = 1800,
    version: int = 1,
    migrate: Migration | None = None,
) -> Handler:
    """Register the conversation of live calls. A verified caller who rings back within `idle` carries on.

    The first call registers it with the defaults. Call this at import to set them, and so that a process which has
    had no call, such as `safepoint worker`, makes approved actions and ends runs.
    """
    return sp.conversation(name, state=state, idle=idle, version=version, migrate=migrate)(_take_turn)


def handler_for(sp: Safepoint, name: str) -> Registration:
    if name not in setup_of(sp).handlers:
        conversation(sp, name)
    if (handler := setup_of(sp).handlers[name]).fn is not _take_turn:
        raise InvalidArgument(f"The conversation {name!r} has a handler of its own. Give live calls another name.")
    return handler


def check_tool(tool: Tool) -> None:
    """Raise if the tool could not be made once a person has approved it, which may be after the call."""
    if tool.needs_turn and tool.approve is not False:
        raise InvalidArgument(
            f"The tool {tool.name!r} needs approval, so it may be made after the call has ended, when there is nothing "
            f"to pass as `{tool.needed_context[0]}`. Do without that parameter, and have the tool return its result."
        )


async def _take_turn(turn: Turn[Any]) -> None:
    attempt = attempt_of(turn)
    if isinstance(recorder := attempt.owned.follower.call, Recorder):
        await recorder.take_turn(turn)
    elif turn.event is None:  # Its call has gone, and nobody knows how much the caller heard.
        attempt.interrupt(None)
    else:  # The event joins the transcript for the next call. No model has seen it.
        attempt.progress.seen.clear()
