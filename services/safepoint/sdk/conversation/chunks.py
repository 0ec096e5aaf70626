"""Sends the chunks that a turn emits to the conversation's listeners."""

from safepoint.core.state.values import Json
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.follower import Follower


class ChunkSender:
    """One attempt's chunks. `attempt` is the depth of the record that started it."""

    def __init__(self, connection: Connection, follower: Follower, turn: int, attempt: int) -> None:
        self._texts: list[str] = []

    @property
    def text(self) -> str:
        """The text of the chunks so far."""
        return "".join(self._texts)

    def add(self, chunk: Json) -> None:
        if isinstance(chunk, str):
            self._texts.append(chunk)

    async def drain(self) -> None:
        """Return once every chunk so far has been sent or given up."""
