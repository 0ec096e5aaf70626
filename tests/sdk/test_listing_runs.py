"""`sp.runs` by period, outcome and label, page by page, and what a page costs."""

import json
from datetime import UTC, datetime, timedelta

import pytest

from safepoint import InvalidArgument
from safepoint.adapters.postgres.database import sql as query_text
from safepoint.adapters.postgres.run_queries import runs_query
from safepoint.core.periods import period
from safepoint.core.ports import RunFilter, RunSelection
from safepoint.core.times import to_datetime
from safepoint.testing import World
from tests.console.harness import command
from tests.support.stores import sql
from tests.support.waiting import until


async def test_pages_neither_skip_nor_repeat_while_runs_are_added():
    async with World() as world:
        sp = world.sp

        async def begin(run_id):
            async with sp.run(run_id, labels={"prompt": "v2"}):
                pass
            await world.advance(3600)

        for run_id in "abcde":
            await begin(run_id)
        first = await sp.runs(labels={"prompt": "v2"}, limit=3)
        await begin("f")
        second = await sp.runs(labels={"prompt": "v2"}, limit=3, after=first[-1].cursor)
        assert [each.id for each in first + second] == list("edcba")
        assert [each.id for each in await sp.runs(since="210m", until=timedelta(minutes=90))] == ["e", "d"]
        assert [each.id for each in await sp.runs(since=first[1].created_at, until=first[0].created_at)] == ["d"]
        naive = datetime(2026, 3, 2)
        wrong = [
            {"since": each} for each in ("soon", "7", "20260302", "2026-02-30", "999999w", naive, 7, -timedelta(1))
        ]
        for options in [*wrong, {"since": "1d", "until": "2d"}, {"after": "e"}, {"labels": ["x"]}, {"outcome": ""}]:
            with pytest.raises(InvalidArgument, match=next(iter(options))):
                await sp.runs(**options)


def test_a_day_is_whole_and_in_its_zone():
    start, end = map(to_datetime, period("2026-03-02+09:00", "2026-03-02", 0))
    assert (start, end) == (datetime(2026, 3, 1, 15, tzinfo=UTC), datetime(2026, 3, 3, tzinfo=UTC))


async def test_the_command_filters_and_names_its_next_page(sp, settings, pipeline):
    for run_id, prompt in {"a": "v=2", "b": "v1", "c": "v=2", "open": "v=2"}.items():
        async with sp.run(run_id, labels={"prompt": prompt}) as run:
            if run_id != "open":
                await run.finish()
    await until(lambda: sp.runs(status="working", since="1h", labels={"prompt": "v=2"}))
    await sp._connected().require_all_persisted(60)
    options = ["runs", "list", "--label", "prompt=v=2", "--outcome", "completed", "--since", "1h", "--limit", "1"]
    cursor = (await command(settings, *options)).stderr.split()[-1]
    assert [
        each["id"] for each in json.loads((await command(settings, *options, "--after", cursor, "--json")).stdout)
    ] == ["a"]
    assert json.loads((await command(settings, "runs", "list", "--until", "1h", "--json")).stdout) == []


# The oldest 500 runs alone have the prompt v1 and the outcome `left`, so a scan from the newest would read every row.
ADD_RUNS = """
INSERT INTO runs (key, tenant, id, customer, fork, status, has_open_effects, snapshot_depth, created_at, updated_at,
                  ended_at, archived, head, end_cause, labels)
SELECT md5(n::text)::uuid, 't', n::text, 'c' || n / 3, false, 'completed', false, 0, n, n, n, false, '{}',
       CASE WHEN n <= 500 THEN 'left' END,
       jsonb_build_object('prompt', CASE WHEN n <= 500 THEN 'v1' ELSE 'v2' END, 'channel', 'chat')
FROM generate_series($1::int, $2::int) AS n
"""
PAGES = [
    {},
    {"outcome": "left"},
    {"outcome": "completed", "until": 900},
    {"labels": {"prompt": "v1"}},
    {"labels": {"prompt": "v2"}, "before": (900, "0" * 32)},
    {"labels": {"channel": "chat"}, "since": 100, "until": 200},
    {"labels": {"channel": "chat", "prompt": "v1"}},
    {"labels": {"channel": "chat"}, "outcome": "left"},
    {"labels": {"channel": "chat"}, "customer": "c7"},
    {"among": RunSelection(["0" * 32], ["c7", "c8"], ["0" * 32])},
]


def rows_read(plan):
    own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
    return max([own, *map(rows_read, plan.get("Plans", []))])


async def test_a_page_reads_no_more_rows_at_ten_times_the_runs(settings):
    for first, last in [(1, 2000), (2001, 20_000)]:
        await sql(settings, ADD_RUNS, first, last)
        await sql(settings, "ANALYZE runs, run_labels")
        read = {}
        for page in PAGES:
            name, arguments = runs_query(RunFilter("t", limit=50, **page))
            text = query_text(settings.namespace, f"queries/{name}.sql")
            [(explained,)] = await sql(settings, f"EXPLAIN (ANALYZE, FORMAT JSON) {text}", *arguments)
            plan = json.loads(explained)[0]["Plan"]
            assert plan["Actual Rows"], page
            read[str(page)] = rows_read(plan)
        assert {page: rows for page, rows in read.items() if rows > 500} == {}
