"""Acts on runs from outside: signals, cancels, settlements, retries and forks."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any

from safepoint.common.new_records import new_record, new_salt
from safepoint.core.engine.opening import erased
from safepoint.core.errors import (
    InvalidArgument,
    NotFound,
    ResultPending,
    RunBusy,
    RunExists,
    RunFinished,
    Unavailable,
)
from safepoint.core.log.codec import seal_body
from safepoint.core.log.forks import forked_journal
from safepoint.core.log.head import Head
from safepoint.core.log.record_types import Canceled, Forked, OutcomeReported, Retried
from safepoint.core.log.records import Outcome, Status
from safepoint.core.log.turn_spans import cancel_span
from safepoint.core.log.view import view_of
from safepoint.core.names import check_actor, check_name
from safepoint.core.policy.lineage import source_for_fork
from safepoint.core.ports import EVERYTHING, HEAD_ONLY, LATEST
from safepoint.core.state.values import freeze, through_json
from safepoint.core.times import Duration, seconds
from safepoint.sdk.calls.inspection import At, Inspection, effects_of, entries_through, result_of
from safepoint.sdk.calls.settling import Settlement as Settlement
from safepoint.sdk.calls.settling import settle
from safepoint.sdk.calls.signalling import send_signal
from safepoint.sdk.chain.external import submit, submit_in_order
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.customers.context import invalidate_context


class Control(Inspection):
    async def signal(
        self, id: str, signal: str, value: Any = None, *, signal_id: str | None = None, tenant: str | None = None
    ) -> None:
        """Send a value to `run.wait_for`. It is kept until taken.

        The same value under the same `signal_id` is delivered once. Another value raises `SignalConflict`.
        """
        connection, ref = self._connected(), self._ref(id, tenant)
        check_name(signal, "signal's name")
        frozen = freeze(value, "the signal's value")
        if connection.is_in_replay:
            return
        if signal_id is not None:
            await send_signal(connection, ref, signal, check_name(signal_id, "signal's id"), frozen, id_is_new=False)
            return
        with connection.unanswered.track(["signal", ref.key, signal, frozen], uuid.uuid4().hex, "signal_id") as this:
            await send_signal(connection, ref, signal, this.id, frozen, id_is_new=not this.is_repeat)

    async def cancel(
        self, id: str, *, reason: str | None = None, actor: str | None = None, tenant: str | None = None
    ) -> None:
        """End the run as canceled. Once this returns, its owner starts no further effect."""
        if reason is not None and not isinstance(reason, str):
            raise InvalidArgument("`reason` must be a string.")
        connection, ref = self._connected(), self._ref(id, tenant)
        if connection.is_in_replay:
            return
        cursor = await self._read(id, tenant, HEAD_ONLY)
        canceled = Canceled(actor=check_actor(actor), after=cursor.head.after, reason=through_json(reason, "reason"))
        canceled.span = cancel_span(ref.key, cursor.head)
        record = new_record(connection.backend, ref, canceled)
        if cursor.head.ended in (None, Status.CANCELED):
            # Before, so that no later write is confirmed without a look at the log; after, in case Redis lost that.
            await connection.backend.hot.watch(ref.key)
            await submit(connection, ref, cursor, record)
            await invalidate_context(connection.backend, ref, cursor.head.customer, cursor.offset - 1)
            await connection.backend.hot.watch(ref.key)
        if cursor.head.ended is not Status.CANCELED:
            raise await self._finished(id, tenant)

    async def result(self, id: str, *, wait: Duration = 60, tenant: str | None = None) -> Any:
        """Wait for the run to complete. Raises `RunFinished` if it failed or was canceled, or `ResultPending`."""
        connection, ref, loop = self._connected(), self._ref(id, tenant), asyncio.get_running_loop()
        deadline = loop.time() + seconds(wait, "wait")
        with connection.hints.wakeup(ref.key) as wakeup:
            cursor = await self._read(id, tenant, HEAD_ONLY)
            while not cursor.head.ended:
                if loop.time() >= deadline:
                    raise _pending(id, cursor.head)
                await wakeup.wait(deadline - loop.time())
                with contextlib.suppress(Unavailable):
                    await Reader(connection.backend, ref).follow(cursor, None)
                cursor.entries.clear()
                if cursor.head.removed:
                    raise erased(ref, cursor.head)
        finished = await self._finished(id, tenant)
        if finished.status != Status.COMPLETED:
            raise finished
        return finished.result

    async def _finished(self, id: str, tenant: str | None) -> RunFinished:
        cursor = await self._read(id, tenant, LATEST)
        return RunFinished(id, cursor.head.status, result_of(cursor.head, view_of(cursor.entries).journal))

    async def outcome(self, id: str, field: str, *, correct: bool, tenant: str | None = None) -> None:
        """Record whether the run's latest claim on `field` turned out to be right, for `safepoint calibrate`."""
        if not isinstance(correct, bool):
            raise InvalidArgument("`correct` must be True or False.")
        connection, ref = self._connected(), self._ref(id, tenant)
        cursor = await self._read(id, tenant, LATEST)
        claims = [key for key, claim in view_of(cursor.entries).journal.claims.items() if claim.field == field]
        if not claims:
            raise NotFound(f"Run {id!r} made no claim on {field!r}. `safepoint runs history` lists its claims.")
        outcome = Outcome.CORRECT if correct else Outcome.INCORRECT
        reported = OutcomeReported(field=field, claim_id=claims[-1], outcome=outcome, after=cursor.head.after)
        await submit_in_order(connection, ref, cursor, reported)

    async def retry(self, id: str, *, actor: str | None = None, tenant: str | None = None) -> None:
        """Open a failed run again, from its last safe boundary, with a fresh count of attempts."""
        connection, ref = self._connected(), self._ref(id, tenant)
        cursor = await self._read(id, tenant, HEAD_ONLY)
        if cursor.head.conversation:
            raise InvalidArgument(f"Run {id!r} cannot be retried. Its conversation goes on with the next message.")
        if cursor.head.ended is not Status.FAILED:
            raise InvalidArgument(f"Only a failed run can be retried, and run {id!r} is {cursor.head.status}.")
        record = new_record(connection.backend, ref, Retried(actor=check_actor(actor)), parent=cursor.head.id)
        await submit(connection, ref, cursor, record)
        if cursor.head.ended is Status.FAILED:
            raise RunBusy(f"Run {id!r} was written to meanwhile. Try again.")

    async def settle(
        self,
        id: str,
        effect: str,
        outcome: Settlement,
        result: Any = ...,
        *,
        actor: str | None = None,
        note: str | None = None,
        tenant: str | None = None,
    ) -> None:
        """Record what really happened to an effect in doubt.

        "applied": the run gets `result`. "rejected": it gets `EffectRejected`. "not_applied": it may be tried again.
        `result` must fit the effect's return type. Until the run has used a settlement, another one corrects it.
        """
        await settle(self._connected(), self._ref(id, tenant), effect, outcome, result, actor=actor, note=note)

    async def fork(
        self,
        id: str,
        at: At | None = None,
        *,
        new_id: str | None = None,
        state: Mapping[str, Any] | Callable[[Any], Any] | None = None,
        effects: Mapping[str, Any] | None = None,
        new_effects: Mapping[str, Any] | None = None,
        live: bool = False,
        actor: str | None = None,
        tenant: str | None = None,
    ) -> str:
        """Copy a run as it was at a checkpoint, and return the copy's id. Open it with `run`.

        `state` holds top-level fields to replace, or is a function that edits the state. `effects` gives the run's
        effects other results, and `new_effects` gives results to effects that it never reached. No worker adopts a
        fork and it opens no review; without `live` it starts no effect either.
        """
        if not isinstance(live, bool):
            raise InvalidArgument("`live` must be True or False.")
        results, new_results = _results(effects, "effects"), _results(new_effects, "new_effects")
        connection = self._connected()
        now = connection.backend.now()  # Before the read, so that an erasure after the read takes the fork too.
        origin = await self._read(id, tenant, EVERYTHING)
        # A misspelt name would leave the real effect to be replayed or, in a live fork, started.
        if unknown := sorted(results.keys() - effects_of(origin.entries, view_of(origin.entries).journal).keys()):
            raise NotFound(
                f"Run {id!r} has no effects {unknown}. `safepoint runs show` lists its effects. "
                "For one that it never reached, use `new_effects=` or --new-effect."
            )
        entries = entries_through(origin.entries, at)
        view = view_of(entries)
        journal = forked_journal(view.journal, new_results | results)
        snapshot = {"state": _edited(view.state, state), "journal": journal.dump()}
        forked = Forked(
            inert=not live,
            customer=origin.head.customer,
            linked_customers=list(origin.head.linked_customers) or None,
            agent=origin.head.agent,
            origin=self._ref(id, tenant).key,
            origin_root=origin.head.root,
            actor=check_actor(actor),
            labels=origin.head.labels or None,
            run=id,
            checkpoint=entries[-1].record.id,
            source=source_for_fork(id, entries[0].record),
        )
        call = ["fork", forked.origin, live, new_id, at and forked.checkpoint, snapshot["state"], new_results | results]
        fork_id = f"fork-{uuid.uuid4().hex}" if new_id is None else new_id
        with connection.unanswered.track(call, fork_id) as this:
            ref = self._ref(this.id, tenant)
            cursor = await Reader(connection.backend, ref).read(HEAD_ONLY)
            forked.after, content = cursor.head.after, {"salt": new_salt(), "snapshot": snapshot}
            record = seal_body(ref, forked, now, content, connection.backend.keys, {})
            refused = await submit(connection, ref, cursor, record)
        if refused and not (this.is_repeat and cursor.head.origin_root == origin.head.root):
            raise RunExists(f"Run {ref.id!r} exists already. Fork to another id.")
        return ref.id


