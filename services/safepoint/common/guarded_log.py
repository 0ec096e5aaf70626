"""A log that refuses customers' content from a process that lacks the namespace's key.

All content reaches Postgres and the archive by way of the log, so this is the one place that enforces the rule.
"""

from collections.abc import Sequence
from typing import Any

from safepoint.core.log.encryption import needs_key
from safepoint.core.ports import Log, Topic
from safepoint.core.ports.backend import KeyCheck


class GuardedLog:
    def __init__(self, log: Log, key_check: KeyCheck) -> None:
        self._log = log
        self._key_check = key_check

    def __getattr__(self, name: str) -> Any:
        """Pass reads straight to the log."""
        return getattr(self._log, name)

    async def append(
        self, topic: Topic, key: bytes | None, value: bytes | None, headers: Sequence[tuple[str, bytes | None]] = ()
    ) -> int:
        if not self._key_check.has_passed() and needs_key(topic, value):
            await self._key_check.require()
        return await self._log.append(topic, key, value, headers)

    async def append_all(self, topic: Topic, messages: Sequence[tuple[bytes, bytes]]) -> int:
        if not self._key_check.has_passed() and any(needs_key(topic, value) for _, value in messages):
            await self._key_check.require()
        return await self._log.append_all(topic, messages)

    async def close(self) -> None:
        await self._key_check.close()
        await self._log.close()
