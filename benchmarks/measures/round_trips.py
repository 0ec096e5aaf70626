"""Answers that pass through a consumer: a claim's verdict, and a contact's staged context."""

import asyncio
import itertools

from benchmarks.contenders.base import new_id
from benchmarks.contenders.floor import FLOOR
from benchmarks.contenders.ours import take_turns
from benchmarks.deployment import Deployment
from benchmarks.results import Section
from benchmarks.rig import Rig
from benchmarks.timing import Trial, check, clock, for_each, interleave, repeated
from benchmarks.workload import conversation, text
from safepoint import Evidence

_CLAIMS_PER_RUN = 8
_CUSTOMERS = 20


async def _against_the_floor(rig: Rig, section: Section, name: str, trial: Trial) -> None:
    found = await interleave({FLOOR: await rig.floor_trial(), name: trial}, rig.sizes.repeats)
    floor = section.add(FLOOR, "ms", found[FLOOR])
    section.compare(section.add(name, "ms", found[name]), floor, "<=", 10)


async def claim(rig: Rig, section: Section) -> None:
    quote = conversation(5).turns[0]["content"].partition(" ")[2][:200].rpartition(" ")[0]
    main, evidence = await rig.main(), [Evidence(source="transcript", excerpt=quote)]

    async def claims() -> list[float]:
        seconds: list[float] = []
        while len(seconds) < rig.sizes.calls:
            async with main.sp.run(new_id()) as run:
                await take_turns(run, conversation(5))
                for number in range(_CLAIMS_PER_RUN):
                    began = clock()
                    verdict = await run.claim(f"field_{number}", "lost_card", confidence=0.95, evidence=evidence)
                    seconds.append(clock() - began)
                    check(verdict.status == "committed", "the gate commits a confident claim with a source")
        await main.exported()
        return seconds

    await _against_the_floor(rig, section, "claim to verdict", claims)


async def known_customer(main: Deployment, number: int) -> tuple[str, str]:
    """One with a profile, three past interactions and an open session."""
    customer, address = f"customer-{number}", f"+1555010{number:04}"
    await main.sp.profiles.put(customer, addresses=[address], notes=text(number, 300))
    for past in range(4):
        async with main.sp.run(customer=customer) as run:
            await take_turns(run, conversation(5, past))
            if past < 3:
                await run.finish({"resolved": True}, summary=text(past, 200))
    return customer, address


async def contact(rig: Rig, section: Section) -> None:
    main = await rig.main()
    customers = await for_each(range(_CUSTOMERS), lambda number: known_customer(main, number))
    await main.persisted()
    await main.exported()
    callers = itertools.cycle(customers)
    # Redis tells us when a context is staged. Polling for it would take a core from the hydrator.
    await main.redis.config_set("notify-keyspace-events", "K$")
    try:
        async with main.redis.pubsub() as staged:
            await staged.psubscribe("__keyspace@*context*")
            await staged.get_message(timeout=10)

            async def call() -> float:
                began = clock()
                _, heard = await asyncio.gather(
                    main.sp.contacts.send(new_id(), address=next(callers)[1]), staged.get_message(timeout=10)
                )
                check(heard, "the hydrator stages a context")
                return clock() - began

            await _against_the_floor(rig, section, "contact to staged context", repeated(call, rig.sizes.calls))
    finally:
        await main.redis.config_set("notify-keyspace-events", "")
    async with main.sp.run(customer=customers[0][0]) as run:
        context = await run.context()
    check(context.staged and context.profile and context.recent and context.session, "a staged context is whole")
