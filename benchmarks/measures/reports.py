"""A day's report, beside ten days of history and beside a hundred."""

import contextlib

from benchmarks.contenders.base import new_id
from benchmarks.deployment import Deployment
from benchmarks.results import Section
from benchmarks.rig import Rig
from benchmarks.timing import Trial, check, clock, for_each, interleave, repeated
from safepoint import Turn

_DAYS = (10, 100)
_REAL_RUNS = 50
_AS_FAST = 1.25
# Copy number n is n / $2 days older. The same customers call on every day.
_CHANGED = {
    "key": "md5(key::text || n)::uuid",
    "id": "id || '-' || n",
    "customer": "customer || '-' || n % $2",
    "created_at": "created_at - n / $2 * 86400000000",
    "ended_at": "ended_at - n / $2 * 86400000000",
}


async def _days_report(deployment: Deployment, runs_a_day: int, days: int) -> Trial:
    sp, postgres = deployment.sp, deployment.postgres

    @sp.tool(read_only=True)
    async def balance() -> int:
        return 12

    @sp.conversation("support")
    async def support(turn: Turn) -> str:
        turn.usage(model="small", input_tokens=900, output_tokens=40, cost=0.002)
        await balance()
        if turn.number == 3:
            await turn.finish(outcome="resolved")
        return "Done."

    async def converse(number: int) -> None:
        chat, options = new_id(), {"customer": f"c{number}", "labels": {"prompt": f"v{number % 2}"}}
        for turn in range(3):
            reply = await sp.send("support", chat, "Hello", message_id=str(turn), **options)
        await sp.result(reply.run)

    await for_each(range(_REAL_RUNS), converse)
    await deployment.persisted()
    copies_a_day = runs_a_day // _REAL_RUNS
    names = [each.name for each in (await postgres.prepare("SELECT * FROM runs")).get_attributes()]
    columns = ", ".join(_CHANGED.get(name, name) for name in names)
    copying = f"INSERT INTO runs SELECT {columns} FROM generate_series($1, 1, -1) AS n, runs"
    await postgres.execute(copying, days * copies_a_day - 1, copies_a_day)
    await postgres.execute("VACUUM ANALYZE runs")

    async def report() -> float:
        began = clock()
        found = await sp.report(since="1d", by="prompt", every="hour")
        seconds = clock() - began
        check(found.total.turns == 3 * copies_a_day * _REAL_RUNS, "the report has the day's turns, and no others")
        return seconds

    return repeated(report, 10)


async def report(rig: Rig, section: Section) -> None:
    runs_a_day, trials = max(rig.sizes.stored_runs // 2 // _DAYS[1], _REAL_RUNS), {}
    async with contextlib.AsyncExitStack() as exits:
        for days in _DAYS:
            deployment = await exits.enter_async_context(rig.deploy("persister", bulk=True))
            trials[f"{runs_a_day:,} runs among {runs_a_day * days:,}"] = await _days_report(
                deployment, runs_a_day, days
            )
        found = await interleave(trials, rig.sizes.repeats)
    few, many = (section.add(name, "ms", repeats) for name, repeats in found.items())
    section.compare(many, few, "<=", _AS_FAST)
