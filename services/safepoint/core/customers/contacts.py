"""The contacts topic: CloudEvents that say a customer has got in touch."""

import base64
from typing import Any, Literal

import orjson
from pydantic import AwareDatetime, BaseModel, Field

from safepoint.core.errors import BadRecord
from safepoint.core.log.codec import parse, validate, value_of
from safepoint.core.log.keys import Keyring
from safepoint.core.log.records import Name
from safepoint.core.names import DEFAULT_TENANT, key_of
from safepoint.core.ports import Message

CONTACT_STARTED = "safepoint.contact.started"
# The CloudEvents `source` of a contact that the SDK sends, unless it is given another.
SDK_SOURCE = "/safepoint/sdk"
# Every type that safepoint knows. Only the first does anything.
CONTACT_TYPES = (CONTACT_STARTED, "safepoint.contact.ended")


class Contact(BaseModel):
    """The data of a `safepoint.contact.started` event. `customer` is for a sender that already knows who it is."""

    contact_id: Name
    customer_address: str | None = None
    customer: Name | None = None
    channel: str = "other"
    tenant: Name = DEFAULT_TENANT


class EncryptedContact(BaseModel):
    """What safepoint itself writes in place of a `Contact`, when it has a key."""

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


def contact_data(keys: Keyring, contact: Contact) -> dict[str, Any]:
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
    if event.type == CONTACT_STARTED and (binary or event.data_base64):
        try:
            event.data = orjson.loads(value_of(message) if binary else base64.b64decode(event.data_base64 or ""))
        except ValueError:
            raise BadRecord("invalid_json: the event's data is not JSON") from None
    return event


def read_contact(keys: Keyring, event: CloudEvent) -> Contact:
    if isinstance(event.data, dict) and isinstance(event.data.get("encrypted"), str):
        outer = validate(EncryptedContact, event.data)
        return parse(Contact, keys.decrypt(orjson.dumps(outer.encrypted), "contact", outer.tenant, outer.contact_id))
    return validate(Contact, event.data)
