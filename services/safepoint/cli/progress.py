"""Shows on standard error how far a long command has come."""

import time
from typing import Self

from rich.live import Live
from rich.text import Text

from safepoint.cli.output import errors

_LOG_SECONDS = 5


class Progress:
    """One line that changes in a terminal, and elsewhere a new line every few seconds, as a CI log needs."""

    def __init__(self, *, in_place: bool = True) -> None:
        is_live = in_place and errors.is_terminal
        self._live = Live(console=errors, transient=True, redirect_stdout=False) if is_live else None
        self._logged_at = time.monotonic()

    def __enter__(self) -> Self:
        if self._live:
            self._live.start()
        return self

    def __exit__(self, *_: object) -> None:
        if self._live:
            self._live.stop()

    def show(self, text: str) -> None:
        if self._live:
            self._live.update(Text(text))
        elif time.monotonic() - self._logged_at >= _LOG_SECONDS:
            self._logged_at = time.monotonic()
            errors.print(text)
