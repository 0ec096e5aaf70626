"""Acts on runs from outside: signals, cancels, settlements, retries and forks."""

import asyncio
import contextlib
import uuid
from collections.abc import Callable, Mapping
from typing import Any, Literal

from safepoint.adapters.new_records import new_content, new_record
from safepoint.core.codec import seal
from safepoint.core.errors import (
    AlreadyDecided,
    InvalidArgument,
    NotFound,
    ResultPending,
    RunBusy,
    RunExists,
    RunFinished,
    Unavailable,
)
from safepoint.core.forks import forked_journal
from safepoint.core.names import check_actor, check_name
from safepoint.core.ports import EVERYTHING, HEAD_ONLY, LATEST, RunRow
from safepoint.core.records import Kind, Outcome, Status
from safepoint.core.rules.lineage import source_for_fork
from safepoint.core.state.values import freeze, through_json
from safepoint.core.times import Duration, seconds
from safepoint.core.view import view_of
from safepoint.sdk.calls.inspection import At, Inspection, entries_through, result_of
from safepoint.sdk.chain.answering import submit
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.refusals import erased
from safepoint.sdk.customers.context import outdate_context

Settlement = Literal["applied", "not_applied", "rejected"]


class Control(Inspection):
    async def signal(
        self, id: str, signal: str, value: Any = None, *, signal_id: str | None = None, tenant: str | None = None
    ) -> None:
        """Send a value to `run.wait_for`. It is kept until taken. A second one with the same `signal_id` is ignored."""
        connection, ref = self._connected(), self._ref(id, tenant)
        check_name(signal, "signal's name")
        signal_id = uuid.uuid4().hex if signal_id is None else check_name(signal_id, "signal's id")
        data = {"id": signal_id, "value": freeze(value, "the signal's value")}
        reading = await self._read(id, tenant, HEAD_ONLY)
        fields = {"name": signal, "after": reading.head.after}
        record = new_record(connection.backend, ref, Kind.SIGNAL, "signal_received", data, **fields)
        if await submit(connection, ref, reading, record):
            reading = await self._read(id, tenant, LATEST)
            journal = view_of(reading.entries).journal
            if signal not in journal.inboxes or signal_id not in journal.inboxes[signal].ids:
                raise RunFinished(id, reading.head.status, result_of(reading.head, journal))

    async def cancel(
        self, id: str, *, reason: str | None = None, actor: str | None = None, tenant: str | None = None
    ) -> None:
        """End the run as canceled. Once this returns, its owner starts no further effect."""
        if reason is not None and not isinstance(reason, str):
            raise InvalidArgument("`reason` must be a string.")
        connection, ref = self._connected(), self._ref(id, tenant)
        data = {"reason": freeze(reason, "reason")}
        reading = await self._read(id, tenant, HEAD_ONLY)
        fields = {"actor": check_actor(actor), "after": reading.head.after}
        record = new_record(connection.backend, ref, Kind.CANCEL, "run_canceled", data, **fields)
        if reading.head.ended in (None, Status.CANCELED):
            # Before, so that no later write is confirmed without a look at the log; after, in case Redis lost that.
            await connection.backend.hot.watch(ref.key)
            await submit(connection, ref, reading, record)
            await outdate_context(connection.backend, ref, reading.head.customer, reading.offset - 1)
            await connection.backend.hot.watch(ref.key)
        if reading.head.ended is not Status.CANCELED:
            raise await self._finished(id, tenant)

    async def result(self, id: str, *, wait: Duration = 60, tenant: str | None = None) -> Any:
        """Wait for the run to complete. Raises `RunFinished` if it failed or was canceled, or `ResultPending`."""
        connection, ref, loop = self._connected(), self._ref(id, tenant), asyncio.get_running_loop()
        deadline = loop.time() + seconds(wait, "wait")
        with connection.hints.bell(ref.key) as bell:
            reading = await self._read(id, tenant, HEAD_ONLY)
            while not reading.head.ended:
                if loop.time() >= deadline:
                    raise _pending(id, reading.head.status, reading.head.agent)
                await bell.wait(deadline - loop.time())
                with contextlib.suppress(Unavailable):
                    await Reader(connection.backend, ref).follow(reading, None)
                reading.entries.clear()
                if reading.head.removed:
                    raise erased(ref, reading.head)
        finished = await self._finished(id, tenant)
        if finished.status != Status.COMPLETED:
            raise finished
        return finished.result

    async def _finished(self, id: str, tenant: str | None) -> RunFinished:
        reading = await self._read(id, tenant, LATEST)
        return RunFinished(id, reading.head.status, result_of(reading.head, view_of(reading.entries).journal))

    async def outcome(self, id: str, field: str, *, correct: bool, tenant: str | None = None) -> None:
        """Record whether the run's latest claim on `field` turned out to be right, for `safepoint calibrate`."""
        if not isinstance(correct, bool):
            raise InvalidArgument("`correct` must be True or False.")
        connection, ref = self._connected(), self._ref(id, tenant)
        reading = await self._read(id, tenant, LATEST)
        claims = [key for key, claim in view_of(reading.entries).journal.claims.items() if claim.field == field]
        if not claims:
            raise NotFound(f"Run {id!r} made no claim on {field!r}. `safepoint runs history` lists its claims.")
        fields = {"name": field, "subject": claims[-1], "outcome": Outcome.CORRECT if correct else Outcome.INCORRECT}
        record = new_record(
            connection.backend, ref, Kind.OUTCOME, "outcome_recorded", after=reading.head.after, **fields
        )
        await submit(connection, ref, reading, record)

    async def retry(self, id: str, *, actor: str | None = None, tenant: str | None = None) -> None:
        """Open a failed run again, from its last safe boundary, with a fresh count of attempts."""
        connection, ref = self._connected(), self._ref(id, tenant)
        reading = await self._read(id, tenant, HEAD_ONLY)
        if reading.head.ended is not Status.FAILED:
            raise InvalidArgument(f"Only a failed run can be retried, and run {id!r} is {reading.head.status}.")
        fields = {"parent": reading.head.id, "actor": check_actor(actor)}
        await submit(connection, ref, reading, new_record(connection.backend, ref, Kind.RETRY, "run_retried", **fields))
        if reading.head.ended is Status.FAILED:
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
        """
        if outcome not in ("applied", "not_applied", "rejected"):
            raise InvalidArgument('The outcome must be "applied", "not_applied" or "rejected".')
        if outcome == "applied" and result is ...:
            raise InvalidArgument("Give the result that the run is to get, even None. It cannot be changed afterwards.")
        connection, ref = self._connected(), self._ref(id, tenant)
        reading = await self._read(id, tenant, LATEST)
        recorded = view_of(reading.entries).journal.effects.get(effect)
        if recorded is None:
            raise NotFound(f"Run {id!r} has no effect {effect!r}. `safepoint runs show` lists its effects.")
        if recorded.outcome is None and effect not in (await self._in_doubt([RunRow(ref, reading.head)]))[0]:
            raise RunBusy(f"Effect {effect!r} is still running in a live worker. Settle it once that has stopped.")
        value = result if outcome == "applied" else note or "An operator recorded that the provider refused it."
        data = {"value": through_json(value, "result"), "note": freeze(note, "note")}
        fields = {"name": effect, "subject": recorded.id or None, "outcome": Outcome(outcome)}
        actor = check_actor(actor)
        record = new_record(connection.backend, ref, Kind.DECISION, "effect_settled", data, actor=actor, **fields)
        if await submit(connection, ref, reading, record):
            standing = view_of(reading.entries).journal.effects[effect]
            if (standing.outcome, standing.value) != (outcome, data["value"]):
                raise AlreadyDecided(f"Effect {effect!r} is already recorded as {standing.outcome}. That stands.")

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
        ref = self._ref(f"fork-{uuid.uuid4().hex}" if new_id is None else new_id, tenant)
        now = connection.backend.now()  # Before the read, so that an erasure after the read takes the fork too.
        origin = await self._read(id, tenant, EVERYTHING)
        # A misspelt name would leave the real effect to be replayed or, in a live fork, started.
        if unknown := sorted(results.keys() - view_of(origin.entries).journal.effects.keys()):
            raise NotFound(
                f"Run {id!r} has no effects {unknown}. `safepoint runs show` lists its effects. "
                "For one that it never reached, use `new_effects=` or --new-effect."
            )
        entries = entries_through(origin.entries, at)
        view = view_of(entries)
        journal = forked_journal(view.journal, new_results | results)
        content = new_content(
            snapshot={"state": _edited(view.state, state), "journal": journal.dump()},
            data={"run": id, "checkpoint": entries[-1].record.id, "source": source_for_fork(id, entries[0].record)},
        )
        fields = {"snapshot": True, "inert": not live, "customer": origin.head.customer, "agent": origin.head.agent}
        reading = await Reader(connection.backend, ref).read(HEAD_ONLY)
        fields |= {
            "origin": self._ref(id, tenant).key,
            "origin_root": origin.head.root,
            "linked_customers": list(origin.head.linked_customers) or None,
            "after": reading.head.after,
            "actor": check_actor(actor),
        }
        record = seal(ref, Kind.FORK, "run_forked", now, content, connection.backend.keys, **fields)
        if await submit(connection, ref, reading, record):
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


def _pending(run_id: str, status: Status, agent: str | None) -> ResultPending:
    advice = "Wait longer with `wait=`."
    if status is Status.SUBMITTED:
        advice = f"Check that the persister is running, and a `safepoint worker` that hosts the agent {agent!r}."
    elif status is Status.INPUT_REQUIRED:
        advice = "It waits for a signal or a person, or for a worker that can load it. See `safepoint runs show`."
    return ResultPending(f"Run {run_id!r} has not ended: it is {status}. {advice}")
