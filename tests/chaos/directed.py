"""Small, directed rounds. Each forces the one ordering in which a safeguard matters."""

import asyncio
import contextlib
import functools
import itertools

from tests.chaos.cases import Case
from tests.chaos.customer import Customer
from tests.chaos.desk import Desk
from tests.chaos.evidence import connect, gather
from tests.chaos.faults import REMOTE_RECORD, holds_a_write, remote_records_held
from tests.chaos.over_http import Caller, Gateways, RunOverHttp
from tests.chaos.rig import PATIENCE_SECONDS, running_rig
from tests.chaos.scenarios import run_scenario
from tests.gateway.agent import Refusal
from tests.support.pipeline import client
from tests.support.waiting import until

_eventually = functools.partial(until, timeout=PATIENCE_SECONDS)
_CONSUMERS = ("persister", "gate", "tracer")
_NOTHING_IS_LEFT_TO_DO = """
    SELECT NOT EXISTS (SELECT FROM reviews WHERE status = 'open')
       AND NOT EXISTS (SELECT FROM runs WHERE ended_at IS NULL AND runnable_at IS NOT NULL)
"""


async def late_write(stack, directory, mutant):
    """A dead writer's step reaches Kafka after its successor has opened, and before the successor's own."""
    roles, run = ("writer", "writer", *_CONSUMERS), "late-write"
    async with running_rig(stack, roles, directory, lease_seconds=1, partitions=1, mutant=mutant) as rig:
        first, second = rig.fleet.usable("writer")
        first.order(run=run, pause="verified")
        await _eventually(lambda: rig.told.of(run, "paused", first.pid))
        links = rig.links("kafka", first)
        for link in links:
            link.hold_requests()
        first.order(go=run)
        await _eventually(lambda: holds_a_write(links))
        first.end()
        second.order(run=run, pause="opened")
        await _eventually(lambda: rig.told.of(run, "paused", second.pid))
        replies = {link: link.replies_seen for link in links if holds_a_write([link])}
        for link in links:
            link.release_requests()
        await _eventually(lambda: all(link.replies_seen > before for link, before in replies.items()))
        second.order(go=run)
        await _eventually(lambda: len(rig.told.of(run, "step", second.pid)) >= 2)
        # Without its fence it would write on for ever, unheard. A third opening shows what the log kept.
        second.end()
        (await _eventually(lambda: rig.fleet.usable("writer")))[0].order(run=run)
        # The SDK refuses to open a run whose stored chain has forked.
        await _eventually(
            lambda: any(
                each["what"] == "finished" or each.get("type") == "BadRecord" for each in rig.told.catch_up().lines
            )
        )
        return await gather(rig, [run])


async def restored_postgres(stack, directory, mutant):
    """Postgres goes back to before a run that it had stored, and then another run is written."""
    async with running_rig(stack, ("writer", *_CONSUMERS), directory, partitions=1, mutant=mutant) as rig:
        (writer,) = rig.fleet.usable("writer")
        await rig.copy_postgres()
        writer.order(run="before")
        async with connect(rig) as postgres:
            await _eventually(lambda: postgres.fetchval("SELECT count(ended_at) FROM runs"))
        await rig.restore_postgres()
        writer.order(run="after")
        await _eventually(lambda: {"before", "after"} <= rig.told.catch_up().finished)
        return await gather(rig, ["before", "after"])


async def overtaken_gateway(stack, directory, mutant):
    """An agent's step is on its way from the gateway to Kafka when its lease lapses, and another opens the run."""
    roles, run = ("gateway", "writer", *_CONSUMERS), "overtaken"
    patient = {"lease_seconds": 1, "timeout_seconds": PATIENCE_SECONDS}
    async with running_rig(stack, roles, directory, partitions=1, mutant=mutant, **patient) as rig:
        (gateway,), (successor,) = rig.fleet.usable("gateway"), rig.fleet.usable("writer")
        async with contextlib.aclosing(Gateways(rig.gateway_urls, rig.token, rig.tell, **patient)) as gateways:
            opened = await Caller(gateways, run).open(run)  # Nothing renews its lease.
            links = rig.links("kafka", gateway)
            for link in links:
                link.hold_requests_from(REMOTE_RECORD)

            async def serve():
                try:
                    await Case(RunOverHttp(opened), rig.bank, rig.tell).replace_card(lambda _: asyncio.sleep(0))
                except Refusal as refusal:
                    rig.tell.error(run, refusal)

            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(serve())
                await _eventually(lambda: remote_records_held(links))
                successor.order(run=run, pause="opened")
                await _eventually(lambda: rig.told.of(run, "paused", successor.pid))
                for link in links:
                    link.release_requests()
        successor.order(go=run)
        await _eventually(lambda: run in rig.told.catch_up().finished)
        return await gather(rig, [run])


async def eventful_chat(stack, directory, mutant):
    """A message that waits behind `finish`, a barge-in during a tool, an approval with other arguments, and silence."""
    chat = "chat-1"
    async with (
        running_rig(stack, ("writer", *_CONSUMERS), directory, partitions=1, mutant=mutant) as rig,
        client(rig.settings) as sp,
        connect(rig) as postgres,
    ):
        (writer,), customer, numbers = rig.fleet.usable("writer"), Customer(rig, sp, chat), itertools.count()

        def say(**message):
            return customer.send({"number": next(numbers), "follows": [], **message})

        async def has_paused(times):
            await _eventually(lambda: len(rig.told.of(chat, "paused", writer.pid)) == times)

        await say(bye=True, pause="model")
        await has_paused(1)
        await say()
        writer.order(go=chat)
        await _eventually(lambda: postgres.fetchval("SELECT count(ended_at) FROM runs"))
        await say(asks="card", pause="after the bank")
        await has_paused(2)
        await customer.interrupt()
        await say(asks="payout")
        writer.order(go=chat)
        (review,) = await _eventually(sp.reviews.list)
        await Desk(sp, rig.bank, rig.tell).decide(review, "change")
        await _eventually(lambda: postgres.fetchval(_NOTHING_IS_LEFT_TO_DO))
        return await gather(rig, [chat])


async def one_fault(kind, stack, directory, mutant):
    """A light load, and one fault that every process should outlast."""
    return (await run_scenario(stack, directory, [kind], seed=1, rate=4, mutant=mutant, patience_seconds=40)).evidence


DIRECTED = {
    "no-fence": late_write,
    "no-parent-rule": late_write,
    "no-transactional-offsets": restored_postgres,
    "no-read-back": overtaken_gateway,
    **dict.fromkeys(("no-forwarding", "no-unseen-rule", "no-changed-arguments", "no-idle-ending"), eventful_chat),
    "no-new-session": functools.partial(one_fault, "read-only-postgres"),
    "no-upload-bound": functools.partial(one_fault, "slow-uploads"),
    "no-revocation": functools.partial(one_fault, "revoke-token"),
}
