"""Checks this process's keys against its namespace's encryption, on real servers.

The declared mode and key are in Kafka (`kafka/markers.py`), which every write needs anyway. Stored content is the
second source, for a namespace whose processes got a key without a `safepoint migrate`.
"""

import asyncio
import math
from collections.abc import Awaitable, Collection

from safepoint.adapters.kafka.log import KafkaLog
from safepoint.adapters.kafka.markers import Markers, read_declared, read_id_secrets
from safepoint.adapters.postgres.key_rows import KeyRows
from safepoint.common.tasks import Background
from safepoint.core.conversation.id_secret import unwrap_id_secret
from safepoint.core.errors import ConfigError, SafepointError
from safepoint.core.log.encryption import Encryption, Mode, key_label_of_record, write_refusal
from safepoint.core.log.keys import NO_KEYS, Keyring
from safepoint.core.ports import Log, Topic
from safepoint.settings import Settings

# A process that does not encrypt must notice when encryption is turned on. From the first age of its last answer, a
# write starts a refresh in the background. From the second, a write waits for that refresh.
_REFRESH_SECONDS, _EXPIRY_SECONDS = 2.5, 5
# Writes need neither Postgres nor other runs' partitions, so the check stops reading stored content after this long.
_CONTENT_SECONDS = 2
_RECORDS_SAMPLED = 8  # From the end of each partition.


class ServerKeyCheck:
    def __init__(self, settings: Settings, keys: Keyring, log: KafkaLog) -> None:
        self._settings = settings
        self._keys = keys
        self._log = log
        self._markers = Markers(settings.namespace)
        self._tail = LogTail(log)
        self._encryption = Encryption()
        self._allowed = False
        self._id_secret: str | None = None
        self._checked_at = -math.inf
        self._background = Background()
        self._refreshing: asyncio.Task[SafepointError | None] | None = None

    def has_passed(self) -> bool:
        return self._allowed and (bool(self._keys) or self._age_seconds() < _REFRESH_SECONDS)

    async def require(self) -> None:
        if self.has_passed():
            return
        if self._age_seconds() >= _REFRESH_SECONDS:
            if self._refreshing is None or self._refreshing.done():
                self._refreshing = self._background.start(self._refresh())
            # Writers share the refresh, so a writer that is cancelled must not cancel it.
            if self._age_seconds() >= _EXPIRY_SECONDS and (error := await asyncio.shield(self._refreshing)):
                raise error
        if refusal := write_refusal(self._keys, self._encryption):
            raise refusal

    async def id_secret(self) -> str:
        if self._id_secret is None:
            stored = self._markers.id_secrets(await self._log.topics_at_connection())
            if self._keys.labels and not any(each.rpartition(".")[0] in self._keys.labels for each in stored):
                # `migrate` may have run since this process connected. It declares the mode first.
                mode, stored = (await read_declared(self._settings)).mode, await read_id_secrets(self._settings)
                if mode is Mode.ON and not stored:
                    raise ConfigError(
                        "This namespace cannot take conversations yet. Run `safepoint migrate` with its key."
                    )
            self._id_secret = unwrap_id_secret(self._keys, self._settings.namespace, stored)
        return self._id_secret

    def _age_seconds(self) -> float:
        return asyncio.get_running_loop().time() - self._checked_at

    async def _refresh(self) -> SafepointError | None:
        """Read the namespace's encryption again. A failure is returned, as a background task has no caller."""
        try:
            self._encryption = await self._read()
        except SafepointError as error:
            return error
        self._allowed = write_refusal(self._keys, self._encryption) is None
        self._checked_at = asyncio.get_running_loop().time()
        return None

    async def _read(self) -> Encryption:
        """Read as little as decides the matter. For a ring with the declared key, that is nothing."""
        keys, markers = self._keys, self._markers
        names = markers.names(keys.labels)
        declared = markers.read(await self._log.topics_at_connection() & names)
        if keys and declared.labels:
            return declared
        declared = markers.read(await self._log.existing_topics(names))
        decided = {Mode.ON: declared.labels or not keys, Mode.OFF: keys or keys.is_off, None: False}[declared.mode]
        if decided:
            return declared
        # A process that may write skips Postgres: new content shows in the log, and Postgres must not delay writes.
        in_postgres = [] if self._allowed else [_briefly(labels_in_postgres(self._settings))]
        _, *stored = await asyncio.gather(_briefly(self._tail.read()), *in_postgres)
        return Encryption(declared.mode, declared.labels.union(self._tail.labels, *stored))

    async def close(self) -> None:
        await self._background.close()


async def _briefly(reading: Awaitable[Collection[str]]) -> Collection[str]:
    """Return the key labels that `reading` finds, or none if it fails or takes too long."""
    try:
        return await asyncio.wait_for(reading, _CONTENT_SECONDS)
    except (SafepointError, TimeoutError):
        return ()


class LogTail:
    """Finds the keys that encrypt the newest records on `checkpoints`. Each read skips the records already seen."""

    def __init__(self, log: Log) -> None:
        self.labels: set[str] = set()
        self._log = log
        self._ends: dict[int, int] = {}

    async def read(self) -> set[str]:
        for partition, end in (await self._log.ends(Topic.CHECKPOINTS)).items():
            if end > (seen := self._ends.get(partition, 0)):
                first, _ = await self._log.bounds(Topic.CHECKPOINTS, partition)
                page = await self._log.read(Topic.CHECKPOINTS, partition, max(first, seen, end - _RECORDS_SAMPLED))
                self.labels.update(label for each in page.messages if (label := key_label_of_record(each.value)))
                self._ends[partition] = end
        return self.labels


async def labels_in_postgres(settings: Settings) -> list[str]:
    """Return the keys that rows in Postgres may be under. This reads no record, so it is quick."""
    async with KeyRows(settings, NO_KEYS) as rows:
        return sorted(label for label, use in (await rows.uses()).items() if use.cleared_at is None)
