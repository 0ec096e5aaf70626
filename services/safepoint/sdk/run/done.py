"""The result of a call that has nothing to wait for."""

from collections.abc import Generator


class Done:
    """May be awaited or not, so that neither spelling of the call is a mistake."""

    def __await__(self) -> Generator[None, None, None]:
        yield from ()
