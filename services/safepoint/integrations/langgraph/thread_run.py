"""A thread's run, as a node or a tool sees it."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from langgraph.errors import GraphInterrupt
from langgraph.types import Interrupt

from safepoint.core.customers.context import Context
from safepoint.core.engine.caller import Caller
from safepoint.core.engine.replies import Decision, Handoff, Verdict
from safepoint.core.log.records import Evidence
from safepoint.core.names import check_labels, check_name
from safepoint.core.times import Duration, optional_seconds
from safepoint.integrations.langgraph.awaited import UNNAMED, Request, RequestKind
from safepoint.integrations.langgraph.graph_state import graph_states
from safepoint.integrations.langgraph.latest import ROOT
from safepoint.integrations.langgraph.open_thread import OpenThread
from safepoint.integrations.langgraph.read_sets import ReadSet
from safepoint.integrations.langgraph.tasks import TaskAttempt
from safepoint.integrations.langgraph.threads import Threads
from safepoint.sdk.host import InDoubt, Run
from safepoint.sdk.hosting.bridge import Bridge
from safepoint.sdk.hosting.cross_loop import Result, bind_to_running_loop, on_loop

_POLL_SECONDS = 0.001

Answer = TypeVar("Answer", Decision, Handoff)


class ThreadRun:
    """Offers the calls of `Run` in a graph. Each call first makes the graph's earlier steps durable."""

    def __init__(self, bridge: Bridge[Threads], thread_id: str, task: Mapping[str, Any] | None = None) -> None:
        self.id = thread_id
        self._bridge = bridge
        self._task = task  # The `configurable` of the calling node or tool.

    @property
    def sync(self) -> Any:
        """The same calls for code that cannot await, such as `run.sync.effect(...)`."""
        return _Blocking(self._bridge, self)

    async def effect(
        self, name: str, fn: Callable[..., Any], *args: Any, in_doubt: InDoubt | None = None, **options: Any
    ) -> Any:
        """Call `fn` once in this thread for this name. Its key comes from the thread and the name alone."""
        fn, in_doubt = bind_to_running_loop(fn), bind_to_running_loop(in_doubt)

        async def call(thread: OpenThread, read_set: ReadSet) -> Any:
            run = Run(thread.opened, _caller_for(self._task, thread, read_set))
            read_set.effects.calling.append(name)
            try:
                return await run.effect(name, fn, *args, in_doubt=in_doubt, **options)
            finally:
                read_set.effects.calling.remove(name)

        return await self._call(call)

    async def source(self, id: str, text: str) -> None:
        """Give the thread a text that evidence may quote, citing `id`. The same source again stores nothing."""
        await self._call(lambda thread, _: thread.run.source(id, text))

    async def claim(
        self, field: str, value: Any, *, confidence: float, evidence: Sequence[Evidence], wait: Duration = 2
    ) -> Verdict:
        async def call(thread: OpenThread, read_set: ReadSet) -> Verdict:
            run = self._with_state(thread, _caller_for(self._task, thread, read_set))
            return await run.claim(field, value, confidence=confidence, evidence=evidence, wait=wait)

        return await self._call(call)

    async def propose(
        self,
        name: str,
        conclusion: Any,
        *,
        action: Any = None,
        confidence: float | None = None,
        evidence: Sequence[Evidence] = (),
        wait: Duration = 0,
        expires: Duration | None = None,
    ) -> Decision:
        """In a node, this interrupts the graph until a person has decided. The node then starts again."""
        return await self._ask(
            "proposal",
            check_name(name, "proposal's name"),
            lambda run: run.propose(
                name, conclusion, action=action, confidence=confidence, evidence=evidence, wait=wait, expires=expires
            ),
        )

    async def handoff(self, queue: str, summary: str, *, name: str | None = None, wait: Duration = 0) -> Handoff:
        """In a node, this interrupts the graph until a person hands the case back. The node then starts again."""
        key = check_name(queue, "queue") if name is None else check_name(name, "handoff's name")
        return await self._ask("handoff", key, lambda run: run.handoff(queue, summary, name=name, wait=wait))

    async def checkpoint(self, event: str, /, **attributes: Any) -> None:
        """Mark an event, at the tier that the policy gives it. The attributes go on its span."""

        async def call(thread: OpenThread, _: ReadSet) -> None:
            await thread.mark(self._bridge.pool().codec, check_name(event, "event"), attributes)

        await self._call(call)

    async def _ask(self, kind: RequestKind, name: str, ask: Callable[[Run[Any]], Awaitable[Answer]]) -> Answer:
        async def call(thread: OpenThread, read_set: ReadSet) -> Answer:
            if self._task is None:
                return await ask(self._with_state(thread, thread.opened.caller))
            awaited, request = (
                thread.latest.awaited,
                Request(kind, name, TaskAttempt.of(self._task).runs_under(ROOT) or ""),
            )
            entry, was_awaited = request.entry(thread.opened.journal), awaited.find(kind, name)
            if entry is None or entry.outcome is None:  # It is saved first, so that no open review lacks it.
                awaited.graph = read_set.caller.graph_name if read_set.caller else UNNAMED
                awaited.put(request)
                await thread.save("answer_awaited", step=name)
            # Only a node that starts again may reword its handoff. A later turn's would reach nobody.
            caller = Caller(
                thread.opened.caller.knows_effect, thread.opened.caller.see_effect, restarts=bool(was_awaited)
            )
            answer = await ask(self._with_state(thread, caller))
            if answer.status != "pending" and awaited.find(kind, name):
                awaited.put(request._replace(given=True))
                await thread.save("answer_given", step=name)
            return answer

        answer = await self._call(call)
        if answer.status == "pending" and self._task is not None:
            # Not `interrupt()`, whose resume value would let the graph's caller stand in for the reviewer.
            raise GraphInterrupt([Interrupt({kind: name, "review": answer.id}, answer.id)])
        return answer

    def _with_state(self, thread: OpenThread, caller: Caller) -> Run[Any]:
        """Return the run for a caller whose evidence is looked for in the graph's state."""
        codec = self._bridge.pool().codec
        return Run(thread.opened, replace(caller, states=lambda: graph_states(codec, thread.latest, self._task)))

    async def context(self) -> Context:
        return await self._call(lambda thread, _: thread.run.context())

    async def facts(self) -> Mapping[str, Any]:
        async def read(thread: OpenThread, _: ReadSet) -> Mapping[str, Any]:
            return thread.run.facts

        return await self._call(read)

    async def identify(self, customer: str) -> None:
        await self._call(lambda thread, _: thread.run.identify(customer))

    async def usage(
        self,
        *,
        model: str,
        input_tokens: int = 0,
        output_tokens: int = 0,
        cached_tokens: int = 0,
        cost: float | None = None,
    ) -> None:
        """Add one model call to the thread's tokens and cost, as `Run.usage` does.

        The saver itself counts each model's message that a node writes to the state, so report only other calls.
        """
        counts = {"input_tokens": input_tokens, "output_tokens": output_tokens, "cached_tokens": cached_tokens}

        async def add(threads: Threads) -> None:
            read_set = threads.read_sets.of(self.id, self._task or {})
            async with threads.use(self.id, read_set.check_before_opening) as thread:
                await thread.run.usage(model=model, cost=cost, **counts)

        await self._bridge.call(add)

    async def finish(self, result: Any = None, *, summary: str | None = None, outcome: str | None = None) -> None:
        """End the thread, once the graph has returned. It can still be read, and takes no more turns."""
        await self._call(lambda thread, _: thread.run.finish(result, summary=summary, outcome=outcome))

    async def _call(self, call: Callable[[OpenThread, ReadSet], Awaitable[Result]]) -> Result:
        async def on_thread(threads: Threads) -> Result:
            read_set = threads.read_sets.of(self.id, self._task or {})
            async with threads.use(self.id, read_set.check_before_opening) as thread:
                thread.link_customers(read_set.customers)
                if self._task is not None:
                    await _save_earlier_steps(threads, thread, read_set, self._task)
                return await call(thread, read_set)

        return await self._bridge.call(on_thread)


