"""Runs a scenario once for each point at which its process could die, and compares the outcomes."""

import asyncio
import contextlib
import inspect
import time
from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field
from typing import Any, TypeVar

from safepoint.adapters.memory.link import Server
from safepoint.adapters.memory.log import MemoryKafka
from safepoint.core.errors import InvalidArgument, RunFinished
from safepoint.core.log.codec import decode
from safepoint.core.log.records import EXTERNAL_KINDS, Header, Kind, Record, Tier
from safepoint.core.names import RunRef
from safepoint.core.ports import Topic
from safepoint.core.times import Duration, seconds
from safepoint.sdk.client import Safepoint, setup_of
from safepoint.testing.effect_outcomes import EffectOutcomes
from safepoint.testing.outcome import Outcome, ProblemKind, differences, outcome_of
from safepoint.testing.process import Crashed, Process
from safepoint.testing.world import World

Result = TypeVar("Result")
Scenario = Callable[[World], Awaitable[object]]

_WITHOUT_A_LEASE = EXTERNAL_KINDS | {Kind.CONVERSATION}


@dataclass(frozen=True, slots=True)
class Problem:
    point: str
    kind: ProblemKind
    detail: str

    def __str__(self) -> str:
        return f"After a crash {self.point}: {self.detail}."


@dataclass(frozen=True, slots=True)
class CrashReport:
    points: list[str]
    problems: list[Problem]
    needed_a_person: list[str] = field(default_factory=list)  # The points after which an effect had to be settled.

    def check(self) -> None:
        """Fail the test if there is any problem."""
        __tracebackhide__ = True
        if self.problems:
            raise AssertionError(str(self))

    def __bool__(self) -> bool:
        raise InvalidArgument("A crash report is neither true nor false. Call `check()`, or read `problems`.")

    def __str__(self) -> str:
        summary = f"Crash points: {len(self.points)}. Problems: {len(self.problems)}."
        return "\n".join([summary, *map(str, self.problems)])


async def crash_test(
    scenario: Scenario,
    sp: Safepoint | None = None,
    *,
    reset: Callable[[], object] | None = None,
    ignore: Collection[str] = (),
    timeout: Duration = 10,
) -> CrashReport:
    """Run `scenario(world)` in a fresh world for each crash point: before and after every boundary and effect.

    If the scenario's own process dies, it is called again from the top; if the worker does, another takes over.
    The worker runs every turn of a conversation, so the scenario, which plays the customer, goes on.
    An effect that the crash leaves waiting for a person is settled at once, with what really happened.
    `reset` is called before each world, for your fakes. `ignore` names fields that may differ, at any depth.
    `timeout` is the real time that each world is given.
    """
    if isinstance(ignore, str):
        raise InvalidArgument('`ignore` is a list of field names, such as ["created_at"].')
    timeout_seconds = seconds(timeout, "timeout")

    async def trial(crash_at: int | None) -> _Trial:
        if reset is not None and inspect.isawaitable(resetting := reset()):
            await resetting
        return _Trial(sp, scenario, crash_at, timeout_seconds)

    baseline = await trial(None)
    expected = await baseline.run()
    if not baseline.points:
        raise InvalidArgument("The scenario wrote no checkpoint. Use `world.sp`, or pass your client as `sp`.")
    for _, detail in differences(expected, await (await trial(None)).run(), ignore):
        raise InvalidArgument(
            f"The scenario comes out differently even without a crash: {detail}. "
            "Put your fakes back with `reset=`, or name the fields that may differ in `ignore=`."
        )
    report = CrashReport([], [])
    for index in range(len(baseline.points)):
        crashed = await trial(index)
        try:
            found = list(differences(expected, await crashed.run(), ignore))
        except Exception as error:
            if crashed.crash_point is None:
                raise
            found = [("failed", f"the scenario raised {type(error).__name__}: {str(error).rstrip('.')}")]
        if crashed.crash_point is not None:
            report.points.append(crashed.crash_point)
            report.problems.extend(Problem(crashed.crash_point, *each) for each in found)
            if crashed.needed_a_person:
                report.needed_a_person.append(crashed.crash_point)
    return report


