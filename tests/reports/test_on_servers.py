import json
import re
import secrets
from pathlib import Path

import asyncpg
import pytest

from safepoint.adapters.postgres.database import sql as query_text
from safepoint.adapters.postgres.store import PostgresStore
from safepoint.core.log.records import Kind
from safepoint.core.ports import Changes, Message, Topic
from safepoint.pipeline.persister.batch import read_item
from safepoint.pipeline.persister.projection import add_record
from safepoint.pipeline.persister.recounting import recount_before_archiving
from tests.contract.test_store import Filler, key
from tests.conversations.desk import decide
from tests.support.desk import Desk
from tests.support.pipeline import consumers
from tests.support.stores import sql
from tests.support.waiting import until
from tests.workers.hosting import command

GUIDE = (Path(__file__).parents[2] / "docs/guides/reports.md").read_text()
VIEWS = ("report_runs", "report_tools", "report_usage", "report_waits")
SECRET = "4929123456789012"


async def read_as_bi(settings):
    """Return the views' rows, read with the rights that the guide grants. The role is rolled back."""
    role, grants = f"bi_{secrets.token_hex(4)}", re.search(r"```sql\n(.*?)```", GUIDE, re.DOTALL)[1]
    grants = grants.replace("safepoint", f'"{settings.namespace}"').replace("TO bi", f"TO {role}")
    postgres = await asyncpg.connect(settings.postgres_url, server_settings={"search_path": settings.namespace})
    try:
        await postgres.execute(f"BEGIN; CREATE ROLE {role}; {grants} SET LOCAL ROLE {role}")
        rows = {view: list(map(dict, await postgres.fetch(f"SELECT * FROM {view}"))) for view in VIEWS}
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await postgres.fetch("SELECT * FROM runs")
        return rows
    finally:
        await postgres.close()


async def test_the_command_the_views_and_a_recount_agree(sp, settings):
    async def out(*arguments):
        return (await command(settings, *arguments)).out

    async def total():
        return (await sp.report()).total

    async def has_paid():
        return (await total()).turns == 3

    async def is_counted():
        return not (await total()).uncounted

    desk = Desk(sp)
    async with consumers(settings, "persister"):
        await desk.say(SECRET, customer=f"c-{SECRET}", labels={"prompt": "v1"})
        chat = (await desk.say({"refund": 500})).run
        await until(sp.reviews.list)
        await decide(sp)
        await until(has_paid)
        async with sp.run("case", customer=f"c-{SECRET}", labels={"prompt": "[bold]v2\x1b[2J"}) as run:
            run.usage(model="m", input_tokens=100, output_tokens=7, cost=0.5)
            run.usage(model="m", input_tokens=1)
            await run.finish(outcome="resolved")
        before = await total()

        text = await out("report", "--by", "prompt", "--every", "day")
        assert "[bold]v2\\x1b[2J" in text and "\x1b" not in text and "at least 0.5000" in text
        assert re.search(r"No person involved: .* No clear difference", text)
        groups = json.loads(await out("report", "--since", "1h", "--json"))["groups"]
        assert groups == [{"group": "all"} | before.model_dump(mode="json")]
        listed = json.loads(await out("runs", "list", "--no-forks", "--having", "approval", "--tool=refund", "--json"))
        assert [each["id"] for each in listed] == [chat]
        assert (await out("report", "--tenant", "other")).startswith("No runs began")

    views = await read_as_bi(settings)
    assert SECRET not in str(views)
    assert {name for rows in views.values() for name in rows[0] if f"`{name}`" not in GUIDE} == set()
    runs = {each["run"]: each for each in views["report_runs"]}
    assert [runs[chat][name] for name in ("turns", "approved", "no_person", "outcome")] == [3, 1, False, None]
    assert [runs["case"][name] for name in ("turns", "repeat_contact", "came_back")] == [0, True, None]
    assert [(each["tool"], each["calls"]) for each in views["report_tools"]] == [("refund", 1)]
    assert [(each["input_tokens"], each["cost"], each["unpriced_calls"]) for each in views["report_usage"]] == [
        (101, 0.5, 1)
    ]
    waits = sorted((each["kind"], each["seconds"]) for each in views["report_waits"])
    assert [each[1] for each in waits] == [
        before.approvals.wait_seconds.median,
        before.reply_seconds.median,
        before.reply_seconds.p99,
    ]

    # An earlier release's persister writes a head and knows nothing of the tally.
    await sql(settings, "UPDATE runs SET head = head || ' '::bytea")
    assert "An earlier release stored 2 of these runs" in await out("report")
    assert [each["turns"] for each in await sql(settings, "SELECT turns FROM report_runs")] == [None, None]
    async with consumers(settings, "persister"):
        await until(is_counted)
    assert await total() == before


async def test_an_uncounted_run_is_counted_before_its_records_go_to_the_archive(settings):
    async with PostgresStore(settings) as store:
        fill = Filler(store)
        fill.add("a", Kind.HANDOFF)
        end = fill.add("a", Kind.END)
        fill.changes.tallies.clear()
        await fill.commit()
        _, heads = await store.heads([key("a")])
        archiving = fill.add("a", Kind.ARCHIVE, subject=end.id, seen=2, due=end.header.at)
        message = Message(Topic.CHECKPOINTS, 0, 0, key("a").encode(), archiving.raw)
        fill.changes = Changes()
        await recount_before_archiving(store, [(message, read_item(message))], fill.changes)
        add_record(fill.changes, heads, key("a"), archiving)
        await fill.commit()
    assert [tuple(each) for each in await sql(settings, "SELECT handoffs FROM report_runs")] == [(1,)]
    assert await sql(settings, "SELECT FROM records WHERE kind = 'handoff'") == []


DAY = 86_400_000_000
# 200 runs a day, back from day 1,000. The same 300 customers call throughout.
ADD_RUNS = f"""
INSERT INTO runs (key, tenant, id, customer, fork, status, has_open_effects, snapshot_depth, created_at, updated_at,
                  ended_at, archived, head, tally, needs_count)
SELECT md5(n::text)::uuid, 't', n, n % 300, false, 'completed', false, 0, at, at, at + 1, false, '', '{{}}', false
FROM generate_series($1::bigint, $2) AS n, LATERAL (SELECT 1000 * {DAY} - n * {DAY // 200} AS at) AS began
"""


def rows_read(plan):
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return own * ("Relation Name" in plan) + sum(map(rows_read, plan.get("Plans", [])))


async def test_a_days_report_reads_no_more_rows_with_ten_times_the_history(settings):
    query, read = query_text(settings.namespace, "queries/reported_runs.sql"), []
    for first, last in [(1, 2000), (2001, 20_000)]:
        await sql(settings, ADD_RUNS, first, last)
        await sql(settings, "ANALYZE runs")
        arguments = ("t", 999 * DAY, 1000 * DAY, "0" * 32, None, None, None, 1000)
        [(explained,)] = await sql(settings, f"EXPLAIN (ANALYZE, FORMAT JSON) {query}", *arguments)
        plan = json.loads(explained)[0]["Plan"]
        assert plan["Actual Rows"] == 200
        read.append(rows_read(plan))
    assert read[1] <= 1.1 * read[0] <= 10 * 200
