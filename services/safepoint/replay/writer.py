"""The writer of a replayed turn. It keeps its records in a list, and answers them as the gate and people once did."""

from dataclasses import replace
from typing import Any, cast

from safepoint.core.engine.writer_state import StateUpdate, WriterState
from safepoint.core.log import record_types as types
from safepoint.core.log.body import Body
from safepoint.core.log.conversation_entries import TurnChanges
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.entries import ClaimEntry, RequestEntry
from safepoint.core.log.facts import UNDECIDED
from safepoint.core.log.journal import arguments_fingerprint
from safepoint.core.log.records import Claim, Outcome, Record
from safepoint.core.log.view import View
from safepoint.core.names import RunRef
from safepoint.core.policy.claims import Reason, judge
from safepoint.core.policy.model import Rule
from safepoint.replay.recorded_turns import RecordedTurn
from safepoint.sdk.chain.writer import Writer, new_lease
from safepoint.sdk.connection import Connection

_NOT_THE_VERDICT = {"field", "fingerprint", "follows", "place", "must_be_reviewed"}


class ReplayWriter(Writer):
    def __init__(self, connection: Connection, ref: RunRef, recorded: RecordedTurn) -> None:
        head, view = recorded.history.head.copy(), View(recorded.state, recorded.history.journal.model_copy(deep=True))
        head.ended = None  # A cancellation may have reached the log just before the turn began.
        stored = WriterState(head.id, head.depth, head.customer, head.has_boundary, view, ReadCursor(head, 0))
        super().__init__(connection.backend, connection.background, ref, new_lease(ref), stored)
        self.records: list[Record] = []
        self.bodies: list[tuple[str, Body]] = []  # With their records' ids.
        self.verdicts: dict[str, types.Judged] = {}  # By the id of a claim in `records`.
        self._recorded, self._policy = recorded, connection.policy
        self._changes = TurnChanges.model_validate((recorded.ended and recorded.ended.changes) or {})
        self._unmatched_claims = {key: body for key, body in recorded.bodies if isinstance(body, types.Claimed)}
        self._recorded_ids = {key: key for key in view.journal.claims}  # Of the claims that keep their verdicts.

    def enqueue_unchecked(self, body: Body, update: StateUpdate | None = None, **envelope: Any) -> Record:
        """Apply a record to the journal. The state is left out, as no later turn starts from it."""
        self.records.append(record := super().enqueue_unchecked(body, None, **envelope))
        self.bodies.append((record.id, body))
        if isinstance(body, types.Claimed):
            self._judge(record.id, body)
        return record

    async def flush(self) -> None:
        self._unconfirmed.clear()

    async def refresh(self) -> None:
        """Take in the verdicts, decisions and hand-backs that the recorded turn was given before it ended."""
        journal, at_end = self.journal, self._recorded.journal_at_end
        for key, recorded_id in self._recorded_ids.items():
            if key in journal.claims and (claim := at_end.claims.get(recorded_id)):
                came_too_late = claim.outcome not in UNDECIDED and recorded_id in self._changes.awaited_claims
                if not came_too_late:
                    _copy_verdict(claim, journal.claims[key])
        for key in self._changes.proposals:
            _copy_answer(at_end.proposals[key], journal.proposals.get(key))
        for key in self._changes.handoffs:
            _copy_answer(at_end.handoffs[key], journal.handoffs.get(key))

    def take_in_work_of(self, tool: str) -> None:
        """Add the facts and the customer that the recorded turn got from this tool's function."""
        in_tools, at_end = self._recorded.in_tools, self._recorded.journal_at_end
        for key, body in self._recorded.bodies if tool in in_tools.values() else ():
            if isinstance(body, types.Claimed) and in_tools.get(f"claim:{body.field}") == tool and key in at_end.claims:
                self.journal.claims.setdefault(key, at_end.claims[key].model_copy())
            elif isinstance(body, types.Saved) and body.customer and in_tools.get("identify:") == tool:
                self.stored.customer = body.customer

    def _judge(self, claim_id: str, new: types.Claimed) -> None:
        """Give a claim its recorded verdict, unless its confidence, evidence or rule has changed that."""
        likeness = new.field, arguments_fingerprint(new.value)
        matches = (
            key
            for key, each in self._unmatched_claims.items()
            if (each.field, arguments_fingerprint(each.value)) == likeness
        )
        recorded_id = next(matches, "")
        old, verdict = self._unmatched_claims.pop(recorded_id, None), self._recorded.verdicts.get(recorded_id)
        rule = self._policy.gate.rule_for(new.field)
        if old is not None and verdict is not None and verdict.rule and old.rule == new.rule:
            rule = Rule.model_validate(verdict.rule)  # The gate's own policy and its error budget were part of it.
        outcome, reasons = judge(_as_claim(new), rule)
        if old is not None and _keeps_verdict(old, new, verdict, outcome):
            self._recorded_ids[claim_id] = recorded_id
            if verdict is not None:
                self.verdicts[claim_id] = verdict
        else:
            entry = self.journal.claims[claim_id]
            entry.outcome, entry.reasons, entry.policy = outcome, reasons, self._policy.gate.label
            self.verdicts[claim_id] = types.Judged(claim_id=claim_id, outcome=outcome, reasons=reasons, policy="")


def _keeps_verdict(old: types.Claimed, new: types.Claimed, verdict: types.Judged | None, outcome: Outcome) -> bool:
    if verdict is None or verdict.outcome is outcome:
        return True
    is_same_claim = (old.confidence, old.evidence, old.rule) == (new.confidence, new.evidence, new.rule)
    was_held_by_budget = not set(verdict.reasons) <= set(Reason) and outcome is not Outcome.BLOCKED
    return is_same_claim or was_held_by_budget


def _as_claim(claimed: types.Claimed) -> Claim:
    return Claim.model_validate(cast(dict[str, Any], replace(claimed, rule=None).to_wire()[1]))


def _copy_verdict(recorded: ClaimEntry, new: ClaimEntry) -> None:
    for name in ClaimEntry.model_fields.keys() - _NOT_THE_VERDICT:
        setattr(new, name, getattr(recorded, name))


def _copy_answer(recorded: RequestEntry, new: RequestEntry | None) -> None:
    if new is not None and new.fingerprint == recorded.fingerprint:
        new.outcome, new.value, new.reviewer, new.note = (
            recorded.outcome,
            recorded.value,
            recorded.reviewer,
            recorded.note,
        )
