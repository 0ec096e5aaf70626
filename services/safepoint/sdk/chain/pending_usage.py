"""Keeps reports of usage until the run's next record takes them, so that no report waits for Kafka."""

import threading
from dataclasses import asdict

from safepoint.core.log.usage import ModelUsage, Usage, add_usage

# Past this many, reports are summed by model, which bounds a header.
_REPORTS_MAX = 64


class PendingUsage:
    """A plain function runs in a thread, so any thread may `add`."""

    def __init__(self) -> None:
        self._reports: list[ModelUsage] = []
        self._lock = threading.Lock()

    def __bool__(self) -> bool:
        return bool(self._reports)

    def add(self, *reports: ModelUsage) -> None:
        with self._lock:
            self._reports += reports
            if len(self._reports) > _REPORTS_MAX:
                add_usage(totals := dict[str, Usage](), self._reports)
                self._reports = [ModelUsage(model=model, **asdict(usage)) for model, usage in totals.items()]

    def take(self) -> list[ModelUsage]:
        with self._lock:
            taken, self._reports = self._reports, []
        return taken
