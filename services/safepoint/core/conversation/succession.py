"""What a conversation's next run takes over from the last."""

from collections.abc import Sequence

from safepoint.core.conversation.history import History
from safepoint.core.conversation.ids import ConversationRef
from safepoint.core.customers.owners import named_owners
from safepoint.core.customers.profiles import customer_key
from safepoint.core.engine.tools import status_of
from safepoint.core.limits import MESSAGE_ID_SECONDS, MESSAGE_IDS_MAX, RECORD_BYTES_MAX
from safepoint.core.log.conversation_entries import ActionEntry, UnseenAction
from safepoint.core.log.record_types import ConversationStarted
from safepoint.core.state.values import Json
from safepoint.core.times import microseconds

# With the message ids, these must fit in one record.
_UNSEEN_CHARS_MAX = 16 * 1024
_UNSEEN_MAX = 32


def first_record(
    conversation: ConversationRef,
    conversation_id: str,
    number: int,
    last: History,
    customer: str | None,
    now: int,
    bytes_max: int,
    earlier: Sequence[History] = (),
) -> ConversationStarted:
    """Return the record that begins run `number`, after the run whose history is `last`.

    If that run was removed, `earlier` has those before it, latest first. The customer is never inherited: whoever uses
    the conversation's id next may be someone else. But their erasure covers a run that takes anything of theirs over.
    Under a lower `bytes_max` than the usual, the record takes over less.
    """
    since, owed, known = now - microseconds(MESSAGE_ID_SECONDS), last.to_forward, last.head.customer
    ids: dict[str, list[Json]] = {}
    for back, history in reversed(list(enumerate([last, *earlier], start=1))):
        ids |= _message_ids(history, number - back)
    if owed:  # Those messages name their own customer, if they have one.
        customer = next(filter(None, (each.received.customer for each in owed)), None)
    is_anothers = known is not None and customer not in (None, known)
    ids_max, chars_max = (max(1, each * bytes_max // RECORD_BYTES_MAX) for each in (MESSAGE_IDS_MAX, _UNSEEN_CHARS_MAX))
    unseen = [] if is_anothers else _unseen(last, since, chars_max, is_theirs=known in (None, customer))
    owners = named_owners(conversation.tenant, last.head) if owed or unseen else set()
    return ConversationStarted(
        agent=conversation.name,
        customer=customer,
        linked_customers=sorted(owners - {customer and customer_key(conversation.tenant, customer)}) or None,
        owed=len(owed),
        conversation_id=conversation_id,
        remembered=dict([(key, each) for key, each in ids.items() if each[1] >= since][-ids_max:]),
        unseen=unseen,
    )


def _message_ids(history: History, number: int) -> dict[str, list[Json]]:
    """Return the ids that run `number` knows, each with its run's number and its time. Nothing is of the content."""
    answered = history.messages[: len(history.messages) - len(history.to_forward)]
    return (
        history.remembered
        | {each: [number, history.head.updated_at] for each in history.head.former_message_ids}
        | {each.received.message_id: [number, each.at] for each in answered}
    )


def _unseen(last: History, since: int, chars_max: int, *, is_theirs: bool) -> list[dict[str, Json]]:
    """Return the outcomes that no model has seen. A caller who is not verified is told only that there was one."""
    found = []
    for key, action in last.journal.conversation.actions.items() if last.journal.conversation else ():
        status, effect = status_of(last.journal, key), last.journal.effects.get(key)
        if (status == "in_doubt" or (status == "applied" and action.seen != status)) and action.since >= since:
            content = action.arguments, effect.value if effect and status == "applied" else None
            arguments, value = content if is_theirs and len(repr(content)) <= chars_max else (None, None)
            carried = ActionEntry(
                tool=action.tool, arguments=arguments, fingerprint=action.fingerprint, since=action.since
            )
            carried.is_earlier_doubt = status == "in_doubt"
            found.append(UnseenAction(action=carried, value=value).model_dump(mode="json", exclude_defaults=True))
    return found[-_UNSEEN_MAX:]
