"""What a gap in the log means for conversations, whose runs cannot be retried and are found by their numbers."""

from collections.abc import Container, Iterable

from safepoint.common.new_records import new_record
from safepoint.common.tasks import batched
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.log.head import Head
from safepoint.core.log.record_types import Ended, HandedOff
from safepoint.core.log.records import FAILED_TURN, Outcome, Record
from safepoint.core.names import RunRef
from safepoint.core.ports import Backend, RunRow

_HEADS_AT_ONCE = 500
_FAILURE = "Records of this run may have been lost, so it was ended and passed to a person."


def may_have_acted(head: Head) -> bool:
    """Whether a conversation's run had work that the lost records may have done. To resume it would repeat that."""
    if head.conversation is None:
        return False
    is_at_rest = head.parked and head.answers_seen == head.answers and not head.conversation.waiting
    return not is_at_rest or bool(head.open_effects) or any(each.outlasts_finish for each in head.in_review)


def ending(backend: Backend, run: RunRow, actor: str | None) -> list[Record]:
    """Return the records that fail a conversation's run, and open a handoff for whatever it had left to do."""
    head = run.head
    waiting = len(head.conversation.waiting) if head.conversation else 0
    summary = (
        f"{_FAILURE} It had {waiting} unanswered message(s), and {len(head.in_review)} open review(s). Find out "
        "which actions were carried out, and answer the customer. Their next message starts a new run."
    )
    failed = Ended(
        event="run_failed", outcome=Outcome.FAILED, withdraws=True, actor=actor, result=_FAILURE, summary=None
    )
    briefing = HandedOff(
        queue=FAILED_TURN,
        name=f"{FAILED_TURN}#loss",
        summary=summary,
        customer=head.customer,
        facts={},
        open_effects=[],
        in_doubt_effects=[each.name for each in head.open_effects],
    )
    end = new_record(backend, run.ref, failed, parent=head.id)
    return [end, new_record(backend, run.ref, briefing, parent=end.id)]


async def missing_runs(backend: Backend, known: Iterable[RunRef], in_log: Container[str]) -> list[RunRow]:
    """Return the runs that came before a known run of their conversation, and of which nothing is left.

    Without a tombstone such a run would look unused, and the next message would start it again beside the latest.
    """
    latest: dict[ConversationRef, int] = {}
    for conversation, number in filter(None, map(ConversationRef.of_run, known)):
        latest[conversation] = max(latest.get(conversation, 0), number)
    earlier = (conversation.run(number) for conversation, last in latest.items() for number in range(1, last))
    missing: list[RunRef] = []
    for batch in batched([ref for ref in earlier if ref.key not in in_log], _HEADS_AT_ONCE):
        _, heads = await backend.store.heads([ref.key for ref in batch])
        missing += [ref for ref in batch if ref.key not in heads]
    return [RunRow(ref, Head()) for ref in missing]
