from datetime import UTC, datetime, timedelta

import pytest

from safepoint import RunErased
from safepoint.common.new_records import new_record
from safepoint.core.log.record_types import Saved
from safepoint.core.names import RunRef
from safepoint.core.ports import Topic
from tests.privacy.common import CARD, PHONE, redis_holding, serve, tables_holding
from tests.support.pipeline import cli
from tests.support.stores import count_rows, sql

TABLES = ("runs", "records", "rejected", "reviews", "claims", "profiles", "addresses")


async def test_the_command_asks_erases_and_survives_a_restore(settings, sp, pipeline, tmp_path):
    connection, ref = sp._connected(), RunRef("default", "mira-open")
    await serve(sp, "mira")
    fenced_out = new_record(connection.backend, ref, Saved(event="late", data=CARD), parent="0" * 32)
    await connection.backend.log.append(Topic.CHECKPOINTS, ref.key.encode(), fenced_out.raw)
    await connection.require_persisted(Topic.CHECKPOINTS, None, 60)
    await sp.contacts.send("call", address=PHONE)
    assert (await sp.contacts.context("call", wait=60)).staged
    assert all([await count_rows(settings, table) for table in TABLES])

    (answer := tmp_path / "answer").write_text("no\n")
    with answer.open() as stdin:
        asked = await cli(settings, "erase", "--customer", "mira", stdin=stdin)
    assert (asked.status, await count_rows(settings, "runs")) == (1, 3)
    assert "2 runs, 1 fork, 1 profile and 0 dead letters" in asked.err

    receipt = (await cli(settings, "erase", "--customer", "mira", "--yes", "--json")).json()
    # The dead-letter topic's 30 days, and a day for its last segment to close.
    kept = datetime.fromisoformat(receipt["kafka_expires_by"]) - datetime.now(UTC)
    assert timedelta(days=31) < kept < timedelta(days=31, hours=1)
    for _ in ("as erased", "as rebuilt from the log"):
        await connection.require_persisted(Topic.CHECKPOINTS, None, 60)
        await connection.require_persisted(Topic.PROFILES, None, 60)
        assert [await count_rows(settings, table) for table in TABLES] == [0] * len(TABLES)
        assert await tables_holding(settings, "mira") == await redis_holding(settings, "mira") == set()
        assert await redis_holding(settings, CARD) == set()
        assert {row[0] for row in await sql(settings, "SELECT receipt FROM removals")} == {receipt["id"]}
        with pytest.raises(RunErased):
            await sp.state("mira-open")
        await sql(
            settings, "WITH a AS (DELETE FROM removals), b AS (DELETE FROM marks) UPDATE offsets SET next_offset = 0"
        )
