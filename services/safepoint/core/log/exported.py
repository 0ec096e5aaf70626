"""A run as one line of an export: a summary and a transcript for any tool, and its whole log for a replay.

People keep these files, so this is a stored format. A release may add fields. Any other change needs a new `v`.
"""

from dataclasses import asdict
from datetime import datetime
from typing import Any, Literal

from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from safepoint.core.chat.messages import messages_in_state
from safepoint.core.conversation.history import History
from safepoint.core.conversation.transcript import ChatMessage, plain
from safepoint.core.errors import BadRecord
from safepoint.core.log.codec import decode, unencrypted
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.head import Head
from safepoint.core.log.records import Name, Record, Status
from safepoint.core.log.usage import Usage
from safepoint.core.log.view import chain_of, view_of
from safepoint.core.names import RunRef
from safepoint.core.policy.withholding import WITHHELD
from safepoint.core.ports import Entry
from safepoint.core.times import to_datetime

VERSION: Literal[1] = 1


class ExportedUsage(BaseModel):
    """What the run's calls of one model used."""

    calls: int
    input_tokens: int
    output_tokens: int
    cached_tokens: int = Field(description="These are among the input tokens.")
    cost: float | None = Field(description="Null if some call had no price.")


class ExportedRun(BaseModel):
    """One line of `safepoint runs export`. It holds the customer's content, unencrypted."""

    model_config = ConfigDict(frozen=True, hide_input_in_errors=True)

    v: Literal[1]
    id: Name
    tenant: Name
    agent: Name | None = Field(None, description="The name of the conversation or the agent.")
    customer: Name | None = None
    status: Status
    outcome: str | None = Field(None, description="How the run ended. Null while it is open.")
    labels: dict[str, str] = {}
    created_at: AwareDatetime
    ended_at: AwareDatetime | None = None
    usage: dict[str, ExportedUsage] = Field({}, description="By model.")
    withheld: bool = Field(
        False,
        description="The run has an open claim, proposal or approval that the exporter has not assessed. "
        "The line then has only what the customer said: no replies, tool calls, facts, result or records.",
    )
    messages: list[ChatMessage] = Field(
        fail_fast=True,
        description="OpenAI chat messages: a conversation's transcript, or the chat that another run kept in its "
        "state. Each call of a tool is followed by its answer.",
    )
    facts: dict[str, Any] = {}
    result: Any = None
    records: list[str] = Field(
        fail_fast=True,
        description="The run's log, in order. Each is the text of a `record.v1`, so that its hashes can be checked. "
        "A replay reads each turn's message, state, calls, results and approvals from these.",
    )


def exported_run(ref: RunRef, head: Head, entries: list[Entry], *, withheld: bool = False) -> ExportedRun:
    """Build the line from all of a run's entries."""
    records = [each.record for each in entries]
    if head.conversation:
        history = History.of(records)
        messages, journal = plain(history.whole_transcript()), history.journal
    else:
        messages, journal = messages_in_state(chain_of(entries)), view_of(entries).journal
    return ExportedRun(
        v=VERSION,
        id=ref.id,
        tenant=ref.tenant,
        agent=head.agent,
        customer=head.customer,
        status=head.status,
        outcome=head.outcome,
        labels=head.labels,
        created_at=to_datetime(head.created_at),
        ended_at=_time(head.ended_at),
        usage={model: _usage(each) for model, each in head.usage.items()},
        withheld=withheld,
        messages=_customers_side(messages) if withheld else messages,
        facts={} if withheld else journal.facts,
        result=None if withheld or head.ended is Status.CANCELED else journal.result,
        records=[] if withheld else [unencrypted(each).decode() for each in records],
    )


def entries_of(line: ExportedRun) -> list[Entry]:
    """Return the log with each record's position. Raises `BadRecord` if one was changed, moved or taken out."""
    cursor = ReadCursor(Head(), 0)
    for number, text in enumerate(line.records, start=1):
        try:
            record = decode(text.encode())
        except BadRecord as error:
            raise BadRecord(f"{error} (record {number} of run {line.id!r})") from None
        cursor.fold(record)
        if cursor.rejected or (record.header.tenant, record.header.run) != (line.tenant, line.id):
            raise BadRecord(f"broken_chain: record {number} of run {line.id!r} cannot follow those before it")
    if not line.withheld and (cursor.head.id is None or cursor.head.status is not line.status):
        raise BadRecord(f"broken_chain: run {line.id!r} lacks its last records")
    return cursor.entries


def records_of(line: ExportedRun) -> list[Record]:
    return [each.record for each in entries_of(line)]


def _usage(usage: Usage) -> ExportedUsage:
    return ExportedUsage.model_validate(asdict(usage) | {"cost": usage.known_cost})


def _time(at: int | None) -> datetime | None:
    return None if at is None else to_datetime(at)


def _customers_side(messages: list[ChatMessage]) -> list[ChatMessage]:
    """Keep what the customer said, and put one mark in the place of whatever came between."""
    shown: list[ChatMessage] = []
    for each in messages:
        if each["role"] == "user":
            shown.append(each)
        elif shown and shown[-1]["role"] == "user":
            shown.append({"role": "assistant", "content": WITHHELD})
    return shown
