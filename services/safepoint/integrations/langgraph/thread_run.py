"""A thread's run, as a node or a tool sees it."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from safepoint.core.customers.context import Context
from safepoint.core.log.records import Evidence
from safepoint.core.names import check_name
from safepoint.core.times import Duration, optional_seconds
from safepoint.integrations.langgraph.bridge import Bridge
from safepoint.integrations.langgraph.latest import ROOT
from safepoint.integrations.langgraph.open_thread import OpenThread
from safepoint.integrations.langgraph.read_sets import ReadSet
from safepoint.integrations.langgraph.tasks import TaskAttempt, known_to_caller
from safepoint.integrations.langgraph.threads import Threads
from safepoint.sdk.hosting.cross_loop import Result, on_loop
from safepoint.sdk.run.effect_call import InDoubt
from safepoint.sdk.run.replies import Decision, Verdict
from safepoint.sdk.run.run import Run

_POLL_SECONDS = 0.001


class ThreadRun:
    """Each call is that of `Run`, and first makes the steps before it durable."""

    def __init__(self, bridge: Bridge, thread_id: str, task: Mapping[str, Any] | None = None) -> None:
        self.id = thread_id
        self._bridge = bridge
        self._task = task  # Its `configurable`.

    @property
    def sync(self) -> Any:
        """The same calls for code that cannot await, such as `run.sync.effect(...)`."""
        return _Blocking(self)

    async def effect(
        self, name: str, fn: Callable[..., Any], *args: Any, in_doubt: InDoubt | None = None, **options: Any
    ) -> Any:
        """Call `fn` once in this thread for this name. Its key comes from the thread and the name alone."""
        fn, in_doubt = _on_this_loop(fn), _on_this_loop(in_doubt)

        async def call(holding: OpenThread, sighting: ReadSet) -> Any:
            with _effect_call(holding, sighting, name, TaskAttempt.of(self._task) if self._task else None):
                return await holding.run.effect(name, fn, *args, in_doubt=in_doubt, **options)

        return await self._hold(call)

    async def claim(
        self, field: str, value: Any, *, confidence: float, evidence: Sequence[Evidence], wait: Duration = 2
    ) -> Verdict:
        async def call(holding: OpenThread, sighting: ReadSet) -> Verdict:
            # The run is reopened at any pause, so its opening does not show how far the graph has come.
            holding.opened.claims.pass_claims(max(holding.tips.claims_passed, sighting.claims_passed))
            verdict = await holding.run.claim(field, value, confidence=confidence, evidence=evidence, wait=wait)
            place = list(holding.writer.journal.claims).index(verdict.id) + 1
            sighting.claims_passed = max(sighting.claims_passed, place)
            return verdict

        return await self._hold(call)

    async def propose(
        self,
        name: str,
        conclusion: Any,
        *,
        action: Any = None,
        confidence: float,
        evidence: Sequence[Evidence],
        wait: Duration = 0,
        expires: Duration | None = None,
    ) -> Decision:
        """In a node, this interrupts the graph until a person has decided. Go on with `graph.ainvoke(None, config)`."""
        decision = await self._call(
            lambda run: run.propose(
                name, conclusion, action=action, confidence=confidence, evidence=evidence, wait=wait, expires=expires
            )
        )
        if decision.status == "pending" and self._task is not None:
            # Not `interrupt()`, whose resume value would let the graph's caller stand in for the reviewer.
            raise GraphInterrupt([Interrupt({"proposal": name, "review": decision.id}, decision.id)])
        return decision

    async def context(self) -> Context:
        return await self._call(lambda run: run.context())

    async def facts(self) -> Mapping[str, Any]:
        async def read(run: Run[Any]) -> Mapping[str, Any]:
            return run.facts

        return await self._call(read)

    async def identify(self, customer: str) -> None:
        await self._call(lambda run: run.identify(customer))

    async def finish(self, result: Any = None, *, summary: str | None = None) -> None:
        """End the thread, once the graph has returned. It can still be read, and takes no more turns."""
        await self._call(lambda run: run.finish(result, summary=summary))

    async def _call(self, call: Callable[[Run[Any]], Awaitable[Result]]) -> Result:
        return await self._hold(lambda holding, _: call(holding.run))

    async def _hold(self, call: Callable[[OpenThread, ReadSet], Awaitable[Result]]) -> Result:
        async def held(threads: Threads) -> Result:
            sighting = threads.sightings.of(self.id, self._task or {})
            async with threads.hold(self.id, sighting) as holding:
                if self._task is not None:
                    await _catch_up(threads, holding, sighting, self._task)
                return await call(holding, sighting)

        return await self._bridge.call(held)


@contextlib.contextmanager
def _effect_call(holding: OpenThread, sighting: ReadSet, name: str, task: TaskAttempt | None) -> Iterator[None]:
    """Tell the run which effects this caller knows of, and keep the outcome that it sees with its task."""
    effects, tips, journal = sighting.effects, holding.tips, holding.writer.journal

    def is_known(other: str) -> bool:
        if other in map(journal.effect_name, effects.calling) or other in holding.effects_seen:
            return True
        step = tips.effects_in_step.get(other)
        return effects.has_seen(other) or (task is not None and step is not None and step == task.runs_under(ROOT))

    if task:
        effects.begin(task)
    effects.calling.append(name)
    token = known_to_caller.set(is_known)
    try:
        yield
    finally:
        known_to_caller.reset(token)
        effects.calling.remove(name)
        if task:
            effects.see(task, holding.take_effects_seen())
        else:
            holding.effects_seen |= holding.take_effects_seen()


async def _catch_up(threads: Threads, holding: OpenThread, sighting: ReadSet, task: Mapping[str, Any]) -> None:
    """LangGraph saves in the background by default, so the checkpoint that led to this task may not be here yet."""
    tips = holding.tips
    sighting.check_conflict(tips)
    if task.get("__pregel_durability") != "exit":
        try:
            async with asyncio.timeout(threads.connection.backend.timeout_seconds):
                while any(sighting.awaits(tips, *each) for each in task.get("checkpoint_map", {}).items()):
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise sighting.behind() from None  # It was refused, or the thread is past it.
    await holding.save("node_wrote")


def _on_this_loop(fn: Any) -> Any:
    """An async function may use clients that belong to its caller's event loop."""
    try:
        signature = inspect.signature(fn)
    except (TypeError, ValueError):  # It is no function, or is one in C.
        return fn
    loop = asyncio.get_running_loop()

    async def awaited(result: Awaitable[Any]) -> Any:
        return await result

    def call(*args: Any, **kwargs: Any) -> Any:
        result = fn(*args, **kwargs)
        return on_loop(loop, awaited(result)) if inspect.isawaitable(result) else result

    async def call_async(*args: Any, **kwargs: Any) -> Any:
        return await on_loop(loop, fn(*args, **kwargs))

    wrapper: Any = call_async if inspect.iscoroutinefunction(fn) else call
    wrapper.__wrapped__ = fn  # The effect reads its identity and its return annotation from `fn`.
    wrapper.__signature__ = signature
    return wrapper


class _Blocking:
    def __init__(self, run: ThreadRun) -> None:
        self._run = run

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._run, name)
        return lambda *args, **kwargs: self._run._bridge.block(method(*args, **kwargs))


class ThreadBlock:
    """For `async with` or `with`."""

    def __init__(self, bridge: Bridge, thread_id: str, customer: str | None, wait: Duration | None, new: bool) -> None:
        self._bridge = bridge
        self._id = thread_id
        self._options = (
            None if customer is None else check_name(customer, "customer"),
            optional_seconds(wait, "wait"),
            new,
        )

    async def __aenter__(self) -> ThreadRun:
        threads = await self._bridge.connected()
        self._loop, self._exits = threads.connection.loop, contextlib.AsyncExitStack()
        try:
            await on_loop(self._loop, self._exits.enter_async_context(threads.pin(self._id, *self._options)))
        except asyncio.CancelledError:
            await self.__aexit__()  # The other loop may have got in all the same.
            raise
        return ThreadRun(self._bridge, self._id)

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.shield(on_loop(self._loop, self._exits.aclose()))

    def __enter__(self) -> ThreadRun:
        return self._bridge.block(self.__aenter__())

    def __exit__(self, *exc_info: object) -> None:
        self._bridge.block(self.__aexit__())
