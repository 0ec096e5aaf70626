"""Builds the backend on real servers. Adapters connect on first use, so a server that is down fails only its calls."""

import time

from safepoint.adapters.archive import open_archive
from safepoint.adapters.kafka.log import KafkaLog
from safepoint.adapters.key_check import ServerKeyCheck
from safepoint.adapters.postgres.store import PostgresStore
from safepoint.adapters.redis.hot import RedisHotTier
from safepoint.common.guarded_log import GuardedLog
from safepoint.common.keyring import load_keyring
from safepoint.core.ports import Backend
from safepoint.installation import require_extra
from safepoint.settings import Settings


def system_clock() -> int:
    return time.time_ns() // 1000


def server_backend(settings: Settings) -> Backend:
    if settings.archive_url:  # Checked now, or an erasure would stop halfway.
        require_extra("archive", "obstore", "SAFEPOINT_ARCHIVE_URL")
    keys = load_keyring(settings)
    log = KafkaLog(settings)
    key_check = ServerKeyCheck(settings, keys, log)
    return Backend(
        settings.namespace,
        GuardedLog(log, key_check),
        RedisHotTier(settings),
        PostgresStore(settings, keys),
        system_clock,
        settings.timeout_seconds,
        keys,
        open_archive(settings),
        key_check,
    )
