"""The contacts topic: CloudEvents that say a customer has got in touch, or has left."""

import base64
from typing import Annotated, Any, Literal, TypeVar

import orjson
from pydantic import AwareDatetime, BaseModel, Field, StringConstraints

from safepoint.core.errors import BadRecord
from safepoint.core.log.codec import parse, validate, value_of
from safepoint.core.log.keys import Keyring
from safepoint.core.log.records import Name
from safepoint.core.names import DEFAULT_TENANT, key_of
from safepoint.core.ports import Message

CONTACT_STARTED = "safepoint.contact.started"
CONTACT_ENDED = "safepoint.contact.ended"
# The CloudEvents `source` of a contact that the SDK sends, unless it is given another.
SDK_SOURCE = "/safepoint/sdk"
CONTACT_TYPES = (CONTACT_STARTED, CONTACT_ENDED)

ConversationName = Annotated[str, StringConstraints(pattern=r"^[A-Za-z0-9_.-]{1,64}$")]
Data = TypeVar("Data", bound=BaseModel)


class Contact(BaseModel):
    """The data of a `safepoint.contact.started` event. `customer` is for a sender that already knows who it is."""

    contact_id: Name
    customer_address: str | None = None
    customer: Name | None = None
    channel: str = "other"
    tenant: Name = DEFAULT_TENANT


class ContactEnd(BaseModel):
    """The data of a `safepoint.contact.ended` event. It does nothing unless it has a `conversation`."""

    contact_id: Name
    conversation: ConversationName | None = Field(None, description="The name of the conversation that it ends.")
    conversation_id: Name | None = Field(None, description="That conversation's id, if it is not the contact's.")
    tenant: Name = DEFAULT_TENANT


class EncryptedContact(BaseModel):
    """What safepoint itself writes in place of a `Contact` or a `ContactEnd`, when it has a key."""

    contact_id: Name
    tenant: Name
    encrypted: str


class CloudEvent(BaseModel):
    specversion: Literal["1.0"]
    id: Name
    source: str = Field(min_length=1)
    type: str = Field(min_length=1)
    time: AwareDatetime | None = None
    data: Any = None
    data_base64: str | None = None


def contact_key(tenant: str, contact_id: str) -> str:
    return key_of("contact", tenant, contact_id)


def contact_data(keys: Keyring, contact: Contact | ContactEnd) -> dict[str, Any]:
    """Return an event's `data` for orjson, encrypted if there is a key."""
    if not keys:
        return dict(contact)
    encrypted = keys.encrypt(orjson.dumps(dict(contact)), "contact", contact.tenant, contact.contact_id)
    return {"contact_id": contact.contact_id, "tenant": contact.tenant, "encrypted": orjson.Fragment(encrypted)}


def read_cloud_event(message: Message) -> CloudEvent:
    """Parse an event in either mode of the CloudEvents Kafka binding. Only a contact's data is decoded."""
    headers = {name: (text or b"").decode(errors="replace") for name, text in message.headers}
    attributes = {name.removeprefix("ce_"): text for name, text in headers.items() if name.startswith("ce_")}
    binary = bool(attributes) and not headers.get("content-type", "").lower().startswith("application/cloudevents")
    event = validate(CloudEvent, attributes) if binary else parse(CloudEvent, value_of(message))
    has_data = event.type == CONTACT_STARTED or (event.type == CONTACT_ENDED and message.value)
    if has_data and (binary or event.data_base64):
        try:
            event.data = orjson.loads(value_of(message) if binary else base64.b64decode(event.data_base64 or ""))
        except ValueError:
            raise BadRecord("invalid_json: the event's data is not JSON") from None
    return event


def may_be_an_end(message: Message) -> bool:
    """Whether a message may be a `safepoint.contact.ended` event, without the cost of parsing it."""
    parts = (message.value, *(text for _, text in message.headers))
    return any(CONTACT_ENDED.encode() in (part or b"") for part in parts)


def read_contact(keys: Keyring, event: CloudEvent) -> Contact:
    return _read_data(Contact, keys, event)


def read_contact_end(keys: Keyring, event: CloudEvent) -> ContactEnd | None:
    """Return the data of an end that names a conversation, or else None."""
    if not (isinstance(event.data, dict) and (event.data.get("conversation") or event.data.get("encrypted"))):
        return None
    return _read_data(ContactEnd, keys, event)


def _read_data(model: type[Data], keys: Keyring, event: CloudEvent) -> Data:
    if isinstance(event.data, dict) and isinstance(event.data.get("encrypted"), str):
        outer = validate(EncryptedContact, event.data)
        return parse(model, keys.decrypt(orjson.dumps(outer.encrypted), "contact", outer.tenant, outer.contact_id))
    return validate(model, event.data)
