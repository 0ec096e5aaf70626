"""Reads the context of a conversation's turn."""

import contextlib

from safepoint.core.customers.context import Context, with_interaction
from safepoint.core.customers.interactions import interaction_of, is_recent
from safepoint.core.errors import Unavailable
from safepoint.core.log.records import Kind, Status
from safepoint.core.ports import HEAD_ONLY, LATEST, RunRow
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.customers.context import read_context


async def context_of(connection: Connection, follower: Follower, customer: str | None) -> Context:
    """Return the customer's context, with the conversation's last run in `recent`.

    That run is read from the log if need be, as it may have ended a moment ago. If it named a customer, it is shown
    only to that customer, as the conversation's id may have passed to another.
    """
    context = await read_context(connection, follower.ref.tenant, customer, follower.ref)
    last = follower.conversation.run(follower.number - 1)
    if follower.number > 1 and all(each.id != last.id for each in context.recent):
        with contextlib.suppress(Unavailable):
            reader = Reader(connection.backend, last)
            head = (await reader.read(HEAD_ONLY)).head
            is_theirs = head.customer == customer if head.customer else not head.linked_customers
            if head.ended and is_theirs and is_recent(head, context.recent):
                entries = (await reader.read(LATEST)).entries if head.ended is Status.COMPLETED else []
                ends = [each.record for each in entries if each.record.header.kind is Kind.END]
                context = with_interaction(context, interaction_of(RunRow(last, head), ends[-1] if ends else None))
                missing = [part for part in context.missing if customer or part != "recent"]
                return context.model_copy(update={"missing": missing})
    return context
