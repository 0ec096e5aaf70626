"""Resumes the threads whose proposals have been decided, or whose handoffs have been handed back."""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator

from langchain_core.runnables import RunnableConfig

from safepoint.common.error_text import describe_error
from safepoint.core.errors import LeaseLost, RunBusy, SafepointError, Unavailable
from safepoint.core.ports import WORK_HINT
from safepoint.integrations.langgraph import decisions
from safepoint.integrations.langgraph.awaited import resumer_of
from safepoint.integrations.langgraph.thread_run import ThreadBlock
from safepoint.integrations.langgraph.threads import Threads
from safepoint.sdk.hosting.bridge import Bridge

Resume = Callable[[RunnableConfig], Awaitable[object]]

THREADS_MAX = 100  # That one call of `on_decision` resumes at a time.
_POLL_SECONDS = 1
_PAGE = 500

_logger = logging.getLogger("safepoint")


@contextlib.contextmanager
def _resuming_here(thread_id: str) -> Iterator[None]:
    token = decisions.resumed_here.set(decisions.resumed_here.get() | {thread_id})
    try:
        yield
    finally:
        decisions.resumed_here.reset(token)


@contextlib.asynccontextmanager
async def attempt(bridge: Bridge[Threads], thread_id: str, *, only_if_due: bool = False) -> AsyncIterator[bool]:
    """Yield whether the thread has an answer to act on. If so, the block must resume its graph."""
    if (answered := await bridge.call(decisions.begin_resume, thread_id, only_if_due)) is None:
        yield False
        return
    has_returned = False
    try:
        with _resuming_here(thread_id):
            yield True
        has_returned = True
    finally:
        await asyncio.shield(bridge.call(decisions.end_resume, thread_id, answered, has_returned))


def attempt_blocking(bridge: Bridge[Threads], thread_id: str, resume: Callable[[], object]) -> None:
    """As `attempt`, for a graph that was invoked from sync code."""
    if (answered := bridge.block(bridge.call(decisions.begin_resume, thread_id, False))) is None:
        return
    has_returned = False
    try:
        with _resuming_here(thread_id):
            resume()
        has_returned = True
    finally:
        bridge.block(bridge.call(decisions.end_resume, thread_id, answered, has_returned))


@contextlib.contextmanager
def logging_failure(thread_id: str) -> Iterator[None]:
    """Let new input go on after a resume that the graph's own code failed. A supervisor then gets the approval."""
    try:
        yield
    except (LeaseLost, RunBusy, Unavailable):
        raise
    except Exception as error:
        _logger.error("Cannot resume thread %r: %s", thread_id, describe_error(error))


async def serve(bridge: Bridge[Threads], graph_name: str, resume: Resume) -> None:
    """Resume the graph's threads as they fall due, until this is cancelled."""
    taken: set[str] = set()

    async def take(thread_id: str) -> None:
        try:
            async with (
                ThreadBlock(bridge, thread_id, None, 0, False),
                attempt(bridge, thread_id, only_if_due=True) as owed,
            ):
                if owed:
                    await resume({"configurable": {"thread_id": thread_id}})
        except RunBusy:
            pass
        except Exception as error:  # The thread falls due again.
            _logger.error("Cannot resume thread %r: %s", thread_id, describe_error(error))
        await asyncio.sleep(_POLL_SECONDS)  # Postgres lists the thread as due for a moment longer.
        taken.discard(thread_id)

    async with asyncio.TaskGroup() as tasks:
        while True:
            for thread_id in await bridge.call(_next_due, graph_name, frozenset(taken)):
                taken.add(thread_id)
                tasks.create_task(take(thread_id))


async def _next_due(threads: Threads, graph_name: str, taken: frozenset[str]) -> list[str]:
    """Return the threads that are due and free. If there are none, wait a little first."""
    with threads.connection.hints.wakeup(WORK_HINT, _POLL_SECONDS) as wakeup:
        try:
            if due := await _due(threads, graph_name, taken):
                return due
        except SafepointError as error:
            if not isinstance(error, Unavailable):
                _logger.error("Cannot look for threads to resume: %s", describe_error(error))
        await wakeup.wait()
        return []


async def _due(threads: Threads, graph_name: str, taken: frozenset[str]) -> list[str]:
    backend, tenant, after = threads.connection.backend, threads.setup.settings.tenant, None
    room, found = THREADS_MAX - len(taken), list[str]()
    while len(found) < room:
        page = await backend.store.runnable([resumer_of(graph_name)], backend.now(), after, _PAGE)
        due = [run.ref for run in page if run.ref.tenant == tenant and run.ref.id not in taken]
        owned = await backend.hot.owned([ref.key for ref in due])
        found += [ref.id for ref, is_owned in zip(due, owned, strict=True) if not is_owned]
        if len(page) < _PAGE:
            break
        after = (page[-1].head.runnable_at or 0, page[-1].ref.key)
    return found[:room]
