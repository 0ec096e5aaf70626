import contextlib
import csv
import io
import json

import pytest

from safepoint import BadRecord, InvalidArgument, RunNotFound
from safepoint.adapters.postgres.rows import pack, unpack
from safepoint.admin import audit
from safepoint.admin.audit import Selection, audit_trail
from safepoint.common.new_records import new_record
from safepoint.core.log.record_types import Signalled
from safepoint.core.names import RunRef
from safepoint.core.periods import period
from safepoint.core.ports import Topic
from tests.privacy.common import CARD, key, serve, with_keys
from tests.support.pipeline import cli, client, consumers
from tests.support.stores import sql

FORMULA = '=HYPERLINK("x")'


async def test_the_trail_says_who_did_what_and_outlives_an_erasure(settings, sp, pipeline, monkeypatch):
    monkeypatch.setattr(audit, "_PAGE_ROWS", 2)

    async def trail(tenant="default", **wanted):
        return [each async for each in audit_trail(sp._connected(), settings, Selection(tenant, **wanted))]

    await serve(sp, "mira")
    await sp._connected().require_persisted(Topic.CHECKPOINTS, None, 60)
    review = next(each for each in await sp.reviews.list() if each.kind == "proposal")
    await sp.reviews.assess(review.id, CARD, reviewer=FORMULA)
    await sp.reviews.decide(review.id, "approve", reviewer=FORMULA)
    await sp.settle("mira-open", "freeze", "applied", None, actor="ops")
    await sp.fork("mira-done", new_id="study", actor="analyst")
    middle = sp._connected().backend.now()
    async with sp.run("other", customer="noor"):
        pass

    everything = await trail()
    assert {(each.event, each.role, each.actor) for each in everything} >= {
        ("account_verified", "agent", None),
        ("claim_judged", "gate", None),
        ("review_assessed", "reviewer", FORMULA),
        ("effect_settled", "client", "ops"),
        ("run_forked", "client", "analyst"),
    }
    assert [each.actor for each in everything if each.outcome == "approved"] == [FORMULA]
    assert [each.id for each in await trail(run="mira-open")] == [
        each.id for each in await sp.history("mira-open", everything=True)
    ]
    assert await trail(customer="mira") == await trail(until=middle) == [e for e in everything if e.run != "other"]
    assert {each.run for each in await trail(since=middle)} == {"other"}
    assert await trail("another") == []
    with pytest.raises(RunNotFound):
        await trail(run="misspelt")

    lines, table = await cli(settings, "audit"), await cli(settings, "audit", "--format", "CSV")
    rows = list(csv.DictReader(io.StringIO(table.out)))
    assert [json.loads(line)["id"] for line in lines.out.splitlines()] == [row["id"] for row in rows]
    assert (len(rows), CARD in lines.out + table.out) == (len(everything), False)
    assert {row["actor"] for row in rows if row["role"] == "reviewer"} == {f"'{FORMULA}"}

    receipt = await sp.erase("mira", actor="dpo")
    left = await trail(customer="mira")
    assert [each.event for each in left] == ["run_erased"] * 4 + ["customer_erased"]
    assert {(each.actor, each.receipt) for each in left} == {("dpo", receipt.id)}
    assert [each.event for each in await trail(run="mira-open")] == ["run_erased"]
    assert "mira" not in repr(await trail())


def test_a_day_is_whole_and_an_unclear_date_is_refused():
    (_, end_of_day), (midnight, _) = period(None, "2026-03-31", 0), period("2026-04-01", None, 0)
    assert end_of_day == midnight == period(None, "2026-04-01 02:00+02:00", 0)[1]
    with pytest.raises(InvalidArgument, match="such as 2026-03-31"):
        period("03/04/2026", None, 0)


async def test_verify_finds_a_changed_swapped_or_missing_record_of_an_encrypted_run(settings):
    async with consumers(settings, "persister"), client(with_keys(settings, key("a")), lease_seconds=30) as sp:
        backend = sp._connected().backend
        async with sp.run("case") as run:
            run.state["card"] = CARD
        await sp.signal("case", "upload", 1)
        await sp._connected().require_persisted(Topic.CHECKPOINTS, None, 60)

        @contextlib.asynccontextmanager
        async def replaced(kind, change):
            ((body,),) = await sql(settings, "SELECT body FROM records WHERE kind = $1", kind)
            await sql(
                settings, "UPDATE records SET body = $2 WHERE kind = $1", kind, pack(change(unpack(body, backend.keys)))
            )
            yield
            await sql(settings, "UPDATE records SET body = $2 WHERE kind = $1", kind, body)

        def flip(record):
            record.raw = record.raw[:-20] + (b"B" if record.raw[-20:-19] == b"A" else b"A") + record.raw[-19:]
            return record

        def forge(_):
            return new_record(backend, RunRef("default", "case"), Signalled(signal="upload", id="a", value=1))

        for kind, change, cause in (("checkpoint", flip, "wrong_tag"), ("signal", forge, "broken_chain")):
            assert await sp.verify("case") == 3
            async with replaced(kind, change):
                with pytest.raises(BadRecord, match=cause):
                    await sp.verify("case")
        await sql(settings, "DELETE FROM records WHERE kind = 'signal'")
        with pytest.raises(BadRecord, match="broken_chain"):
            await sp.verify("case")
