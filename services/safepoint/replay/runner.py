"""Replays a stream of runs, with a bound on the turns that are in hand, and so on memory."""

import asyncio
import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from safepoint.admin.export.reading import read_export
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.errors import InvalidArgument
from safepoint.core.log.exported import ExportedRun, records_of
from safepoint.core.log.records import Kind, Record
from safepoint.core.names import RunRef
from safepoint.core.times import Duration, optional_seconds
from safepoint.replay.recorded_turns import recorded_turns
from safepoint.replay.results import (
    A_FORK,
    NO_TURN_ACTED,
    NO_TURN_YET,
    NOT_A_CONVERSATION,
    ReplayReport,
    RunResult,
    TurnResult,
)
from safepoint.replay.turn import TurnReplay
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.sdk.setup import Setup

PARALLEL_MAX = 1000


async def replay_runs(
    sp: Safepoint,
    runs: str | PathLike[str] | Iterable[ExportedRun] | AsyncIterable[ExportedRun],
    *,
    recorded: bool = False,
    parallel: int = 8,
    timeout: Duration | None = None,
    on_progress: Callable[[ReplayReport], object] | None = None,
    on_run: Callable[[RunResult], object] | None = None,
) -> ReplayReport:
    """Run each recorded turn through the handlers of `sp`, and compare what it does. `sp` need not be connected.

    `runs` is the path of a file from `safepoint runs export`, or a stream of its runs.
    Each turn starts from its recorded state and transcript. No tool runs: a call that matches the record gets its
    recorded result. Each `turn.call`, and each adapter's call of a model, is made afresh, or with `recorded` is
    answered from the record. Up to `parallel` turns run at once, each for `timeout`, by default its conversation's.
    `on_progress` gets the report so far after each turn and run, and `on_run` gets every run's result.
    """
    if not isinstance(sp, Safepoint):
        raise InvalidArgument(f"Pass the Safepoint that has the conversations, and not a {type(sp).__name__}.")
    if not (setup := setup_of(sp)).handlers:
        raise InvalidArgument("This Safepoint has no `@sp.conversation`. Import the module that registers them first.")
    if type(parallel) is not int or not 1 <= parallel <= PARALLEL_MAX:
        raise InvalidArgument(f"The number of parallel turns must be from 1 to {PARALLEL_MAX:,}.")
    if (seconds := optional_seconds(timeout, "timeout")) == 0:
        raise InvalidArgument("`timeout` must be more than 0.")
    replay = _Replay(setup, recorded, seconds, on_progress, on_run, asyncio.Semaphore(parallel), ReplayReport())
    try:
        with _unconnected(setup):
            async with asyncio.TaskGroup() as tasks:
                async for run in _each(read_export(Path(runs)) if isinstance(runs, str | PathLike) else runs):
                    await replay.start(run, tasks)
    except BaseExceptionGroup as group:  # From reading the runs, or from a callback.
        raise group.exceptions[0] from group.exceptions[0].__cause__
    return replay.report


@contextlib.contextmanager
def _unconnected(setup: Setup) -> Iterator[None]:
    """Keep a handler's own threads, which lack its context variables, from connecting an unused client."""
    if setup.connections:
        yield
        return
    setup.replays.append(None)
    try:
        yield
    finally:
        setup.replays.pop()


async def _each(runs: Iterable[ExportedRun] | AsyncIterable[ExportedRun]) -> AsyncIterator[ExportedRun]:
    if isinstance(runs, AsyncIterable):
        async for run in runs:
            yield run
    else:
        for run in runs:
            yield run
            await asyncio.sleep(0)


@dataclass(frozen=True, slots=True)
class _Replay:
    setup: Setup
    calls_from_record: bool
    timeout: float | None
    on_progress: Callable[[ReplayReport], object] | None
    on_run: Callable[[RunResult], object] | None
    slots: asyncio.Semaphore
    report: ReplayReport

    async def start(self, run: ExportedRun, tasks: asyncio.TaskGroup) -> None:
        """Start the run's turns, and return once the last one has started."""
        if not isinstance(run, ExportedRun):
            raise InvalidArgument("`runs` must be the path of one file from `safepoint runs export`, or its runs.")
        records, result = records_of(run), RunResult(run.id, run.tenant, run.agent, run.labels)
        place = ConversationRef.of_run(RunRef(run.tenant, run.id))
        if (reason := self._why_skipped(run, records)) or place is None:
            return self._add(replace(result, reason=reason))
        handler, turns = self.setup.handlers[place[0].name], []
        for turn in recorded_turns(records):
            await self.slots.acquire()
            replay = TurnReplay(self.setup, handler, place, turn)
            turns.append(tasks.create_task(self._take(replay, self.timeout or handler.timeout)))
        tasks.create_task(self._finish(result, turns))
        return None

    def _why_skipped(self, run: ExportedRun, records: Sequence[Record]) -> str | None:
        if run.withheld:
            return "it waits for a review that its exporter has not assessed, so its records were withheld"
        if records[0].header.kind is not Kind.CONVERSATION:
            return A_FORK if records[0].header.kind is Kind.FORK else NOT_A_CONVERSATION
        if any(each.header.event == "call_attached" and each.header.kind is Kind.INTERRUPT for each in records):
            return "it is a live call, whose turns a voice framework took"
        if run.agent not in self.setup.handlers:
            return f"this code has no conversation named {run.agent!r}"
        if not any(each.header.kind is Kind.TURN for each in records):
            return NO_TURN_YET
        return None

    async def _take(self, replay: TurnReplay, timeout: float) -> TurnResult:
        try:
            # In a task of its own, so that the callback is not called with the replayed turn's context variables.
            result = await asyncio.create_task(replay.run(calls_from_record=self.calls_from_record, timeout=timeout))
        finally:
            self.slots.release()
        self.report.add_turn(result)
        if self.on_progress is not None:
            self.on_progress(self.report)
        return result

    async def _finish(self, result: RunResult, tasks: list[asyncio.Task[TurnResult]]) -> None:
        turns = [await each for each in tasks]
        has_record = any(each.ended == "answered" or each.recorded_actions or each.differences for each in turns)
        reason = None if has_record else NO_TURN_ACTED
        self._add(replace(result, turns=turns, reason=reason))

    def _add(self, result: RunResult) -> None:
        self.report.add_run(result)
        if self.on_run is not None:
            self.on_run(result)
        if self.on_progress is not None:
            self.on_progress(self.report)
