"""What a run asks of people: proposals and handoffs."""

from collections.abc import Container, Iterable, Sequence
from typing import Any

from safepoint.common.new_records import new_record
from safepoint.core.errors import HandoffConflict, InvalidArgument, ProposalConflict
from safepoint.core.log.journal import RequestEntry
from safepoint.core.log.records import Evidence, Kind, Outcome, Tier
from safepoint.core.log.view import data_of
from safepoint.core.ports import EVERYTHING, Topic
from safepoint.core.state.values import fingerprint, thaw, through_json
from safepoint.core.times import microseconds
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.run.grounds import grounds
from safepoint.sdk.run.replay import Replay
from safepoint.sdk.run.replies import Decision, Handoff
from safepoint.sdk.run.state_tracker import StateTracker
from safepoint.sdk.run.waits import Waits


class Approvals:
    def __init__(self, writer: Writer, tracker: StateTracker[Any], waits: Waits, replay: Replay) -> None:
        self._writer = writer
        self._tracker = tracker
        self._waits = waits
        self._replay = replay
        self._interrupted = set(writer.journal.interrupted_handoffs)
        self._summaries: dict[str, str] = {}  # The fingerprint of each handoff's last summary in this opening.

    def resume_only(self, names: Iterable[str]) -> None:
        """For an opening that began in another process: its own handoffs are not an earlier opening's."""
        self._interrupted.intersection_update(names)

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
            **grounds(confidence, evidence),
        }
        await writer.ready()
        if _must_be_asked(writer.journal.proposals.get(name)):
            due = None if expires is None else writer.backend.now() + microseconds(expires)
            tier = Tier.SUPERVISOR_REVIEW
            await self._tracker.save(Kind.PROPOSAL, "resolution_proposed", data, name=name, due=due, tier=tier)
        proposal = writer.journal.proposals[name]
        if proposal.fingerprint != fingerprint(data["action"]):
            raise ProposalConflict(
                f"Proposal {name!r} was made with another action, and its decision is bound to that one. "
                "Propose this action under a new name."
            )
        if action is None and await self._has_other_wording(proposal, "conclusion", fingerprint(data["conclusion"])):
            raise ProposalConflict(
                f"Proposal {name!r} has no action, so its decision is bound to its conclusion, and that was another. "
                "Propose this one under a new name. If a model words the conclusion anew each time, give an `action`, "
                "or keep the conclusion in the state."
            )
        await self._wait_for_answer(proposal, wait)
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

    async def handoff(self, queue: str, summary: str, name: str, wait: float, running: Container[str]) -> Handoff:
        journal, summary = self._writer.journal, through_json(summary, "summary")
        await self._writer.ready()
        if name not in journal.handoffs or journal.handoffs[name].outcome is None:
            await self._waits.listen()
        if _must_be_asked(journal.handoffs.get(name)):
            effects = journal.open_effects
            briefing = {
                "name": name,
                "summary": summary,
                "customer": self._writer.position.customer,
                "facts": journal.facts,
                "open_effects": [each for each in effects if each in running],
                "in_doubt_effects": [each for each in effects if each not in running],
            }
            await self._tracker.save(Kind.HANDOFF, "handed_off", briefing, place=self._replay.place(), name=queue)
        handoff = journal.handoffs[name]
        if handoff.fingerprint != fingerprint(queue):
            raise InvalidArgument(f"Handoff {name!r} went to another queue. Give this one its own `name=`.")
        await self._refuse_a_second_handoff(name, handoff, fingerprint(summary))
        await self._wait_for_answer(handoff, wait)
        if handoff.outcome is None:
            return Handoff("pending", handoff.id)
        return Handoff("handed_back", handoff.id, thaw(handoff.value), handoff.reviewer, handoff.note)

    async def _refuse_a_second_handoff(self, name: str, handoff: RequestEntry, summary: str) -> None:
        """Raise if the person has answered, and this summary is about something else.

        It is taken for the old one in other words only where the code is being resumed.
        """
        if name in self._summaries:
            is_the_same = self._summaries[name] == summary
        else:
            resumed = self._replay.hosted or name in self._interrupted
            is_the_same = resumed and not self._replay.is_past(handoff.place)
        if handoff.outcome and not is_the_same and await self._has_other_wording(handoff, "summary", summary):
            raise HandoffConflict(
                f"Handoff {name!r} was handed back, and had another summary, so this one would reach nobody. "
                "Give a new handoff its own `name=`. To get the old one's answer, call it with its own summary."
            )
        self._summaries[name] = summary

    async def _has_other_wording(self, request: RequestEntry, part: str, wording: str) -> bool:
        if request.wording is None:  # Not every stored snapshot has it. The request's own record does.
            entries = (await Reader(self._writer.backend, self._writer.ref).read(EVERYTHING)).entries
            for record in (entry.record for entry in entries if entry.record.id == request.id):
                request.wording = fingerprint(data_of(record)[part])
        return request.wording not in (None, wording)

    async def _wait_for_answer(self, request: RequestEntry, wait: float) -> None:
        await self._writer.flush()
        await self._waits.until(lambda: request.outcome is not None, wait, due=request.due)


def _must_be_asked(request: RequestEntry | None) -> bool:
    """Whether the request is new, or was withdrawn when the run failed and the run has been retried."""
    return request is None or (request.run_ended and request.outcome is None)


def _decision(proposal: RequestEntry) -> Decision:
    if proposal.outcome is None:
        return Decision("pending", proposal.id)
    if proposal.outcome is Outcome.EXPIRED:
        return Decision("expired", proposal.id)
    approved = proposal.outcome is Outcome.APPROVED
    return Decision(
        "approved" if approved else "overridden", proposal.id, thaw(proposal.value), proposal.reviewer, proposal.note
    )
