"""Runs the resolver's look-ups apart from the batches, so that a slow one delays only its own contact."""

from collections.abc import Awaitable, Callable, Sequence

from safepoint import metrics
from safepoint.common.error_text import describe_error
from safepoint.common.tasks import Background, Batcher
from safepoint.core.errors import SafepointError
from safepoint.pipeline.hydrator.callers import Arrival
from safepoint.pipeline.runtime.logs import log
from safepoint.sdk.customers.finding import Finder
from safepoint.sdk.customers.resolving import ResolverFailed

LOOKUPS_WAITING_MAX = 10_000


class Lookups:
    """A contact's link stays pending unless its look-up ends with an answer, so a failure or a crash writes nothing."""

    def __init__(
        self, finder: Finder, background: Background, stage: Callable[[list[Arrival]], Awaitable[None]]
    ) -> None:
        self._finder = finder
        self._background = background
        self._stage = stage
        self._answered = Batcher(self._stage_answered)
        self._waiting = 0

    def start(self, arrivals: Sequence[Arrival]) -> None:
        admitted = arrivals[: LOOKUPS_WAITING_MAX - self._waiting]
        self._waiting += len(admitted)
        for arrival in admitted:
            arrival.contact.channel = ""  # Its link has the digest, and no other part of it can be large.
            self._background.start(self._look_up(arrival))
        if shed := len(arrivals) - len(admitted):
            log.warning("addresses not looked up", count=shed, error="Too many look-ups are waiting for the resolver.")
            _count_failed("timeout", shed)

    async def _look_up(self, arrival: Arrival) -> None:
        try:
            arrival.resolved = await self._finder.resolve(arrival.contact.tenant, arrival.contact.customer_address)
            metrics.RESOLVER_LOOKUPS.labels("ok").inc()
            await self._answered(arrival)
        except SafepointError as error:
            _count_failed(error.result if isinstance(error, ResolverFailed) else "error", 1)
        finally:
            self._waiting -= 1

    async def _stage_answered(self, arrivals: list[Arrival]) -> list[None]:
        try:
            await self._stage(arrivals)
        except Exception as error:  # As in a batch, an error must not stop the hydrator.
            log.warning("context not staged", count=len(arrivals), error=describe_error(error))
            metrics.STAGINGS.labels("skipped").inc(len(arrivals))
        return [None] * len(arrivals)

    async def close(self) -> None:
        await self._answered.close()


def _count_failed(result: str, count: int) -> None:
    metrics.RESOLVER_LOOKUPS.labels(result).inc(count)
    metrics.STAGINGS.labels("skipped").inc(count)
