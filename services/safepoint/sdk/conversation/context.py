"""Reads the context of a conversation's turn."""

import contextlib

from safepoint.core.customers.context import Context, interaction_of
from safepoint.core.errors import Unavailable
from safepoint.core.log.records import Kind
from safepoint.core.ports import LATEST
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection
from safepoint.sdk.conversation.follower import Follower
from safepoint.sdk.customers.context import read_context


async def context_of(connection: Connection, follower: Follower, customer: str | None) -> Context:
    """Return the customer's context, with the conversation's last run in `recent` if that named no customer.

    A last run that did name one is shown only to that customer, as the conversation's id may have passed to another.
    """
    context = await read_context(connection, follower.ref.tenant, customer, follower.ref)
    if follower.number > 1:
        with contextlib.suppress(Unavailable):
            last = await Reader(connection.backend, follower.conversation.run(follower.number - 1)).read(LATEST)
            ends = [each.record for each in last.entries if each.record.header.kind in (Kind.END, Kind.CANCEL)]
            if ends and last.head.customer is None and not last.head.linked_customers:
                recent = sorted([interaction_of(ends[0]), *context.recent], key=lambda each: each.at, reverse=True)
                missing = [part for part in context.missing if customer or part != "recent"]
                return context.model_copy(update={"recent": recent, "missing": missing})
    return context
