"""Work to recover, and ways to see that it was."""

from tests.support.stores import sql
from tests.support.waiting import until

CARD = "4929123456789012"


class Provider:
    def __init__(self):
        self.keys = []

    def __call__(self, idempotency_key):
        self.keys.append(idempotency_key)
        return len(self.keys)


async def turn(sp, run_id, customer=None, refund=None, **state):
    async with sp.run(run_id, customer=customer, wait=30) as run:
        run.state.update(state)
        await run.checkpoint("step_completed")
        if refund:
            await run.effect("refund", refund)


async def stored(sp):
    await sp._connected().require_all_persisted(60)


async def contents(settings):
    """Every row. A restore skips some of the numbers of a sequence, and reads the log in other batches."""
    tables = await sql(settings, "SELECT tablename FROM pg_tables WHERE schemaname = $1", settings.namespace)
    query = "SELECT (to_jsonb(found) - $1)::text FROM {} AS found ORDER BY 1"
    return {
        table: [row for (row,) in await sql(settings, query.format(table), "number" if table == "marks" else "")]
        for (table,) in tables
    }


async def the_review(sp, run_id):
    async def found():
        return [each.id for each in await sp.reviews.list() if each.run == run_id]

    return (await until(found))[0]
