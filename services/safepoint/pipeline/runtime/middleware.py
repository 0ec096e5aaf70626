"""The FastStream middleware of every consumer: one retries a failed batch, and one paces the fetching."""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from faststream import BaseMiddleware
from faststream.exceptions import NackMessage

from safepoint import metrics
from safepoint.common.error_text import describe_error
from safepoint.pipeline.runtime.backoff import back_off
from safepoint.pipeline.runtime.handler import Halt
from safepoint.pipeline.runtime.health import Health

_PAUSE_MS_PER_RECORD = 5
# Every call in an attempt has a deadline of seconds, so an attempt that takes this long is stuck, whatever is down.
_ATTEMPT_SECONDS_MAX = 300


class Retrier:
    """Runs a consumer's work, one piece at a time, and repeats each piece until it succeeds."""

    def __init__(self, consumer: str, health: Health, stopping: asyncio.Event) -> None:
        self.batch_seconds = metrics.BATCH_SECONDS.labels(consumer)
        self.halt: Halt | None = None
        self.busy = asyncio.Lock()
        metrics.RETRIES.labels(consumer)  # The series must exist at 0, or `rate` would miss the first failure.
        self._consumer = consumer
        self._health = health
        self._stopping = stopping

    async def run(self, work: Callable[..., Awaitable[None]], *arguments: Any) -> bool:
        """Return whether the work was done. Retries end only when the consumer is stopping, as after a `Halt`."""
        async with self.busy:
            failures = 0
            try:
                while not self._stopping.is_set():  # tenacity would add to the time of every verdict.
                    self._health.beat("work", _ATTEMPT_SECONDS_MAX)
                    try:
                        await work(*arguments)
                        return True
                    except Halt as halt:
                        self.halt = halt
                        self._stopping.set()
                    except Exception as error:
                        self._health.report("work", describe_error(error))
                        await back_off(self._consumer, error, failures)
                        failures += 1
                return False
            finally:
                self._health.clear_beat("work")
                self._health.report("work", None)


class RetryMiddleware(BaseMiddleware):
    """Retries a batch in place. A nack alone would bring its records back at once, and in other batches."""

    async def consume_scope(self, call_next: Callable[[Any], Awaitable[Any]], msg: Any) -> None:
        retrier: Retrier = self.context.get("retrier")
        with retrier.batch_seconds.time():
            if not await retrier.run(call_next, msg):
                raise NackMessage


@dataclass(frozen=True, slots=True)
class Pace:
    """The size of a consumer's batches, and how long it pauses after a batch that has brought it up to date.

    A consumer that is woken by every record takes the processor from the agents that write them. So the pause is
    longer the busier the topic is. After a quiet spell the consumer reacts at once.
    """

    batch_max: int = 2000
    pause_ms_min: float = 0
    pause_ms_max: float = 0

    def pause_seconds(self, records: int) -> float:
        if records >= self.batch_max:
            return 0
        return min(self.pause_ms_min + records * _PAUSE_MS_PER_RECORD, self.pause_ms_max) / 1000


class PaceMiddleware(BaseMiddleware):
    """Delays the next fetch as `Pace` says. A sleep here would leave aiokafka fetching, a record at a time."""

    async def consume_scope(self, call_next: Callable[[Any], Awaitable[Any]], msg: Any) -> Any:
        seconds = self.context.get("pace").pause_seconds(len(msg.raw_message))
        if seconds and not msg.has_more_behind():  # A fetch is bounded in bytes too, so large records fill no batch.
            self.context.get("delay").start(seconds)
        return await call_next(msg)
