"""Checks this process's keys against its namespace's encryption, on real servers.

The declared mode and key are in Kafka (`kafka/markers.py`), which every write needs anyway. Stored content is the
second source, for a namespace whose processes got a key without a `safepoint migrate`.
"""

import asyncio
import contextlib
import math

from safepoint.adapters.kafka.log import KafkaLog
from safepoint.adapters.kafka.markers import Markers
from safepoint.adapters.postgres.key_rows import KeyRows
from safepoint.common.tasks import Background
from safepoint.core.errors import SafepointError
from safepoint.core.log.encryption import Encryption, Mode, key_label_of_record, write_refusal
from safepoint.core.log.keys import NO_KEYS, Keyring
from safepoint.core.ports import Log, Topic
from safepoint.settings import Settings

# A process that does not encrypt must notice when encryption is turned on. From the first age of its last answer, a
# write starts a new look in the background. From the second, a write waits for that look.
_REFRESH_SECONDS, _EXPIRY_SECONDS = 2.5, 5
# Writes need neither Postgres nor other runs' partitions, so a look at stored content is given up after this long.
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
        self._looked_at = -math.inf
        self._background = Background()
        self._look: asyncio.Task[SafepointError | None] | None = None

    def has_passed(self) -> bool:
        return self._allowed and (bool(self._keys) or self._age_seconds() < _REFRESH_SECONDS)

    async def require(self) -> None:
        if self.has_passed():
            return
        if self._age_seconds() >= _REFRESH_SECONDS:
            if self._look is None or self._look.done():
                self._look = self._background.start(self._look_again())
            # Writers share the look, so one that is cancelled must not cancel it.
            if self._age_seconds() >= _EXPIRY_SECONDS and (error := await asyncio.shield(self._look)):
                raise error
        if refusal := write_refusal(self._keys, self._encryption):
            raise refusal

    def _age_seconds(self) -> float:
        return asyncio.get_running_loop().time() - self._looked_at

    async def _look_again(self) -> SafepointError | None:
        """Return the failure and do not raise it, as a look in the background has no caller."""
        try:
            self._encryption = await self._read()
        except SafepointError as error:
            return error
        self._allowed = write_refusal(self._keys, self._encryption) is None
        self._looked_at = asyncio.get_running_loop().time()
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
        labels = set(declared.labels)
        await asyncio.gather(self._add_from_log(labels), self._add_from_postgres(labels))
        return Encryption(declared.mode, frozenset(labels))

    async def _add_from_log(self, labels: set[str]) -> None:
        with contextlib.suppress(SafepointError, TimeoutError):
            async with asyncio.timeout(_CONTENT_SECONDS):
                await self._tail.read()
        labels |= self._tail.labels

    async def _add_from_postgres(self, labels: set[str]) -> None:
        """A process that may write skips this: new content shows in the log, and Postgres must not delay its writes."""
        if not self._allowed:
            with contextlib.suppress(SafepointError, TimeoutError):
                async with asyncio.timeout(_CONTENT_SECONDS):
                    labels.update(await labels_in_postgres(self._settings))

    async def close(self) -> None:
        await self._background.close()


class LogTail:
    """The keys that the newest records on `checkpoints` are under. Each read skips what an earlier one has seen."""

    def __init__(self, log: Log) -> None:
        self.labels: set[str] = set()
        self._log = log
        self._ends: dict[int, int] = {}

    async def read(self) -> None:
        for partition, end in (await self._log.ends(Topic.CHECKPOINTS)).items():
            if end > (seen := self._ends.get(partition, 0)):
                first, _ = await self._log.bounds(Topic.CHECKPOINTS, partition)
                page = await self._log.read(Topic.CHECKPOINTS, partition, max(first, seen, end - _RECORDS_SAMPLED))
                self.labels.update(label for each in page.messages if (label := key_label_of_record(each.value)))
                self._ends[partition] = end


async def labels_in_postgres(settings: Settings) -> list[str]:
    rows = KeyRows(settings, NO_KEYS)
    try:
        return await rows.labels_in_use()
    finally:
        await rows.close()
