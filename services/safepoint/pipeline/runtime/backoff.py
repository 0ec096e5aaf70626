"""How every consumer waits between tries of work that has failed, and how often it logs the failure."""

import asyncio

from safepoint import metrics
from safepoint.common.error_text import describe_error
from safepoint.core.errors import KeyMissing, LogGap
from safepoint.pipeline.runtime.logs import log

_BACKOFF_SECONDS = (0.05, 0.1, 0.2, 0.4, 0.8, 1)
# With the longest back-off, an outage is logged about twice a minute.
_RETRIES_PER_LOG_LINE = 30


async def back_off(consumer: str, error: Exception, earlier_failures: int) -> None:
    """Count a failure, log it if a line is due, and wait until the next try."""
    metrics.RETRIES.labels(consumer).inc()
    if earlier_failures % _RETRIES_PER_LOG_LINE == 0:
        (log.error if isinstance(error, LogGap | KeyMissing) else log.warning)("retrying", error=describe_error(error))
    await asyncio.sleep(_BACKOFF_SECONDS[min(earlier_failures, len(_BACKOFF_SECONDS) - 1)])
