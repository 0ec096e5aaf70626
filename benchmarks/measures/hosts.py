"""A process that hosts conversations: how soon a decision starts a turn there, and what idle ones cost it."""

import asyncio
import signal
import time

from benchmarks.chat import REFUNDS, Customer, register_support
from benchmarks.contenders.base import new_id
from benchmarks.deployment import CONSUMERS, HOST_START_SECONDS, Deployment
from benchmarks.preload import multiply
from benchmarks.processes import Child
from benchmarks.results import Section, p99
from benchmarks.rig import Rig
from benchmarks.timing import check, for_each, interleave, repeated, until
from safepoint import Safepoint

_FEW = 100
_IDLE_COSTS = (("host's memory", "MB", 1.1), ("host's processor time", "ms/s", 1.5), ("Postgres reads", "pages/s", 1.5))


async def _host(deployment: Deployment) -> Child:
    host = await deployment.spawn("benchmarks.chat")
    await host.says(r"\bready\b")
    return host


async def approve_one(deployment: Deployment) -> float:
    """The seconds from the call of `decide` until a host has made the tool's call, and has called the handler."""
    sp = deployment.sp
    reply = await sp.send(REFUNDS, new_id(), "A1", message_id="m1")
    check(reply.value == "awaiting_approval", "the refund waits for a person")
    await deployment.persisted()
    (review,) = await sp.reviews.list()
    await sp.reviews.assess(review.id, "The order is eligible.", reviewer="supervisor")
    await deployment.persisted()
    began = time.monotonic()
    await sp.reviews.decide(review.id, "approve", reviewer="supervisor")

    async def answer() -> str | None:
        last = (await sp.transcript(reply.run))[-1]
        return last["content"] if last["role"] == "assistant" and last["content"] != reply.value else None

    await until(answer, "the decision starts a turn", every=0.1)
    status, called_at = str(await answer()).split()
    check(status == "applied", "the approved refund is made")
    return float(called_at) - began


async def decision(rig: Rig, section: Section) -> None:
    async with rig.deploy(*CONSUMERS) as deployment:
        await _host(deployment)
        trial = repeated(lambda: approve_one(deployment), rig.sizes.calls // 2)
        found = (await interleave({"decision": trial}, rig.sizes.repeats))["decision"]
    for figure in (section.add("decide to handler", "ms", found), section.add("its p99", "ms", found, p99)):
        section.require(figure.name, figure.value, "<=", 100, "ms")


async def _leave_idle(deployment: Deployment, conversations: int) -> None:
    """Leaves no process running, and no client that hosts."""
    (persister,) = await deployment.serve("persister")
    register_support(sp := Safepoint(**deployment.settings.model_dump()))
    async with sp:
        await for_each(range(_FEW), lambda _: Customer.of(sp).talk_until(2))
    await deployment.persisted()
    await persister.stop()
    await multiply(deployment, conversations)
    resting = await deployment.postgres.fetchval("SELECT count(*) FROM runs WHERE runnable_at IS NOT NULL")
    check(resting == conversations, "every conversation waits for its idle ending")
    await deployment.postgres.execute("SELECT pg_stat_force_next_flush()")


async def _processor_seconds(host: Child, reading: int) -> float:
    host.process.send_signal(signal.SIGUSR1)
    return float(await host.says(rf"reading {reading}: (\S+) s"))


async def _idle_costs(deployment: Deployment, host: Child, seconds: float) -> tuple[float, float, float]:
    await asyncio.sleep(HOST_START_SECONDS)
    pages, processor = await deployment.pages_read(), await _processor_seconds(host, 1)
    await asyncio.sleep(seconds)
    pages, processor = await deployment.pages_read() - pages, await _processor_seconds(host, 2) - processor
    check(pages > 0, "an idle host looks for work")
    return host.megabytes(), 1000 * processor / seconds, pages / seconds


async def idle(rig: Rig, section: Section) -> None:
    sizes = rig.sizes
    async with rig.deploy(bulk=True) as small, rig.deploy(bulk=True) as large:
        await asyncio.gather(_leave_idle(small, _FEW), _leave_idle(large, sizes.parked))
        hosts = [(each, await _host(each)) for each in (small, large)]
        costs = await asyncio.gather(*(_idle_costs(*each, sizes.idle_seconds) for each in hosts))
    for (what, unit, bound), few, many in zip(_IDLE_COSTS, *costs, strict=True):
        base = section.add_one(f"{what}, {_FEW} idle", unit, few)
        section.compare(section.add_one(f"{what}, {sizes.parked:,} idle", unit, many), base, "<=", bound)
