"""Puts a run's claims to the gate, and keeps its facts current."""

import contextlib
from collections.abc import Sequence
from typing import Any

from safepoint.core.engine.claims import DECIDED_BY_A_PERSON, ClaimEntry, reasons_to_hold
from safepoint.core.errors import SafepointError
from safepoint.core.log.journal import Journal, claim_fingerprint
from safepoint.core.log.records import Evidence, Kind, Outcome
from safepoint.core.policy.model import GatePolicy
from safepoint.core.ports import EVERYTHING, Topic
from safepoint.core.state.values import Json, fingerprint, freeze
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.hints import Wakeup
from safepoint.sdk.run.grounds import grounds
from safepoint.sdk.run.replay import Replay
from safepoint.sdk.run.replies import Verdict
from safepoint.sdk.run.state_tracker import StateTracker
from safepoint.sdk.run.waits import Waits

_WITH_A_PERSON = DECIDED_BY_A_PERSON | {Outcome.QUEUED_FOR_REVIEW}


class Claims:
    def __init__(
        self, writer: Writer, tracker: StateTracker[Any], waits: Waits, replay: Replay, policy: GatePolicy
    ) -> None:
        self._writer = writer
        self._tracker = tracker
        self._waits = waits
        self._replay = replay
        self._policy = policy
        self._reached: dict[str, str] = {}  # For each field, the last claim that this opening made or made again.
        # Claims that the gate may not have. Their bytes, unless they are an earlier opening's.
        self._unasked: dict[str, bytes | None] = {
            claim_id: None for claim_id, claim in writer.journal.open_claims.items() if claim.outcome is None
        }

    async def claim(
        self, field: str, value: Any, confidence: float, evidence: Sequence[Evidence], wait: float
    ) -> Verdict:
        writer = self._writer
        data = {"value": freeze(value, f"the claim on {field!r}"), **grounds(confidence, evidence)}
        await writer.ready()
        if any(each.field == field for each in _awaiting_answers(writer.journal)):
            await self._waits.listen()  # What the gate or a person has said of those bears on this claim.
        if claim_id := self._repeated_claim(field, claim_fingerprint(data)):
            await writer.flush()
            await self.ask_the_gate()
            await self._wait_for_verdict(claim_id, wait)
        else:
            with self._waits.wakeup() as wakeup:
                claim_id = await self._record(field, data)
                await self.ask_the_gate()
                await self._wait_for_verdict(claim_id, wait, wakeup)
        self._reached[field] = claim_id
        self.keep_facts_current()
        return _verdict(claim_id, writer.journal)

    def _on(self, field: str) -> dict[str, ClaimEntry]:
        return {claim_id: each for claim_id, each in self._writer.journal.claims.items() if each.field == field}

    def _repeated_claim(self, field: str, claimed: str) -> str | None:
        """Return the stored claim that this call makes again, or None if the call is a new claim."""
        claims = self._on(field)
        ids = list(claims)
        start = ids.index(self._reached[field]) if field in self._reached else 0
        for index in range(start, len(ids)):
            if claims[ids[index]].fingerprint == claimed:
                later = [claims[each] for each in ids[index + 1 :]]
                if not later or self._is_replay(later):
                    return ids[index]
        return None

    def _is_replay(self, later: list[ClaimEntry]) -> bool:
        """Whether resumed code is passing an earlier claim on its way to the `later` ones, and not going back to it.

        Claiming both anew would end at the same fact, so outside a worker that is avoided only where it would throw
        away a reviewer's work. Under a worker, each new verdict would wake the run to make them yet again.
        """
        latest = later[-1]
        if not all(each.follows for each in later) or self._replay.is_past(latest.place):
            return False
        return self._replay.hosted or latest.outcome in _WITH_A_PERSON

    async def _record(self, field: str, claimed: dict[str, Json]) -> str:
        """Make the claim durable, and return its id."""
        earlier = list(self._on(field).values())
        under_review = bool(earlier) and earlier[-1].outcome is Outcome.QUEUED_FOR_REVIEW
        holds = reasons_to_hold(earlier, claimed["value"])
        extra = {"holds": holds, "rule": self._policy.stated_for(field)}
        data = claimed | {"follows": field in self._reached} | {part: value for part, value in extra.items() if value}
        await self._tracker.prepare()
        place = self._replay.place()
        record = self._tracker.enqueue(Kind.CLAIM, "claim_made", data, place, name=field, confidence=data["confidence"])
        self._unasked[record.id] = record.raw
        await self._tracker.commit()
        if under_review and not holds:  # The reviewer's decision may have reached the log just before this claim.
            await self._waits.listen()
            if earlier[-1].outcome in DECIDED_BY_A_PERSON and reasons_to_hold(earlier, claimed["value"]):
                return await self._record(field, claimed)
        return record.id

    async def _wait_for_verdict(self, claim_id: str, wait: float, asked: Wakeup | None = None) -> None:
        journal = self._writer.journal

        def judged() -> bool:
            return journal.claims[claim_id].outcome is not None or claim_id not in journal.open_claims

        await self._waits.until(judged, wait, parks=False, asked=asked)

    def pass_claims(self, count: int) -> None:
        """For an opening that began in another process, and has come past so many of the run's claims."""
        passed = list(self._writer.journal.claims.items())[:count]
        self._reached = {claim.field: claim_id for claim_id, claim in passed}

    def keep_facts_current(self) -> None:
        if self._writer.journal.facts_may_change:
            self._writer.listen_in_background(self._hear_late_answers)

    async def _hear_late_answers(self) -> None:
        with self._waits.wakeup() as wakeup, contextlib.suppress(SafepointError):
            while self._writer.journal.facts_may_change:
                await wakeup.rung()
                await self._waits.listen()

    async def ask_the_gate(self) -> None:
        """Send the gate a copy of each claim that it may lack. What cannot be sent now is sent by the next call."""
        if not self._unasked:
            return
        writer = self._writer
        waiting = writer.journal.open_claims
        self._unasked = {key: raw for key, raw in self._unasked.items() if key in waiting and not waiting[key].outcome}
        copies = dict(self._unasked)
        with contextlib.suppress(SafepointError):
            # Only once they are on the chain, so that each verdict follows its claim in the log.
            await writer.flush()
            if None in copies.values():
                entries = (await Reader(writer.backend, writer.ref).read(EVERYTHING)).entries
                copies |= {entry.record.id: entry.record.raw for entry in entries if entry.record.id in copies}
            for claim_id, raw in copies.items():
                if claim_id in self._unasked:
                    await writer.backend.log.append(Topic.CLAIMS, writer.ref.key.encode(), raw)
                    self._unasked.pop(claim_id, None)


def _awaiting_answers(journal: Journal) -> list[ClaimEntry]:
    return [*journal.open_claims.values(), *(each for each in journal.claims.values() if each.sampled)]


def _verdict(claim_id: str, journal: Journal) -> Verdict:
    claim = journal.claims[claim_id]
    match claim.outcome:
        case Outcome.COMMITTED | Outcome.APPROVED:
            # It stays committed, as resumed code must take the branch that it took before.
            facts = journal.facts
            stands = claim.field in facts and fingerprint(facts[claim.field]) == fingerprint(claim.value)
            return Verdict("committed", [] if stands else ["superseded"], claim_id, claim.policy)
        case Outcome.BLOCKED:
            return Verdict("blocked", list(claim.reasons), claim_id, claim.policy)
        case Outcome.OVERRIDDEN:
            return Verdict("blocked", [*claim.reasons, "overridden"], claim_id, claim.policy)
    if claim_id not in journal.open_claims:
        return Verdict("blocked", [*claim.reasons, "superseded"], claim_id, claim.policy)
    return Verdict("queued_for_review" if claim.outcome else "pending", list(claim.reasons), claim_id, claim.policy)