def _caller_for(configurable: Mapping[str, Any] | None, thread: OpenThread, read_set: ReadSet) -> Caller:
    """Return what this caller has been told. An outcome that a task sees is kept with the task, and not yet saved."""
    effects, latest, opened = read_set.effects, thread.latest, thread.opened
    task = TaskAttempt.of(configurable) if configurable else None

    def knows_effect(name: str) -> bool:
        # Only this invocation's callers count: a cancelled invocation's sync tool goes on waiting in its thread.
        if name in map(opened.journal.effect_name, effects.calling) or name in thread.effects_seen:
            return True
        step = latest.effects_in_step.get(name)
        return effects.has_seen(name) or (task is not None and step is not None and step == task.runs_under(ROOT))

    def see_effect(name: str) -> None:
        if name not in opened.journal.unseen_effects:
            return
        if task:
            effects.see(task, name)
        else:
            thread.effects_seen.add(name)

    def check_may_start() -> None:
        if task:  # If another invocation has stored this step meanwhile, its effects count as seen, and would repeat.
            read_set.check_conflict(latest)
            if read_set.lacks_effects:
                raise read_set.conflict()
            read_set.note_effect()

    caller = Caller(knows_effect, see_effect, check_may_start)
    if task:
        effects.begin(task)
        caller = replace(
            caller, restarts=True, task=task.id, claims_reached=effects.claims_reached.setdefault(task, {})
        )
    return caller


