"""Puts a run's claims to the gate, and keeps its facts current."""

import asyncio
import contextlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from safepoint.core.confidence import as_confidence
from safepoint.core.engine.caller import Caller
from safepoint.core.engine.claims import (
    ClaimIndex,
    ClaimsById,
    is_open,
    is_unsettled,
    needs_offloaded_claims,
    reasons_for_review,
    repeated_claim,
    stored_checks,
    stored_evidence,
    verdict_of,
)
from safepoint.core.engine.replies import Verdict
from safepoint.core.errors import SafepointError, StateTooLarge
from safepoint.core.log.entries import ClaimEntry
from safepoint.core.log.facts import DECIDED_BY_A_PERSON
from safepoint.core.log.journal import claim_fingerprint
from safepoint.core.log.offloaded import Offloaded
from safepoint.core.log.record_types import Claimed
from safepoint.core.log.records import Evidence, Outcome, Place
from safepoint.core.ports import EVERYTHING, Topic
from safepoint.core.state.values import freeze
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.recall import Recall
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.connection import Connection
from safepoint.sdk.run.sources import Sources
from safepoint.sdk.run.state_tracker import StateTracker
from safepoint.sdk.run.waits import Waits


class Claims:
    def __init__(
        self,
        connection: Connection,
        writer: Writer,
        tracker: StateTracker[Any],
        waits: Waits,
        sources: Sources,
        recall: Recall,
    ) -> None:
        self._connection = connection
        self._writer = writer
        self._tracker = tracker
        self._waits = waits
        self._sources = sources
        self._recall = recall
        self._index = ClaimIndex()
        self._recalled_from: Offloaded | None = None  # The journal has every claim until this index is replaced.
        self._listener: asyncio.Task[None] | None = None
        self._sender: asyncio.Task[None] | None = None
        # Claims that the gate may not have. Their bytes, unless they are an earlier opening's.
        self._unsent: dict[str, bytes | None] = dict.fromkeys(writer.journal.open_claims)

    async def claim(
        self, field: str, value: Any, confidence: float, evidence: Sequence[Evidence], wait: float, caller: Caller
    ) -> Verdict:
        frozen = freeze(value, f"the claim on {field!r}")
        confidence, cited = as_confidence(confidence), stored_evidence(evidence)
        await self._writer.flush_if_stalled()
        if is_unsettled(self._on(field)):
            await self._waits.read_log()  # What the gate or a person has said of the earlier claims bears on this one.
        claimed = claim_fingerprint(frozen, confidence, cited)
        place = Place(step=caller.task) if caller.task else self._tracker.place()
        if needs_offloaded_claims(self._writer.journal, self._on(field), claimed, caller, place.step):
            await self._recall_claims()
        repeated, checks = repeated_claim(self._on(field), field, claimed, caller, place.step), []
        if not repeated:
            checks = await self._sources.check(cited, caller.states)
            # Another task may have made it meanwhile.
            repeated = repeated_claim(self._on(field), field, claimed, caller, place.step)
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

            def with_this() -> ClaimsById:  # Once it is superseded, a snapshot may offload it.
                claims = self._on(field)
                return claims if claim_id in claims else {claim_id: entry, **claims}

            def is_judged() -> bool:
                return entry.outcome is not None or not is_open(with_this(), claim_id)

            try:
                claim_id, entry = (repeated, self._on(field)[repeated]) if repeated else await self._record(new, place)
                await self._writer.flush()
                await self.send_to_gate()
                await self._waits.until(is_judged, wait, parks=False, asked=None if repeated else wakeup)
            finally:
                if is_unsettled(self._on(field)):
                    self.keep_facts_current()
        caller.claims_reached[field] = claim_id
        return verdict_of(with_this(), claim_id)

    async def _recall_claims(self) -> None:
        if self._recalled_from is not self._writer.journal.offloaded:
            await self._recall.claims()
            self._index, self._recalled_from = ClaimIndex(), self._writer.journal.offloaded

    def _on(self, field: str) -> ClaimsById:
        return self._index.claims_on(self._writer.journal, field)

    async def _record(self, claim: Claimed, place: Place) -> tuple[str, ClaimEntry]:
        """Make the claim durable, and return its id and its entry."""
        earlier = list(self._on(claim.field).values())
        supersedes_review = bool(earlier) and earlier[-1].outcome is Outcome.QUEUED_FOR_REVIEW
        reasons = reasons_for_review(earlier, claim.value)
        await self._tracker.capture_for_write()
        record = self._tracker.enqueue_boundary(replace(claim, review_reasons=reasons or None), place)
        self._unsent[record.id], entry = record.raw, self._writer.journal.claims[record.id]
        await self._tracker.confirm()
        if supersedes_review and not reasons:  # The reviewer's decision may have reached the log just before the claim.
            await self._waits.read_log()
            if earlier[-1].outcome in DECIDED_BY_A_PERSON and reasons_for_review(earlier, claim.value):
                return await self._record(claim, place)
        return record.id, entry

    async def read_verdicts(self, fields: Sequence[str]) -> None:
        """Read the log if a verdict or a decision in it may change the fact of one of these fields."""
        if any(is_unsettled(self._on(field)) for field in fields):
            await self._waits.read_log()

    async def send_to_gate(self) -> None:
        """Send the gate a copy of each claim that it may lack. What cannot be sent now is sent by the next call.

        Callers that wait together share one attempt, so each copy is sent once, and an outage delays them all at once.
        """
        if self._sender is not None and not self._sender.done():
            await asyncio.wait([self._sender])  # It may have begun before the caller's claim was made.
        if self._unsent:
            if self._sender is None or self._sender.done():
                self._sender = self._connection.background.start(self._send_unsent())
            await asyncio.wait([sender := self._sender])
            if not sender.cancelled():
                sender.result()

    async def _send_unsent(self) -> None:
        writer, waiting = self._writer, self._writer.journal.open_claims
        self._unsent = {key: raw for key, raw in self._unsent.items() if key in waiting and not waiting[key].outcome}
        if not (copies := dict(self._unsent)):
            return
        with contextlib.suppress(SafepointError):
            await writer.flush()  # First, so that each verdict follows its claim in the log.
            if None in copies.values():
                entries = (await Reader(writer.backend, writer.ref).read(EVERYTHING)).entries
                copies |= {entry.record.id: entry.record.raw for entry in entries if entry.record.id in copies}
            await self._append({claim_id: raw for claim_id, raw in copies.items() if raw is not None})

    async def _append(self, copies: dict[str, bytes]) -> None:
        key = self._writer.ref.key.encode()
        try:
            await self._writer.backend.log.append_all(Topic.CLAIMS, [(key, raw) for raw in copies.values()])
        except StateTooLarge:  # The limit has fallen. A claim that is over it stays pending, alone.
            for claim_id, raw in copies.items() if len(copies) > 1 else ():
                await self._append({claim_id: raw})
        else:
            for claim_id in copies:
                del self._unsent[claim_id]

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
