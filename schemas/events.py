"""The JSON Schema of each message, in draft 7: AsyncAPI builds on that one, and most code generators read it."""

# The models here narrow fields that the product leaves loose, for speed.
# mypy: disable-error-code="assignment"

from types import NoneType
from typing import Annotated, Any, Literal, get_args

from pydantic import BaseModel, Field, StringConstraints
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue, models_json_schema
from pydantic_core import core_schema

from safepoint.core.access.events import AccessEvent
from safepoint.core.access.exports import ExportEvent
from safepoint.core.customers import contacts, privacy_events, profiles
from safepoint.core.log import dead_letters, notices, references, skips
from safepoint.core.log import records as events
from safepoint.core.log.exported import ExportedRun
from safepoint.core.log.journal import Journal
from safepoint.core.log.keys import KEY_ID_PATTERN
from safepoint.core.log.records import Hash, Header, Kind
from schemas.record_data import RECORD_DATA

Encrypted = Annotated[
    str,
    StringConstraints(pattern=rf"^{KEY_ID_PATTERN}\.[0-9a-f]{{8}}\.[A-Za-z0-9+/]+=*$"),
    Field(description="Encrypted. It decrypts to the object that would otherwise stand here."),
]


class Operation(BaseModel):
    """Of JSON Patch (RFC 6902), or `append`, which extends the string at `path`."""

    op: Literal["add", "remove", "replace", "move", "append"]
    path: str
    source: str | None = Field(None, alias="from")
    value: Any = None


class Snapshot(events.Snapshot):
    journal: Journal = Field(description="As it stood before this record.")


class Content(events.Content):
    patch: list[Operation] | None = Field(None, description="From the parent's state to this record's.")
    snapshot: Snapshot | None = Field(None, description="In place of a patch.")


class Record(Header):
    """One record of a run. Its `kind` decides the shape of `content.data`."""

    id: Hash = Field(description="Of the header's bytes.")
    content: Content | Encrypted


class ContactEvent(contacts.CloudEvent):
    """A CloudEvent, in structured mode. In binary mode, `data` is the value and the rest are `ce_` headers."""

    type: str = Field(json_schema_extra={"enum": [*contacts.CONTACT_TYPES]})
    data: contacts.EncryptedContact | contacts.Contact | contacts.ContactEnd | None = None


class Profile(profiles.Profile):
    """Replaces a customer's profile."""

    content: profiles.ProfileContent | Encrypted


class _Draft7(GenerateJsonSchema):
    def tuple_schema(self, schema: core_schema.TupleSchema) -> JsonSchemaValue:
        made = super().tuple_schema(schema)
        return {"items" if name == "prefixItems" else name: value for name, value in made.items()}

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False  # Code generators make a type of everything that has a title.


def _schema(model: type[BaseModel], *also: type[BaseModel]) -> JsonSchemaValue:
    _, made = models_json_schema(
        [(each, "validation") for each in (model, *also)],
        ref_template="#/definitions/{model}",
        schema_generator=_Draft7,
    )
    definitions = made["$defs"]
    for definition in definitions.values():
        definition.pop("additionalProperties", None)  # A release may add fields without a new version.
    root = definitions.pop(model.__name__)
    return {"$schema": "http://json-schema.org/draft-07/schema#", **root, "definitions": definitions}


def _record_schema() -> JsonSchemaValue:
    shapes = {kind: get_args(RECORD_DATA[kind]) or (RECORD_DATA[kind] or NoneType,) for kind in Kind}
    models = {kind: [each for each in shape if each is not NoneType] for kind, shape in shapes.items()}
    schema = _schema(Record, *(model for each in models.values() for model in each))
    schema["allOf"] = []
    for kind, shape in shapes.items():
        options = [{"$ref": f"#/definitions/{model.__name__}"} for model in models[kind]] or [{"type": "null"}]
        data = options[0] if len(options) == 1 else {"anyOf": options}
        content = {"properties": {"data": data}} | ({} if NoneType in shape else {"required": ["data"]})
        schema["allOf"].append(
            {"if": {"properties": {"kind": {"const": kind.value}}}, "then": {"properties": {"content": content}}}
        )
    return schema


def exported_run_schema() -> JsonSchemaValue:
    return _schema(ExportedRun)


def event_schemas() -> dict[str, JsonSchemaValue]:
    return {
        "record.v1": _record_schema(),
        "review-notice.v1": _schema(notices.ReviewNotice),
        "reference.v1": _schema(references.Reference),
        "skip.v1": _schema(skips.Skip),
        "contact.v1": _schema(ContactEvent, contacts.Contact),
        "profile.v1": _schema(Profile),
        "mark.v1": _schema(privacy_events.PrivacyEvent),
        "dead-letter.v1": _schema(dead_letters.DeadLetter),
        "access.v1": _schema(AccessEvent),
        "export.v1": _schema(ExportEvent),
    }
