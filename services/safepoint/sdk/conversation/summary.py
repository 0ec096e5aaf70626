"""Calls a conversation's `summarize` function as its run ends."""

import functools
import logging
from collections.abc import Callable
from typing import Any

from safepoint.common.error_text import describe_error
from safepoint.core.state.values import through_json
from safepoint.sdk.conversation.turn import Turn
from safepoint.sdk.run.effect_call import call_anywhere

_SUMMARY_CHARS_MAX = 100_000

_logger = logging.getLogger("safepoint")


async def summary_of(summarize: Callable[[Turn[Any]], Any], turn: Turn[Any]) -> str | None:
    """Return the summary as text that can be stored. If the function raises, log that and return None."""
    try:
        summary = await call_anywhere(functools.partial(summarize, turn))
        return None if summary is None else str(through_json(str(summary)[:_SUMMARY_CHARS_MAX], "summary"))
    except (Exception, SystemExit) as error:
        _logger.warning("The summary of run %r raised %s", turn.run, describe_error(error))
        return None
