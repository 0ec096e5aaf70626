"""Puts a run's claims to the gate, and keeps its facts current."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from safepoint.core.confidence import as_confidence
from safepoint.core.engine.caller import Caller
from safepoint.core.engine.claims import (
    claims_on,
    reasons_for_review,
    repeated_claim,
    stored_checks,
    stored_evidence,
    verdict_of,
)
from safepoint.core.engine.replies import Verdict
from safepoint.core.errors import SafepointError, StateTooLarge
from safepoint.core.log.facts import DECIDED_BY_A_PERSON
from safepoint.core.log.journal import claim_fingerprint
from safepoint.core.log.record_types import Claimed
from safepoint.core.log.records import Evidence, Outcome, Place
from safepoint.core.ports import EVERYTHING, Topic
from safepoint.core.state.values import freeze
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.connection import Connection
from safepoint.sdk.run.sources import Sources
from safepoint.sdk.run.state_tracker import StateTracker
from safepoint.sdk.run.waits import Waits


class Claims:
    def __init__(
        self, connection: Connection, writer: Writer, tracker: StateTracker[Any], waits: Waits, sources: Sources
    ) -> None:
        self._connection = connection
        self._writer = writer
        self._tracker = tracker
        self._waits = waits
        self._sources = sources
        self._listener: asyncio.Task[None] | None = None
        # Claims that the gate may not have. Their bytes, unless they are an earlier opening's.
        self._unsent: dict[str, bytes | None] = dict.fromkeys(writer.journal.open_claims)

    async def claim(
        self, field: str, value: Any, confidence: float, evidence: Sequence[Evidence], wait: float, caller: Caller
    ) -> Verdict:
        journal, frozen = self._writer.journal, freeze(value, f"the claim on {field!r}")
        confidence, cited = as_confidence(confidence), stored_evidence(evidence)
        await self._writer.flush_if_stalled()
        if field in journal.unsettled_fields:
            await self._waits.read_log()  # What the gate or a person has said of the earlier claims bears on this one.
        claimed = claim_fingerprint(frozen, confidence, cited)
        place = Place(step=caller.task) if caller.task else self._tracker.place()
        repeated, checks = repeated_claim(journal, field, claimed, caller, place.step), []
        if not repeated:
            checks = await self._sources.check(cited, caller.states)
            repeated = repeated_claim(journal, field, claimed, caller, place.step)  # Another task may have made it.
        with self._waits.wakeup() as wakeup:
            rule, follows = self._connection.policy.gate.stated_for(field) or None, field in caller.claims_reached
            new = Claimed(
                field=field,
                value=frozen,
                confidence=confidence,
                evidence=cited,
                checks=stored_checks(checks),
                follows=follows,
                rule=rule,
            )
            claim_id = repeated or await self._record(new, place)
            await self._writer.flush()
            await self.send_to_gate()

            def is_judged() -> bool:
                return journal.claims[claim_id].outcome is not None or claim_id not in journal.open_claims

            await self._waits.until(is_judged, wait, parks=False, asked=None if repeated else wakeup)
        caller.claims_reached[field] = claim_id
        self.keep_facts_current()
        return verdict_of(journal, claim_id)

    async def _record(self, claim: Claimed, place: Place) -> str:
        """Make the claim durable, and return its id."""
        earlier = list(claims_on(self._writer.journal, claim.field).values())
        supersedes_review = bool(earlier) and earlier[-1].outcome is Outcome.QUEUED_FOR_REVIEW
        reasons = reasons_for_review(earlier, claim.value)
        await self._tracker.capture_for_write()
        record = self._tracker.enqueue_boundary(replace(claim, review_reasons=reasons or None), place)
        self._unsent[record.id] = record.raw
        await self._tracker.confirm()
        if supersedes_review and not reasons:  # The reviewer's decision may have reached the log just before the claim.
            await self._waits.read_log()
            if earlier[-1].outcome in DECIDED_BY_A_PERSON and reasons_for_review(earlier, claim.value):
                return await self._record(claim, place)
        return record.id

    async def read_verdicts(self, fields: Sequence[str]) -> None:
        """Read the log if a verdict or a decision in it may change the fact of one of these fields."""
        if fields and not self._writer.journal.unsettled_fields.isdisjoint(fields):
            await self._waits.read_log()

    async def send_to_gate(self) -> None:
        """Send the gate a copy of each claim that it may lack. What cannot be sent now is sent by the next call."""
        writer = self._writer
        waiting = writer.journal.open_claims if self._unsent else {}
        self._unsent = {key: raw for key, raw in self._unsent.items() if key in waiting and not waiting[key].outcome}
        if not (copies := dict(self._unsent)):
            return
        with contextlib.suppress(SafepointError):
            await writer.flush()  # First, so that each verdict follows its claim in the log.
            if None in copies.values():
                entries = (await Reader(writer.backend, writer.ref).read(EVERYTHING)).entries
                copies |= {entry.record.id: entry.record.raw for entry in entries if entry.record.id in copies}
            for claim_id, raw in copies.items():
                if claim_id in self._unsent:
                    with contextlib.suppress(StateTooLarge):  # The limit has fallen. It stays pending, alone.
                        await writer.backend.log.append(Topic.CLAIMS, writer.ref.key.encode(), raw)
                        self._unsent.pop(claim_id, None)

    def keep_facts_current(self) -> None:
        """Read the log at each hint, in the background, for as long as a verdict or a decision may change a fact."""
        is_listening = self._listener is not None and not self._listener.done()
        if not is_listening and self._writer.is_open_here and self._writer.journal.unsettled_fields:
            self._listener = self._connection.background.start(self._listen())

    def stop_listening(self) -> None:
        if self._listener is not None:
            self._listener.cancel()

    async def _listen(self) -> None:
        with self._waits.wakeup() as wakeup, contextlib.suppress(SafepointError):
            while self._writer.journal.unsettled_fields:
                await wakeup.wait_for_hint()
                await self._waits.read_log()