async def _save_earlier_steps(threads: Threads, thread: OpenThread, read_set: ReadSet, task: Mapping[str, Any]) -> None:
    """Wait for the checkpoint that led to this task, which LangGraph may put in the background, and save it."""
    latest = thread.latest
    read_set.check_conflict(latest)
    if task.get("__pregel_durability") != "exit":
        try:
            async with asyncio.timeout(threads.connection.backend.timeout_seconds):
                while any(read_set.is_unsaved(latest, *each) for each in task.get("checkpoint_map", {}).items()):
                    await asyncio.sleep(_POLL_SECONDS)
        except TimeoutError:
            raise read_set.conflict() from None  # The checkpoint was refused, or the thread is past it.
    await thread.save("node_wrote")


class _Blocking:
    def __init__(self, bridge: Bridge[Threads], run: ThreadRun) -> None:
        self._bridge, self._run = bridge, run

    def __getattr__(self, name: str) -> Callable[..., Any]:
        method = getattr(self._run, name)
        return lambda *args, **kwargs: self._bridge.block(method(*args, **kwargs))


class ThreadBlock:
    """Pins a thread's run for the length of an `async with` or a `with` block."""

    def __init__(
        self,
        bridge: Bridge[Threads],
        thread_id: str,
        customer: str | None,
        wait: Duration | None,
        new: bool,
        labels: Mapping[str, str] | None = None,
    ) -> None:
        self._bridge, self._id = bridge, thread_id
        customer = None if customer is None else check_name(customer, "customer")
        self._options = customer, optional_seconds(wait, "wait"), new, check_labels(labels)

    async def _pin(self, threads: Threads) -> None:
        thread = await self._exits.enter_async_context(threads.pin(self._id, *self._options))
        threads.read_sets.shared(self._id).update(thread.latest)

    async def __aenter__(self) -> ThreadRun:
        threads = await self._bridge.connect()
        self._loop, self._exits = threads.connection.loop, contextlib.AsyncExitStack()
        try:
            await on_loop(self._loop, self._pin(threads))
        except asyncio.CancelledError:
            await self.__aexit__()  # The other loop may have pinned the run all the same.
            raise
        return ThreadRun(self._bridge, self._id)

    async def __aexit__(self, *exc_info: object) -> None:
        await asyncio.shield(on_loop(self._loop, self._exits.aclose()))

    def __enter__(self) -> ThreadRun:
        return self._bridge.block(self.__aenter__())

    def __exit__(self, *exc_info: object) -> None:
        self._bridge.block(self.__aexit__())