def _results(given: Mapping[str, Any] | None, what: str) -> dict[str, Any]:
    if given is not None and not isinstance(given, Mapping):
        raise InvalidArgument(f"`{what}` must be a dict from an effect's name to its result.")
    return {check_name(name, "effect's name"): through_json(value, what) for name, value in (given or {}).items()}


def _edited(stored: Any, edit: Mapping[str, Any] | Callable[[Any], Any] | None) -> Any:
    if edit is None:
        return stored
    state = {} if stored is None else stored
    if callable(edit):
        returned = edit(state)
        edited = through_json(state if returned is None else returned, "state")
        if isinstance(edited, type(state)):
            return edited
    elif isinstance(edit, Mapping):
        return through_json({**state, **edit}, "state")
    raise InvalidArgument("`state` must be a dict of fields, or a function that edits the state or returns a new one.")


def _pending(run_id: str, head: Head) -> ResultPending:
    status, agent, advice = head.status, head.agent, "Wait longer with `wait=`."
    if head.conversation:
        advice = "A conversation's run ends when it goes idle, or on `sp.end_conversation`. `sp.send` gives replies."
    elif status is Status.SUBMITTED:
        advice = f"Check that the persister is running, and a `safepoint worker` that hosts the agent {agent!r}."
    elif status is Status.INPUT_REQUIRED:
        advice = "It waits for a signal or a person, or for a worker that can load it. See `safepoint runs show`."
    return ResultPending(f"Run {run_id!r} has not ended: it is {status}. {advice}")
