"""Contacts, profiles, and the context that an agent starts a call with."""

from datetime import datetime
from typing import Any, Literal

import orjson
from pydantic import AwareDatetime, BaseModel, ConfigDict, Field

from safepoint.core.codec import content_of, parse, validate, value_of
from safepoint.core.errors import BadRecord
from safepoint.core.events import Name, Status
from safepoint.core.journal import Journal
from safepoint.core.names import DEFAULT_TENANT, key_of, to_datetime
from safepoint.core.ports import CustomerRows, Message
from safepoint.core.view import data_of

CONTACT_STARTED = "safepoint.contact.started"


class Contact(BaseModel):
    """The data of a `safepoint.contact.started` event. `customer` is for a sender that already knows who it is."""

    contact_id: Name
    customer_address: str | None = None
    customer: Name | None = None
    channel: str = "other"
    tenant: Name = DEFAULT_TENANT


class CloudEvent(BaseModel):
    specversion: Literal["1.0"]
    id: Name
    source: str = Field(min_length=1)
    type: str = Field(min_length=1)
    time: AwareDatetime | None = None
    data: Any = None


def read_cloud_event(message: Message) -> CloudEvent:
    """In either mode of the CloudEvents Kafka binding."""
    value = value_of(message)
    attributes = {name[3:]: (text or b"").decode() for name, text in message.headers if name.startswith("ce_")}
    if not attributes:
        return parse(CloudEvent, value)
    event = validate(CloudEvent, attributes)
    if event.type == CONTACT_STARTED:
        try:
            event.data = orjson.loads(value)
        except orjson.JSONDecodeError:
            raise BadRecord("invalid_json: the event's data is not JSON") from None
    return event


class Profile(BaseModel):
    """A message on the profiles topic. It replaces the customer's profile."""

    v: Literal[1]
    tenant: Name
    customer: Name
    addresses: list[Name]
    fields: dict[str, Any]


def customer_key(tenant: str, customer: str) -> str:
    return key_of("customer", tenant, customer)


def address_key(tenant: str, address: str) -> str:
    return key_of("address", tenant, address.strip().casefold())


class Session(BaseModel):
    """The customer's latest run that is still open."""

    model_config = ConfigDict(frozen=True)

    id: str
    status: Status
    last_event: str | None
    facts: dict[str, Any]


class Interaction(BaseModel):
    """A run that the customer completed."""

    model_config = ConfigDict(frozen=True)

    id: str
    at: datetime
    summary: str | None
    result: Any


class Context(BaseModel):
    """What is known about the customer. `missing` names the parts that could not be read."""

    model_config = ConfigDict(frozen=True)

    profile: dict[str, Any] | None = None
    recent: list[Interaction] = Field(default_factory=list)
    session: Session | None = None
    staged: bool = False
    missing: list[str] = Field(default_factory=list)


UNKNOWN_CONTEXT_PARTS = ("profile", "recent", "session")


def assemble_context(rows: CustomerRows, *, staged: bool) -> Context:
    recent = [
        Interaction(id=record.header.run, at=to_datetime(record.header.at), **data_of(record)) for record in rows.recent
    ]
    profile = None if rows.profile is None else parse(Profile, rows.profile).fields
    if recent:
        latest = recent[0]
        profile = {**(profile or {}), "last_resolution": latest.summary or latest.result}
    session = None
    if rows.session is not None:
        journal, head = Journal(), rows.session.head
        for entry in rows.session_entries:
            journal.apply(entry.record, content_of(entry.record))
        session = Session(id=rows.session.ref.id, status=head.status, last_event=head.last_event, facts=journal.facts)
    return Context(profile=profile, recent=recent, session=session, staged=staged)
