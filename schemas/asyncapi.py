"""The topics, what is on each, and who reads and writes it."""

from importlib.metadata import version
from typing import Any, NamedTuple

from safepoint.core.customers.contacts import CONTACT_ENDED, CONTACT_STARTED
from safepoint.core.ports import Topic


class Channel(NamedTuple):
    description: str
    messages: tuple[str, ...]
    writers: tuple[str, ...]
    readers: tuple[str, ...]


CHANNELS = {
    Topic.CHECKPOINTS: Channel(
        "The log of record: each run's chain and its answers. It also holds records that the fold rejects.",
        ("record", "skip"),
        ("sdk", "gate", "persister", "hydrator", "operator"),
        ("persister", "tracer"),
    ),
    Topic.STEPS: Channel("Ephemeral checkpoints, of kind `note`.", ("record",), ("sdk",), ("tracer",)),
    Topic.CLAIMS: Channel("Copies of records of kind `claim`.", ("record",), ("sdk",), ("gate",)),
    Topic.HANDOFFS: Channel(
        "What the notifier posts: copies of accepted records of kind `handoff`, and of kind `turn` with `notify`, "
        "references to those that are too large to copy, and notices of reviews.",
        ("record", "reply", "reference", "reviewNotice"),
        ("persister",),
        ("notifier",),
    ),
    Topic.CONTACTS: Channel(
        "Customers getting in touch, and leaving. Any producer may write here. Events of other types are ignored.",
        ("contact", "binaryContact", "binaryContactEnd"),
        ("sdk",),
        ("hydrator",),
    ),
    Topic.PROFILES: Channel(
        "Customers' profiles, erasures and legal holds.",
        ("profile", "mark", "skip"),
        ("sdk", "operator"),
        ("persister",),
    ),
    Topic.DEAD_LETTERS: Channel("What a consumer could not read.", ("deadLetter",), ("consumers",), ()),
    Topic.ACCESS: Channel(
        "Tokens, console sessions and their revocations, and who exported which runs.",
        ("access", "export"),
        ("operator", "console"),
        ("gateway", "console"),
    ),
}

_RUN_KEY = "The hash of the tenant, a NUL and the run's id."
_CUSTOMER_KEY = "The hash of `customer`, the tenant and the customer's id, with NULs between them."


def _binary_headers(event_type: str) -> dict[str, Any]:
    return {
        "type": "object",
        "required": ["ce_specversion", "ce_id", "ce_source", "ce_type"],
        "properties": {
            "ce_specversion": {"const": "1.0"},
            "ce_id": {"type": "string"},
            "ce_source": {"type": "string"},
            "ce_type": {"const": event_type},
            "ce_time": {"type": "string", "format": "date-time"},
        },
    }


def _message(schema: str, key: str, **more: Any) -> dict[str, Any]:
    bindings = {"kafka": {"key": {"type": "string", "description": key}}}
    return {"payload": {"$ref": f"./events/{schema}"}, "bindings": bindings, **more}


MESSAGES = {
    "record": _message("record.v1.json", _RUN_KEY),
    "reply": _message("record.v1.json", "A hash that is the same for all the runs of one conversation."),
    "reference": _message("reference.v1.json", "That of the record, as a handoff or as a reply."),
    "skip": _message("skip.v1.json", "That of the message to skip, or another that leads to its partition."),
    "reviewNotice": _message("review-notice.v1.json", _RUN_KEY),
    "contact": _message("contact.v1.json", "Any.", contentType="application/cloudevents+json"),
    "binaryContact": _message("contact.v1.json#/definitions/Contact", "Any.", headers=_binary_headers(CONTACT_STARTED)),
    "binaryContactEnd": _message(
        "contact.v1.json#/definitions/ContactEnd", "Any.", headers=_binary_headers(CONTACT_ENDED)
    ),
    "profile": _message("profile.v1.json", _CUSTOMER_KEY),
    "mark": _message("mark.v1.json", _CUSTOMER_KEY),
    "deadLetter": _message("dead-letter.v1.json", "TOPIC:PARTITION:OFFSET of the message that was refused."),
    "access": _message("access.v1.json", "`tokens` or `sessions`."),
    "export": _message("export.v1.json", "`exports`."),
}


def asyncapi() -> dict[str, Any]:
    channels, operations = {}, {}
    for topic in Topic:
        channel = CHANNELS[topic]
        channels[topic.value] = {
            "address": f"{{namespace}}.{topic}",
            "description": channel.description,
            "parameters": {"namespace": {"description": "SAFEPOINT_NAMESPACE.", "default": "safepoint"}},
            "messages": {name: {"$ref": f"#/components/messages/{name}"} for name in channel.messages},
        }
        for action, parties in (("send", channel.writers), ("receive", channel.readers)):
            for party in parties:
                operations[f"{party}.{action}.{topic}"] = {"action": action, "channel": {"$ref": f"#/channels/{topic}"}}
    return {
        "asyncapi": "3.0.0",
        "info": {"title": "safepoint", "version": version("safepoint"), "description": "safepoint's Kafka topics."},
        "defaultContentType": "application/json",
        "servers": {"kafka": {"host": "localhost:9092", "protocol": "kafka", "description": "SAFEPOINT_KAFKA."}},
        "channels": channels,
        "operations": operations,
        "components": {"messages": MESSAGES},
    }
