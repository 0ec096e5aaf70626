"""`safepoint replay` as an assertion."""

from collections.abc import AsyncIterable, Iterable
from os import PathLike

from safepoint.core.log.exported import ExportedRun
from safepoint.core.times import Duration
from safepoint.replay import ReplayReport, replay_runs
from safepoint.sdk.client import Safepoint


async def assert_replays_same(
    sp: Safepoint,
    runs: str | PathLike[str] | Iterable[ExportedRun] | AsyncIterable[ExportedRun],
    *,
    recorded: bool = False,
    parallel: int = 8,
    timeout: Duration | None = None,
) -> ReplayReport:
    """Replay a file from `safepoint runs export`, and raise `AssertionError` with the differences if an action differs.

    It also raises if most conversations were skipped. It needs no servers, and with `recorded` it asks no model.
    """
    __tracebackhide__ = True  # pytest then points at the caller's line.
    report = await replay_runs(sp, runs, recorded=recorded, parallel=parallel, timeout=timeout)
    if not report.passed:
        why = "Most conversations were skipped." if report.same else "No run could be replayed."
        raise AssertionError(str(report) if report.different else f"{why} {report}")
    return report
