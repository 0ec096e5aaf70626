"""What a run asks of the gate and of people: claims, proposals and handoffs."""

import contextlib
from collections.abc import Sequence
from typing import Any

from pydantic import TypeAdapter, ValidationError

from safepoint.adapters.new_records import new_record
from safepoint.core.errors import InvalidArgument, ProposalConflict, SafepointError
from safepoint.core.journal import Journal, RequestEntry
from safepoint.core.ports import EVERYTHING, Topic
from safepoint.core.records import Evidence, Kind, Outcome, Tier
from safepoint.core.state.values import Json, fingerprint, freeze, same, thaw, through_json
from safepoint.core.times import microseconds
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.running.keeper import Keeper
from safepoint.sdk.running.replies import Decision, Handoff, Verdict
from safepoint.sdk.running.waits import Waits

_EVIDENCE = TypeAdapter(list[Evidence])


def _grounds(confidence: object, evidence: Sequence[Evidence]) -> dict[str, Json]:
    if isinstance(confidence, bool) or not isinstance(confidence, int | float) or not 0 <= confidence <= 1:
        raise InvalidArgument("`confidence` must be a number from 0 to 1, such as 0.82. Nothing was written.")
    try:
        checked = _EVIDENCE.validate_python(evidence)
    except ValidationError:
        raise InvalidArgument("`evidence` must be a list of Evidence(source=..., excerpt=...).") from None
    items = [each.model_dump(exclude_none=True) for each in checked]
    return {"confidence": float(confidence), "evidence": through_json(items, "evidence")}


