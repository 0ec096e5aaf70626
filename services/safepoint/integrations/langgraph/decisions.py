"""Sees that each decision on a graph's proposal is acted on.

A decision resumes its graph: at once under `on_decision`, and in any case before the thread takes new input. A proposal
whose step is dropped first is withdrawn. An approval that no step acts on all the same goes back to a supervisor.
"""

import asyncio
import contextlib
import contextvars
from collections.abc import Iterable

from safepoint.core.errors import RunBusy, SafepointError
from safepoint.core.log.record_types import ProposalWithdrawn
from safepoint.core.log.records import Outcome, Tier
from safepoint.integrations.langgraph import checkpoints
from safepoint.integrations.langgraph.awaited import Request
from safepoint.integrations.langgraph.open_thread import OpenThread
from safepoint.integrations.langgraph.threads import Threads

ATTEMPTS_MAX = 3
_WAIT_SECONDS = 60  # For a resume in this process, which may call a model.

# The threads that the calling code is itself resuming, and so must not wait for.
resumed_here: contextvars.ContextVar[frozenset[str]] = contextvars.ContextVar("safepoint_resumed", default=frozenset())


def end_step(
    thread: OpenThread, previous: checkpoints.Stored | None, stored: checkpoints.Stored, has_breakpoints: bool
) -> list[Request]:
    """Stop awaiting what a new root checkpoint leaves behind. Return the requests that the graph has not acted on."""
    awaited, source, dropped = thread.latest.awaited, stored["meta"].get("source"), []
    replaced = previous["id"] if previous and not checkpoints.completes_step(previous, stored) else None
    if source == "input" and awaited.attempts:
        awaited.count_attempts(0)
    for request in [each for each in awaited.requests if each.step < stored["id"] or each.step == stored["parent"]]:
        is_taken_up = request.given and source == "loop" and request.step != replaced
        # The task may still be to run, or the action may be in a later node. No resume may pass a breakpoint.
        if checkpoints.may_go_on(stored) and (source in ("update", "fork") or (is_taken_up and not has_breakpoints)):
            awaited.put(request._replace(step=stored["id"]))
            continue
        awaited.remove([request])
        if not is_taken_up:
            dropped.append(request)
    for request in dropped:  # A handoff stays open, as a person has the case.
        entry = request.entry(thread.opened.journal)
        if request.kind == "proposal" and entry and entry.outcome is None and not entry.run_ended:
            thread.opened.enqueue_without_state(ProposalWithdrawn(name=request.name, review_id=entry.id))
    return dropped


async def review_unused(thread: OpenThread, requests: Iterable[Request]) -> None:
    """Open a review for each of these that a person has approved, as no step will act on it."""
    if proposals := [each for each in requests if each.kind == "proposal"]:
        await thread.opened.refresh()
    for request in proposals:
        entry = request.entry(thread.opened.journal)
        if entry and entry.outcome in (Outcome.APPROVED, Outcome.OVERRIDDEN):
            thread.latest.awaited.changed = True
            await thread.save("decision_not_acted_on", tier=Tier.SUPERVISOR_REVIEW, step=request.name)


async def begin_resume(threads: Threads, thread_id: str, only_if_due: bool) -> list[Request] | None:
    """Count an attempt, and return the requests that it is for. Return None if the graph has nothing to act on."""
    try:
        async with asyncio.timeout(_WAIT_SECONDS):
            while ended := threads.resuming.get(thread_id):
                await ended.wait()
    except TimeoutError:
        raise RunBusy(f"Thread {thread_id!r} is still acting on a decision. Try again later.") from None
    threads.resuming[thread_id], answered = asyncio.Event(), None
    try:
        async with threads.use(thread_id) as thread:
            answered = await _count_attempt(thread, only_if_due)
    finally:
        if answered is None:
            threads.resuming.pop(thread_id).set()
    return answered


async def _count_attempt(thread: OpenThread, only_if_due: bool) -> list[Request] | None:
    opened, awaited = thread.opened, thread.latest.awaited
    await opened.refresh()
    now, due = opened.connection.backend.now(), opened.head.runnable_at
    answered, thread.paused = awaited.answered(opened.journal, now), opened.head.awaiting_input
    if only_if_due and (due is None or due > now):
        return None
    if not (answered or awaited.attempts):
        if only_if_due:  # Something else woke it, such as a reviewer's assessment.
            awaited.changed = True
            await thread.save("graph_waits")
        return None
    if awaited.attempts >= ATTEMPTS_MAX:
        awaited.remove(answered)
        awaited.count_attempts(0)
        await thread.save(
            "decision_not_acted_on", tier=Tier.SUPERVISOR_REVIEW, step=answered[0].name if answered else None
        )
        return None
    awaited.count_attempts(awaited.attempts + 1)
    await thread.save("graph_resumed")
    return answered


async def end_resume(threads: Threads, thread_id: str, answered: list[Request], has_returned: bool) -> None:
    try:
        # If this is not saved, the graph is resumed once more, and finds that it has nothing left to do.
        with contextlib.suppress(SafepointError):
            if has_returned:
                async with threads.use(thread_id) as thread:
                    await _clear_attempts(thread, answered)
    finally:
        if ended := threads.resuming.pop(thread_id, None):
            ended.set()


async def _clear_attempts(thread: OpenThread, answered: list[Request]) -> None:
    awaited = thread.latest.awaited
    await thread.opened.refresh()
    thread.paused = thread.opened.head.awaiting_input
    left = [request for each in answered if (request := awaited.find(each.kind, each.name))]
    awaited.remove(left)
    awaited.count_attempts(0)
    await review_unused(thread, [each for each in left if not each.given])
    await thread.save("resume_ended")
