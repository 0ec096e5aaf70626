"""Erasures that come after the time at which a copy is frozen."""

import pytest

from safepoint.adapters.memory.servers import MemoryServers
from safepoint.admin.recovery.roll_forward import _erase_customers, _Position
from safepoint.core.customers.privacy_events import PrivacyEvent, PrivacyEventKind
from safepoint.core.customers.profiles import customer_key
from safepoint.core.ports import ProfileRow, Topic

KEY, PARTITION = customer_key("default", "c-42"), (Topic.PROFILES, 0)
PLACED, LIFTED, ERASED = PrivacyEventKind.HOLD_PLACED, PrivacyEventKind.HOLD_LIFTED, PrivacyEventKind.ERASED


@pytest.mark.parametrize(
    ("events", "erased"),
    [
        ([(ERASED, 0)], 1),
        ([(PLACED, 0), (ERASED, 0)], 0),  # The hold got in first.
        ([(PLACED, 0), (LIFTED, 1), (ERASED, 2)], 1),
    ],
)
async def test_a_copy_loses_a_profile_only_to_an_erasure_that_the_persister_accepts(events, erased):
    servers = MemoryServers(lambda: 0, partitions=1)
    tables = servers.postgres.tables
    tables.offsets[PARTITION] = ~0
    tables.profiles[KEY] = ProfileRow(KEY, "default", "c-42", [], None, b"{}")
    for at, (kind, seen) in enumerate(events, 1):
        event = PrivacyEvent(mark=kind, v=1, id=f"{at:032x}", customer_key=KEY, tenant="default", at=at, seen=seen)
        servers.kafka.append(Topic.PROFILES, KEY.encode(), event.model_dump_json().encode())
    for _ in range(2):  # A replay may be run again.
        assert await _erase_customers(servers.backend(), _Position(PARTITION, 0, 0, len(events))) == erased
        assert (KEY not in tables.profiles) == bool(erased)