class Questions:
    def __init__(self, writer: Writer, keeper: Keeper[Any], waits: Waits) -> None:
        self._writer = writer
        self._keeper = keeper
        self._waits = waits
        self._answered_claims: dict[str, str] = {}  # Their fields, by id, in the order of this opening's calls.
        # Claims that the gate may not have. Their bytes, unless they are an earlier opening's.
        self._unasked: dict[str, bytes | None] = {
            claim_id: None for claim_id, claim in writer.journal.open_claims.items() if claim.outcome is None
        }

    async def claim(
        self, field: str, value: Any, confidence: float, evidence: Sequence[Evidence], wait: float
    ) -> Verdict:
        writer = self._writer
        data = {"value": freeze(value, f"the claim on {field!r}"), **_grounds(confidence, evidence)}
        claims = writer.journal.claims
        await writer.ready()
        made = self._same_claim(field, fingerprint(data))

        def judged() -> bool:
            return claims[claim_id].outcome is not None or claim_id not in writer.journal.open_claims

        if made is not None:
            claim_id = made
            await writer.flush()
            if claim_id in writer.journal.open_claims or claims[claim_id].sampled:
                await self._waits.listen()
                await self.ask_the_gate()
                await self._waits.until(judged, wait, parks=False)
        else:
            with self._waits.bell() as bell:
                await self._keeper.prepare()
                record = self._keeper.enqueue(Kind.CLAIM, "claim_made", data, name=field, confidence=data["confidence"])
                claim_id, self._unasked[record.id] = record.id, record.raw
                await self._keeper.commit()
                await self.ask_the_gate()
                await self._waits.until(judged, wait, parks=False, asked=bell)
        self._answered_claims[claim_id] = self._answered_claims.pop(claim_id, field)
        self.keep_facts_current()
        return _verdict(claim_id, writer.journal)

    def pass_claims(self, count: int) -> None:
        """For an opening that began in another process, and has come past so many of the run's claims."""
        passed = list(self._writer.journal.claims.items())[:count]
        self._answered_claims = {claim_id: claim.field for claim_id, claim in passed}

    def _same_claim(self, field: str, claimed: str) -> str | None:
        """The stored claim that this one repeats. Going back to a value that was claimed in this opening is new."""
        set_aside = set([key for key, name in self._answered_claims.items() if name == field][:-1])
        claims = self._writer.journal.claims.items()
        matches = (key for key, each in claims if each.field == field and each.fingerprint == claimed)
        return next((key for key in matches if key not in set_aside), None)

    def keep_facts_current(self) -> None:
        if self._writer.journal.facts_may_change:
            self._writer.listen_in_background(self._hear_late_answers)

    async def _hear_late_answers(self) -> None:
        with self._waits.bell() as bell, contextlib.suppress(SafepointError):
            while self._writer.journal.facts_may_change:
                await bell.rung()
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

    async def propose(
        self,
        name: str,
        conclusion: Any,
        action: Any,
        confidence: float,
        evidence: Sequence[Evidence],
        wait: float,
        expires: float | None,
    ) -> Decision:
        writer = self._writer
        data = {
            "conclusion": through_json(conclusion, "conclusion"),
            "action": through_json(action, "action"),
            **_grounds(confidence, evidence),
        }
        await writer.ready()
        if name not in writer.journal.proposals:
            due = None if expires is None else writer.backend.now() + microseconds(expires)
            tier = Tier.SUPERVISOR_REVIEW
            await self._keeper.save(Kind.PROPOSAL, "resolution_proposed", data, name=name, due=due, tier=tier)
        proposal = writer.journal.proposals[name]
        if proposal.fingerprint != fingerprint(data["action"]):
            raise ProposalConflict(
                f"Proposal {name!r} was made with another action, and its decision is bound to that one. "
                "Propose this action under a new name."
            )
        await self._answered(proposal, wait)
        if proposal.outcome is None and proposal.due is not None and writer.backend.now() >= proposal.due:
            await self._expire(name, proposal)
        return _decision(proposal)

    async def _expire(self, name: str, proposal: RequestEntry) -> None:
        """Expiry is a decision too. It races a reviewer's in the log, so that only one of them ever holds."""
        backend, ref = self._writer.backend, self._writer.ref
        fields = {"name": name, "subject": proposal.id, "outcome": Outcome.EXPIRED}
        record = new_record(backend, ref, Kind.DECISION, "review_expired", {"value": None, "note": None}, **fields)
        await backend.log.append(Topic.CHECKPOINTS, ref.key.encode(), record.raw)
        await self._writer.refresh()

    async def handoff(self, queue: str, summary: str, name: str, wait: float, running: set[str]) -> Handoff:
        journal = self._writer.journal
        await self._writer.ready()
        if name not in journal.handoffs:
            await self._waits.listen()
        if name not in journal.handoffs:
            effects = journal.open_effects
            briefing = {
                "name": name,
                "summary": freeze(summary, "summary"),
                "customer": self._writer.position.customer,
                "facts": journal.facts,
                "open_effects": [each for each in effects if each in running],
                "in_doubt_effects": [each for each in effects if each not in running],
            }
            await self._keeper.save(Kind.HANDOFF, "handed_off", briefing, name=queue)
        handoff = journal.handoffs[name]
        if handoff.fingerprint != fingerprint(queue):
            raise InvalidArgument(f"Handoff {name!r} went to another queue. Give this one its own `name=`.")
        await self._answered(handoff, wait)
        if handoff.outcome is None:
            return Handoff("pending", handoff.id)
        return Handoff("handed_back", handoff.id, thaw(handoff.value), handoff.reviewer, handoff.note)

    async def _answered(self, request: RequestEntry, wait: float) -> None:
        await self._writer.flush()
        await self._waits.until(lambda: request.outcome is not None, wait, due=request.due)


def _verdict(claim_id: str, journal: Journal) -> Verdict:
    claim = journal.claims[claim_id]
    match claim.outcome:
        case Outcome.COMMITTED | Outcome.APPROVED:
            # It stays committed, as resumed code must take the branch that it took before.
            stands = same(journal.facts[claim.field], claim.value)
            return Verdict("committed", [] if stands else ["superseded"], claim_id, claim.policy)
        case Outcome.BLOCKED:
            return Verdict("blocked", list(claim.reasons), claim_id, claim.policy)
        case Outcome.OVERRIDDEN:
            return Verdict("blocked", [*claim.reasons, "overridden"], claim_id, claim.policy)
    if claim_id not in journal.open_claims:
        return Verdict("blocked", [*claim.reasons, "superseded"], claim_id, claim.policy)
    return Verdict("queued_for_review" if claim.outcome else "pending", list(claim.reasons), claim_id, claim.policy)


def _decision(proposal: RequestEntry) -> Decision:
    if proposal.outcome is None:
        return Decision("pending", proposal.id)
    if proposal.outcome is Outcome.EXPIRED:
        return Decision("expired", proposal.id)
    approved = proposal.outcome is Outcome.APPROVED
    return Decision(
        "approved" if approved else "overridden", proposal.id, thaw(proposal.value), proposal.reviewer, proposal.note
    )
