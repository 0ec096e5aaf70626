"""Queues a run for the workers."""

from safepoint.common.new_records import new_record
from safepoint.core.engine.opening import other_customer
from safepoint.core.errors import RunExists
from safepoint.core.log.record_types import Submitted
from safepoint.core.log.view import view_of
from safepoint.core.names import RunRef
from safepoint.core.ports import HEAD_ONLY, LATEST, Topic
from safepoint.core.state.values import Json, fingerprint
from safepoint.sdk.chain.external import submit
from safepoint.sdk.chain.opening import remember_id
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection


async def start_run(
    connection: Connection,
    ref: RunRef,
    agent: str,
    input: Json,
    *,
    customer: str | None,
    labels: dict[str, str] | None,
    id_is_generated: bool,
) -> None:
    """Write the run's first record, or check that the run which exists is the one asked for."""
    backend, reader = connection.backend, Reader(connection.backend, ref)
    cursor = None if id_is_generated else await reader.read_unless_unused(HEAD_ONLY)
    after = cursor.head.after if cursor else None
    submitted = Submitted(agent=agent, customer=customer, after=after, labels=labels, input=input)
    record = new_record(backend, ref, submitted)
    remember_id(backend, connection.background, ref)
    if cursor is None:  # The fold accepts only one first record, so a repeat is harmless.
        await backend.log.append(Topic.CHECKPOINTS, ref.key.encode(), record.raw)
    elif await submit(connection, ref, cursor, record):
        if cursor.head.agent != agent or cursor.head.fork:
            raise RunExists(f"Run {ref.id!r} exists already, and is not a run of the agent {agent!r}.")
        if customer and cursor.head.customer not in (None, customer):
            raise other_customer(ref)
        if fingerprint(view_of((await reader.existing(LATEST)).entries).journal.input) != fingerprint(input):
            raise RunExists(
                f"Run {ref.id!r} was started with another input, so this one would be lost. "
                "Start it under another id, or send it to the run with `sp.signal`."
            )
