"""Creates what a namespace needs. Safe to run again, and from several processes at once."""

import logging

from safepoint.adapters.kafka.common import topic_name
from safepoint.adapters.kafka.creation import Warn, create_topics
from safepoint.adapters.kafka.log import KafkaLog
from safepoint.adapters.kafka.markers import declare, read_declared
from safepoint.adapters.kafka.partition_counts import recorded_counts
from safepoint.adapters.kafka.topics import list_topics
from safepoint.adapters.key_check import LogTail, labels_in_postgres
from safepoint.adapters.postgres.database import Database, lacks_tables
from safepoint.adapters.postgres.schema import migrate_schema
from safepoint.admin.access import revoke_all
from safepoint.admin.id_secret import store_id_secret
from safepoint.common.keyring import load_keyring
from safepoint.core.errors import ConfigError, Unavailable
from safepoint.core.log.encryption import Encryption, Mode, write_refusal
from safepoint.core.ports import Topic
from safepoint.settings import Settings

_logger = logging.getLogger("safepoint")


async def migrate(
    settings: Settings, *, partitions: int = 12, sync: bool = True, warn: Warn = _logger.warning
) -> list[str]:
    """Migrate the namespace, and return what was created. `partitions` applies only to a new namespace.

    With `sync`, a topic that one replica may acknowledge is set to sync each write to disk. `warn` is told of each
    setting that Kafka refused, and what follows.
    """
    # A new namespace declares its encryption before anything can be written. An older one's log is read to find its
    # keys, which takes this release's topics.
    existing = await list_topics(settings)
    has_log = topic_name(settings, Topic.CHECKPOINTS) in existing
    markers = [] if has_log else await declare_encryption(settings)
    topics, counts = await create_topics(settings, partitions, await _stored_counts(settings), sync=sync, warn=warn)
    if Topic.ACCESS in recorded_counts(settings, existing) and topic_name(settings, Topic.ACCESS) not in existing:
        await _revoke_all(settings)
        warn(
            "The topic `access` was gone, with its revocations, so every token and session is revoked. Issue new ones."
        )
    if has_log:
        markers = await declare_encryption(settings)
    migrations = await migrate_schema(settings, counts)
    markers += await store_id_secret(settings)
    return [*topics, *(f"topic {name}" for name in markers), *(f"migration {name}" for name in migrations)]


async def _revoke_all(settings: Settings) -> None:
    log = KafkaLog(settings)
    try:
        await revoke_all(log, None)
    finally:
        await log.close()


async def _stored_counts(settings: Settings) -> dict[Topic, int]:
    """Return the partition counts that the namespace's tables were made for. There are none without tables."""
    try:
        async with Database(settings) as database:
            return {Topic(topic): count for topic, count in await database.fetch("partition_counts")}
    except Unavailable as error:
        if not lacks_tables(error):
            raise
        return {}


async def declare_encryption(settings: Settings) -> list[str]:
    """Declare the namespace encrypted if the settings have a key, or its content has. Returns the new topics.

    Raises `KeyMissing` for a key that is not the namespace's, and `ConfigError` for a new namespace with no choice.
    """
    keys = load_keyring(settings)
    declared = await read_declared(settings)
    if keys.is_off or (declared.mode and not keys):
        return []
    stored = await _stored_labels(settings)
    if keys.label:
        if refusal := write_refusal(keys, Encryption(declared.mode, declared.labels | (stored or set()))):
            raise refusal
        return await declare(settings, Mode.ON, [keys.label])
    if stored is None:
        raise ConfigError(
            f"The namespace {settings.namespace} is new, and needs an encryption key. Make one with `safepoint keys "
            "new`, keep it, and put it in SAFEPOINT_ENCRYPTION_KEYS. To store customers' content in the clear, set "
            "SAFEPOINT_ENCRYPTION_KEYS=off."
        )
    return await declare(settings, Mode.ON, stored) if stored else []


async def _stored_labels(settings: Settings) -> set[str] | None:
    """Return the keys that stored content is under. None for a new namespace, which has no tables and no records."""
    try:
        labels: set[str] | None = set(await labels_in_postgres(settings))
    except Unavailable as error:
        if not lacks_tables(error):
            raise
        labels = None
    log = KafkaLog(settings)
    try:
        if not any((await log.ends(Topic.CHECKPOINTS)).values()):
            return labels
        return await LogTail(log).read() | (labels or set())
    except ConfigError:  # Topics are missing.
        return labels
    finally:
        await log.close()