class _Trial(World):
    """A world that plays the scenario once, and kills its client or worker at point number `crash_at`."""

    def __init__(self, sp: Safepoint | None, scenario: Scenario, crash_at: int | None, timeout_seconds: float) -> None:
        super().__init__(sp)
        self.points: list[str] = []
        self.crash_point: str | None = None
        self.needed_a_person = False
        self._scenario = scenario
        self._crash_at = crash_at
        self._timeout_seconds = timeout_seconds
        self._victim: asyncio.Future[Process] = asyncio.get_running_loop().create_future()
        self._effects = EffectOutcomes(self._reach_inside_tool)
        self._intents_of_victim: set[str] = set()
        self._new_process = lambda: _CrashableProcess(self._reach, self._settle_if_in_review)

    async def run(self) -> Outcome:
        async with self._effects.observing(), self:
            try:
                await self._play_through()
                return await outcome_of(self, self._servers, needed_a_person=self.needed_a_person)
            finally:
                await self.crash()  # Ends whatever the scenario has left running.

    async def attach(self, sp: Safepoint) -> Safepoint:
        await super().attach(sp)
        setup_of(sp).owners_here().handlers = {}
        return sp

    def _adopt(self, sp: Safepoint) -> None:
        super()._adopt(sp)
        if sp is self.sp:
            setup_of(sp).owners_here().handlers = {}  # It leaves every turn to the worker.

    async def _play_through(self) -> None:
        client, deadline = self._clients[self.sp], time.monotonic() + self._timeout_seconds
        playing = client.spawn(self._play())
        await self._first_of([playing, self._victim], deadline)
        if self._victim.done():
            self._servers.redis.expire_unrenewed_leases()
            if self._victim.result() is client:
                await self.crash()
                playing = self._clients[self.sp].spawn(self._play())
            else:
                await self.crash("worker")
            await self._first_of([playing], deadline)
        playing.result()
        await self.advance(1)  # A worker that has just started finds its runs.

    async def _play(self) -> None:
        try:
            await self._scenario(self)
        except RunFinished as finished:
            # The process may have finished the run before it crashed.
            if self.crash_point is None or finished.status == "canceled":
                raise
        await self.settle()

    async def _first_of(self, futures: list[asyncio.Future[Any]], deadline: float) -> None:
        """Wait until one of `futures` is done. The deadline is in real time: the scenario may move the loop's clock."""
        while not any(each.done() for each in futures):
            if (left := deadline - time.monotonic()) <= 0:
                raise TimeoutError(f"It had not ended after {self._timeout_seconds:g} s.")
            await asyncio.wait(futures, timeout=left, return_when=asyncio.FIRST_COMPLETED)

    async def _settle_if_in_review(self, header: Header) -> None:
        """Settle a doubt that the crash caused, as soon as its review opens. Any other doubt is the scenario's own."""
        opens_review = header.kind is Kind.DOUBT and header.tier is Tier.SUPERVISOR_REVIEW
        if not opens_review or header.subject not in self._intents_of_victim:
            return
        self._intents_of_victim.remove(header.subject)
        if (truth := await self._effects.of(header.subject)) is not None:
            self.needed_a_person = True
            await self.sp.settle(
                header.run,
                header.name or "",
                truth.outcome,
                truth.result,
                actor="crash_test",
                note=truth.note,
                tenant=header.tenant,
            )

    def _reach_inside_tool(self, process: Process, point: str) -> None:
        if isinstance(process, _CrashableProcess) and not process.dead:
            with contextlib.suppress(Crashed):  # The function may be its provider's, which goes on.
                self._reach(process, point)

    def _reach(self, process: "_CrashableProcess", point: str) -> None:
        worker = self._services.get("worker")
        if process is not self._clients[self.sp] and not (worker and process is worker[0]):
            return
        if len(self.points) == self._crash_at:
            self.crash_point = f"{point} (point {len(self.points) + 1})"
            self._intents_of_victim = process.intents
            process.kill()
            self._victim.set_result(process)
        self.points.append(point)
        process.refuse_if_dead()


class _CrashableProcess(Process):
    """A process that reports each crash point that it reaches, and each record that it has appended."""

    def __init__(
        self, reach: Callable[["_CrashableProcess", str], None], appended: Callable[[Header], Awaitable[None]]
    ) -> None:
        super().__init__()
        self.intents: set[str] = set()
        self._reach = reach
        self._appended = appended

    async def call(self, server: Server, action: str, work: Callable[[], Result], about: object = None) -> Result:
        self.refuse_if_dead()
        if action == "release":
            self._reach(self, "before the run is let go")
        records = _appended(action, about)
        if not isinstance(server, MemoryKafka) or all(each.header.kind in _WITHOUT_A_LEASE for each in records):
            return await super().call(server, action, work, about)
        self.intents.update(each.id for each in records if each.header.kind is Kind.INTENT)
        for index, record in enumerate(records):
            try:
                self._reach(self, _points_around(record.header)[0])
            except Crashed:  # Kafka may take only the first records of a request.
                for each in records[:index] if server.up else ():
                    server.append(Topic.CHECKPOINTS, RunRef(each.header.tenant, each.header.run).key.encode(), each.raw)
                raise
        result = await super().call(server, action, work, about)
        self._reach(self, _points_around(records[-1].header)[1])
        for record in records:
            await self._appended(record.header)
        return result


def _appended(action: str, about: object) -> list[Record]:
    match action, about:
        case "append", (Topic.CHECKPOINTS, bytes(raw)):
            return [decode(raw)]
        case "append_all", (Topic.CHECKPOINTS, list(raws)):
            return [decode(raw) for raw in raws]
    return []


def _points_around(header: Header) -> tuple[str, str]:
    name = repr(header.name)
    if header.kind is Kind.INTENT:
        return f"before the effect {name} is begun", f"just before the effect {name} is called"
    if header.kind is Kind.RESULT:
        return f"just after the effect {name} was called", f"after the result of the effect {name} is saved"
    boundary = f"{header.event} {name}" if header.name else header.event
    boundary += f" of turn {header.turn}" if header.turn else ""
    return f"before {boundary} is saved", f"after {boundary} is saved"
