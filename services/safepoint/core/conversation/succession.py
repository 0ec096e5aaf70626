"""What a conversation's next run takes over from the last."""

from safepoint.core.conversation.history import History
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.customers.profiles import customer_key
from safepoint.core.limits import MESSAGE_ID_SECONDS, MESSAGE_IDS_MAX
from safepoint.core.log.conversation_entries import ActionEntry, UnseenAction
from safepoint.core.log.record_types import ConversationStarted
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import Json
from safepoint.core.times import microseconds

# With the message ids, these must fit in one record.
_UNSEEN_CHARS_MAX = 16 * 1024
_UNSEEN_MAX = 32


def first_record(
    conversation: ConversationRef, conversation_id: str, number: int, last: History, customer: str | None, now: int
) -> ConversationStarted:
    """Return the record that begins run `number`, after the run whose history is `last`.

    The customer is never inherited: whoever uses the conversation's id next may be someone else.
    """
    since, owed, known = now - microseconds(MESSAGE_ID_SECONDS), last.to_forward, last.head.customer
    answered = last.messages[: len(last.messages) - len(owed)]
    ids: dict[str, list[Json]] = last.remembered | {
        each.received.message_id: [each.fingerprint, number - 1, each.at] for each in answered
    }
    if owed:  # Those messages name their own customer, if they have one.
        customer = next(filter(None, (each.received.customer for each in owed)), None)
    return ConversationStarted(
        agent=conversation.name,
        customer=customer,
        linked_customers=[customer_key(conversation.tenant, known)] if owed and known and not customer else None,
        owed=len(owed),
        conversation_id=conversation_id,
        remembered=dict([(key, each) for key, each in ids.items() if each[2] >= since][-MESSAGE_IDS_MAX:]),
        unseen=[]
        if known and customer not in (None, known)
        else _unseen(last, since, is_theirs=known in (None, customer)),
    )


def _unseen(last: History, since: int, *, is_theirs: bool) -> list[dict[str, Json]]:
    """Return the outcomes that no model has seen. A caller who is not verified is told only that there was one."""
    found = []
    for key, action in last.journal.conversation.actions.items() if last.journal.conversation else ():
        effect = last.journal.effects.get(key)
        if effect and effect.outcome is Outcome.APPLIED and action.seen != "applied" and action.since >= since:
            with_content = is_theirs and len(repr((action.arguments, effect.value))) <= _UNSEEN_CHARS_MAX
            arguments, value = (action.arguments, effect.value) if with_content else (None, None)
            carried = ActionEntry(
                tool=action.tool, arguments=arguments, fingerprint=action.fingerprint, since=action.since
            )
            found.append(UnseenAction(action=carried, value=value).model_dump(mode="json"))
    return found[-_UNSEEN_MAX:]
