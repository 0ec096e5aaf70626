"""Records a person's account of an effect in doubt."""

import contextlib
import getpass
from collections.abc import Callable
from typing import Any, Literal

from safepoint.core.errors import AlreadyDecided, InvalidArgument, NotFound, RunBusy, Unavailable
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.entries import EffectEntry
from safepoint.core.log.journal import Journal
from safepoint.core.log.outcome_words import as_phrase
from safepoint.core.log.record_types import Decided
from safepoint.core.log.records import Kind, Outcome, Record
from safepoint.core.log.view import chain_of, data_of, view_of
from safepoint.core.names import RunRef, check_actor
from safepoint.core.policy.reviewing import Role, check_may_answer, escalators
from safepoint.core.ports import EVERYTHING
from safepoint.core.state.result_schema import check_result
from safepoint.core.state.values import Json, fingerprint, through_json
from safepoint.installation import require_extra
from safepoint.sdk.calls.inspection import effects_of
from safepoint.sdk.chain.external import submit_in_order
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection

Settlement = Literal["applied", "not_applied", "rejected"]


async def settle(
    connection: Connection,
    ref: RunRef,
    effect: str,
    outcome: Settlement,
    result: Any,
    *,
    actor: str | None,
    note: str | None,
    guard: Callable[[ReadCursor], None] = lambda _: None,
) -> None:
    """Settle the effect, or correct a settlement that the run has not used. `guard` may refuse, given the log."""
    if outcome not in ("applied", "not_applied", "rejected"):
        raise InvalidArgument('The outcome must be "applied", "not_applied" or "rejected".')
    if outcome == "applied" and result is ...:
        raise InvalidArgument("Give the result that the run is to get, even None.")
    actor = check_actor(actor)
    reason = note or "An operator recorded that the provider refused it."
    value = through_json(result if outcome == "applied" else reason, "result")
    cursor = await Reader(connection.backend, ref).existing(EVERYTHING)

    def standing() -> EffectEntry:
        journal = view_of(cursor.entries).journal
        if (found := effects_of(cursor.entries, journal).get(_recorded_name(journal, effect))) is None:
            raise NotFound(f"Run {ref.id!r} has no effect {effect!r}. `safepoint runs show` lists its effects.")
        return found

    def check() -> None:
        guard(cursor)
        check_may_answer(actor, Role.SENIOR, escalators(cursor.entries, seen.id))
        # A correction answers the settlement that its author could see, not one that has just got in first.
        if (now := standing()).outcome and not _says(now, seen.outcome, seen.value):
            raise _already(effect, now)

    seen = standing()
    with connection.unanswered.track(["settle", ref.key, effect, outcome, value], seen.id) as this:
        if this.id != seen.id:  # This repeats a settlement that got in, and was about the effect's earlier try.
            raise AlreadyDecided(
                f"Effect {effect!r} was settled, and has been tried again since. Find out how that ended."
            )
        if _says(seen, outcome, value):
            return
        if seen.outcome and seen.id not in cursor.head.unused_settlements:
            raise _already(effect, seen)
        await _refuse_while_running(connection, ref, cursor, seen, effect)
        intent = next(entry.record for entry in cursor.entries if entry.record.id == seen.id)
        if outcome == "applied" and (schema := data_of(intent).get("result_schema")) is not None:
            require_extra("settle", "jsonschema", "Checking the result of a settlement")
            check_result(effect, value, schema)
        settlement = Decided(
            event="effect_settled",
            name=intent.header.name,
            review_id=seen.id,
            outcome=Outcome(outcome),
            actor=actor or _user_name(),
            value=value,
            note=through_json(note, "note"),
        )
        try:
            if await submit_in_order(connection, ref, cursor, settlement, check):
                raise _already(effect, standing())
        except AlreadyDecided:
            if not _says(standing(), outcome, value):
                raise


def _recorded_name(journal: Journal, name: str) -> str:
    """Return an effect's name in the journal. A tool's own name stands for its action, if only one can be meant."""
    actions = journal.conversation.actions if journal.conversation else {}
    of_tool = [key for key, action in actions.items() if action.tool == name and key in journal.effects]
    meant = [key for key in of_tool if journal.effects[key].outcome is None or journal.effects[key].settled]
    return meant[0] if len(meant) == 1 else journal.effect_name(name)


def _user_name() -> str:
    """Return the operating system's user, as the command line does: a settlement always names who made it."""
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise InvalidArgument("This user has no name for the audit trail. Give yours as `actor=`.") from None


def _says(effect: EffectEntry, outcome: str | None, value: Json) -> bool:
    return effect.outcome == outcome and fingerprint(effect.value) == fingerprint(value)


def _already(name: str, effect: EffectEntry) -> AlreadyDecided:
    standing = as_phrase(effect.outcome) if effect.outcome else "being tried again"
    return AlreadyDecided(f"Effect {name!r} is already {standing}. That stands.")


async def _refuse_while_running(
    connection: Connection, ref: RunRef, cursor: ReadCursor, effect: EffectEntry, name: str
) -> None:
    """Raise if the last that the log has of the effect is a try, and the writer that began it still has the run."""
    chain = chain_of(cursor.entries)
    last = next(each for each in reversed(chain) if effect.id in (each.id, each.header.subject) or _takes_over(each))
    with contextlib.suppress(Unavailable):
        if last.header.kind is Kind.INTENT and (await connection.backend.hot.owned([ref.key]))[0]:
            raise RunBusy(f"Effect {name!r} is still running in a live worker. Settle it once that has stopped.")


def _takes_over(record: Record) -> bool:
    return record.header.kind is Kind.FENCE and record.header.subject is None
