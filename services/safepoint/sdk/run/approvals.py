"""Makes a run's proposals and handoffs, and waits for the people who answer them."""

from collections.abc import Sequence
from typing import Any, cast

from safepoint.common.new_records import new_record
from safepoint.core.confidence import as_confidence
from safepoint.core.engine import approvals as engine
from safepoint.core.engine.caller import Caller
from safepoint.core.engine.claims import stored_checks, stored_evidence
from safepoint.core.engine.replies import Decision, Handoff
from safepoint.core.log.entries import RequestEntry
from safepoint.core.log.record_types import Decided, HandedOff, Proposed
from safepoint.core.log.records import Evidence, Outcome
from safepoint.core.ports import Topic
from safepoint.core.state.declared_types import schema_of_instance
from safepoint.core.state.values import fingerprint, through_json
from safepoint.core.times import microseconds
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.recall import Recall
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.run.effect_recorder import EffectRecorder
from safepoint.sdk.run.sources import Sources
from safepoint.sdk.run.state_tracker import StateTracker
from safepoint.sdk.run.waits import Waits


class Approvals:
    def __init__(
        self,
        writer: Writer,
        tracker: StateTracker[Any],
        waits: Waits,
        effects: EffectRecorder,
        sources: Sources,
        recall: Recall,
    ) -> None:
        self._writer = writer
        self._tracker = tracker
        self._waits = waits
        self._effects = effects
        self._sources = sources
        self._recall = recall

    async def propose(
        self,
        name: str,
        conclusion: Any,
        action: Any,
        confidence: float | None,
        evidence: Sequence[Evidence],
        wait: float,
        expires: float | None,
        caller: Caller,
        key: str | None = None,
    ) -> Decision:
        """`key` stands for the name in the journal, where a name belongs to one turn."""
        writer, backend, action_schema = self._writer, self._writer.backend, schema_of_instance(action)
        conclusion, action = through_json(conclusion, "conclusion"), through_json(action, "action")
        confidence, cited = None if confidence is None else as_confidence(confidence), stored_evidence(evidence)
        await writer.flush_if_stalled()
        is_new = engine.must_be_asked(await self._recall.proposal(key or name))
        checks = await self._sources.check(cited, caller.states) if is_new else []
        if engine.must_be_asked(await self._recall.proposal(key or name)):
            due = None if expires is None else backend.now() + microseconds(expires)
            proposed = Proposed(
                name=name,
                due=due,
                key=key,
                conclusion=conclusion,
                action=action,
                action_schema=action_schema,
                confidence=confidence,
                evidence=cited,
                checks=stored_checks(each if each.found or self._sources.are_expected else None for each in checks),
            )
            await self._tracker.save(proposed)
        proposal = cast(RequestEntry, await self._recall.proposal(key or name))
        if action is None:
            await self._load_wording(proposal, "conclusion")
        engine.check_same_proposal(name, proposal, conclusion, action)
        await self._wait_for_answer(proposal, wait)
        if proposal.outcome is None and proposal.due is not None and backend.now() >= proposal.due:
            await self.expire(name, proposal)
        return engine.decision_of(proposal)

    async def expire(self, name: str, proposal: RequestEntry) -> None:
        """Record that a proposal has expired. That races a reviewer's decision, and only one of them stands."""
        writer, backend = self._writer, self._writer.backend
        expiry = Decided(
            event="review_expired", name=name, review_id=proposal.id, outcome=Outcome.EXPIRED, value=None, note=None
        )
        await backend.log.append(
            Topic.CHECKPOINTS, writer.ref.key.encode(), new_record(backend, writer.ref, expiry).raw
        )
        await writer.refresh()

    async def handoff(self, queue: str, summary: str, name: str, wait: float, caller: Caller) -> Handoff:
        journal, summary = self._writer.journal, through_json(summary, "summary")
        await self._writer.flush_if_stalled()
        if (made := await self._recall.handoff(name)) is None or made.outcome is None:
            await self._waits.read_log()
        if engine.must_be_asked(await self._recall.handoff(name)):
            running = [each for each in journal.open_effects if self._effects.is_running(each, caller)]
            briefing = HandedOff(
                queue=queue,
                name=name,
                summary=summary,
                customer=self._writer.stored.customer,
                facts=journal.facts,
                open_effects=running,
                in_doubt_effects=[each for each in journal.open_effects if each not in running],
            )
            await self._tracker.save(briefing, self._tracker.place())
        handoff = cast(RequestEntry, await self._recall.handoff(name))
        if handoff.outcome:
            await self._load_wording(handoff, "summary")
        engine.check_same_handoff(name, handoff, queue, summary, caller, self._tracker.place().step)
        caller.summaries[name] = fingerprint(summary)
        await self._wait_for_answer(handoff, wait)
        return engine.hand_back_of(handoff)

    async def _load_wording(self, request: RequestEntry, part: str) -> None:
        """Read the wording from the request's own record, if the journal came from a snapshot that lacks it."""
        if request.wording is None:
            data = await Reader(self._writer.backend, self._writer.ref).data_of_record(request.id)
            request.wording = data and fingerprint(data[part])

    async def _wait_for_answer(self, request: RequestEntry, wait: float) -> None:
        await self._writer.flush()
        await self._waits.until(lambda: request.outcome is not None, wait, due=request.due)
