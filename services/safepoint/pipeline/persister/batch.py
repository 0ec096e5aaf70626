"""Folds one batch into the changes that store it. It writes nothing, so recovery can use it on a restored copy too."""

from collections.abc import Mapping, Sequence

from safepoint.core.customers.privacy_events import PRIVACY_EVENT_PREFIX, ErasureStatus, PrivacyEvent
from safepoint.core.customers.profiles import Profile, customer_key
from safepoint.core.errors import BadRecord
from safepoint.core.log.codec import asks_for_an_upgrade, is_from_a_later_release, parse, read_record, value_of
from safepoint.core.log.head import Head
from safepoint.core.log.records import Record
from safepoint.core.log.skips import Skipped, Skips
from safepoint.core.ports import Changes, Message, Store, Topic
from safepoint.pipeline.persister.batch_metrics import BatchMetrics
from safepoint.pipeline.persister.projection import KnownCustomers, add_privacy_event, add_profile, add_record
from safepoint.pipeline.runtime.handler import Unusable

Item = Record | Profile | PrivacyEvent | Skipped
Parsed = Sequence[tuple[Message, Item]]


def read_item(message: Message, skips: Skips | None = None) -> Item:
    """Parse a message. A later release's must wait, not be set aside: a run that lacked it could repeat its effects."""
    if skips and (skip := skips.of(message)):
        return Skipped(skip, message)
    try:
        if message.topic is not Topic.PROFILES:
            return read_record(message)
        value = value_of(message)
        return parse(PrivacyEvent, value) if value.startswith(PRIVACY_EVENT_PREFIX) else parse(Profile, value)
    except BadRecord as refusal:
        if not _is_too_new(message, refusal):
            raise
    raise Unusable(
        f"The record {message.topic}:{message.partition}:{message.offset} is from a later release. "
        "Upgrade safepoint here. Nothing is lost: it waits in Kafka, with those behind it."
    )


def _is_too_new(message: Message, refusal: BadRecord) -> bool:
    value = message.value or b""
    if message.topic is Topic.PROFILES:  # A profile can be retried later. A hold or an erasure must keep its place.
        return value.startswith(PRIVACY_EVENT_PREFIX) and asks_for_an_upgrade(refusal)
    return is_from_a_later_release(value, refusal)


def run_key(message: Message) -> str:
    return (message.key or b"").decode()


def newly_named(parsed: Parsed, heads: Mapping[str, Head]) -> set[str]:
    """Return the keys of the customers whom the batch gives a profile, a privacy event or a run."""
    keys = set()
    for message, item in parsed:
        if isinstance(item, Profile):
            keys.add(customer_key(item.tenant, item.customer))
        elif isinstance(item, PrivacyEvent):
            keys.add(item.customer_key)
        elif isinstance(item, Record):
            header, known = item.header, heads.get(run_key(message))
            keys.update(header.linked_customers or ())
            if header.customer and (known is None or known.customer != header.customer):
                keys.add(customer_key(header.tenant, header.customer))
    return keys


def run_keys(parsed: Parsed) -> list[str]:
    return list({run_key(message) for message, item in parsed if isinstance(item, Record)})


async def fold_batch(
    store: Store, parsed: Parsed, heads: dict[str, Head], changes: Changes, counts: BatchMetrics | None = None
) -> dict[str, ErasureStatus]:
    """Add each item to `changes`. Returns the erasure status of each customer whom the batch names."""
    named = list(newly_named(parsed, heads))
    profiled = list({customer_key(item.tenant, item.customer) for _, item in parsed if isinstance(item, Profile)})
    customers = KnownCustomers(
        await store.erasure_statuses(named) if named else {}, await store.profile_versions(profiled) if profiled else {}
    )
    for message, item in parsed:
        if not isinstance(item, (PrivacyEvent, Skipped)) and (key_label := item.key_label):
            changes.key_uses[key_label, (message.topic, message.partition)] = message.at
        if isinstance(item, Record):
            key = run_key(message)
            if counts:
                counts.add(changes.runs[key].head if key in changes.runs else heads.get(key), item.header)
            add_record(changes, heads, key, item)
        elif isinstance(item, Profile):
            add_profile(changes, customers, item, value_of(message))
        elif isinstance(item, PrivacyEvent):
            add_privacy_event(changes, customers, item)
        else:
            changes.skipped.append(item)
    return customers.statuses
