"""Follows who is speaking in a live call, and divides the call into exchanges. Nothing here waits."""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field

# An event is told only after this much silence, as the caller's words arrive a moment after they have stopped.
_PAUSE_SECONDS = 0.3
# How long an exchange that was talked over waits for its framework to say what was heard.
_HEARD_SECONDS = 1
# An exchange in which nothing has happened for this long is over, as its model or its speech has failed.
_SILENT_SECONDS = 120


@dataclass(eq=False, slots=True)
class Exchange:
    """An utterance of the caller or an event, if there was one, and all that the agent then says and does."""

    spoken: list[str] = field(default_factory=list)
    tools: int = 0  # Its calls of tools that have not returned.
    lacks_history: bool = False  # Its model was asked before the customer's earlier calls had been restored.
    request: object = None  # Stands for the request to the model whose calls of tools are being made.
    is_over: bool = False
    is_whole: bool = False  # The agent finished, and was not talked over.


class Speech:
    """An adapter reports here what its framework does, in order, on the client's event loop."""

    def __init__(self, record: Callable[[Exchange, str | None], object], on_change: Callable[[], None]) -> None:
        """`record` is given an exchange that has something to store, with any utterance that began it."""
        self.exchange: Exchange | None = None  # The one that is under way.
        self.has_ended = False
        self._record, self._on_change = record, on_change
        self._loop = asyncio.get_running_loop()
        self._is_caller_speaking = False
        self._has_paused = False
        self._timer: asyncio.TimerHandle | None = None
        self._note_activity()

    @property
    def is_quiet(self) -> bool:
        return self._has_paused and not (self.exchange or self._is_caller_speaking or self.has_ended)

    def caller_speaking(self, is_speaking: bool) -> None:
        self._is_caller_speaking = is_speaking
        self._note_activity()

    def caller_said(self, text: str) -> None:
        """Begin an exchange with the caller's final utterance. One that is under way ends as interrupted."""
        if text.strip() and not self.has_ended:
            self.interrupt()("")
            self._record(self.agent_began(), text)

    def agent_began(self) -> Exchange:
        """Note that the agent is thinking or speaking, and return the exchange. With none under way, one begins."""
        if self.has_ended:
            return Exchange(is_over=True)
        self.exchange = self.exchange or Exchange()
        self._note_activity()
        return self.exchange

    def model_asked(self) -> None:
        """Note that the model has been sent the framework's context as it is now."""
        exchange = self.agent_began()
        exchange.lacks_history, exchange.request = False, object()

    def agent_said(self, text: str) -> None:
        """Add text that the caller has heard."""
        self._add(self.agent_began(), text)

    def agent_finished(self) -> None:
        """End the exchange: the agent has been heard to its end, and its context has every tool's result."""
        if (exchange := self.exchange) is not None and not exchange.tools:
            self.exchange, exchange.is_whole, exchange.is_over = None, True, True
            self._note_activity()
            self._on_change()

    def interrupt(self) -> Callable[[str], None]:
        """End the exchange as talked over. Within a second, give the returned function any more text that was heard."""
        exchange, self.exchange = self.exchange, None
        self._note_activity()
        if exchange is None:
            return lambda _: None

        def end(heard: str) -> None:
            timer.cancel()
            if not exchange.is_over:
                self._add(exchange, heard)
                exchange.is_over = True
                self._on_change()

        timer = self._loop.call_later(_HEARD_SECONDS, end, "")
        return end

    def end(self) -> None:
        self.interrupt()("")
        self.has_ended = True
        self._note_activity()

    def _add(self, exchange: Exchange, text: str) -> None:
        if text.strip() and not exchange.is_over:
            exchange.spoken.append(text.strip())
            self._record(exchange, None)

    def _note_activity(self) -> None:
        self._has_paused = False
        if self._timer is not None:
            self._timer.cancel()
        if not self.has_ended:
            self._timer = self._loop.call_later(_SILENT_SECONDS if self.exchange else _PAUSE_SECONDS, self._on_silence)

    def _on_silence(self) -> None:
        if self.exchange is None:
            self._has_paused = True
            self._on_change()
        elif self.exchange.tools:  # Each has a time-out of its own.
            self._note_activity()
        else:
            self.interrupt()("")
