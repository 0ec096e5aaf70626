"""What encryption adds to a boundary, and how long erasing a customer takes among few others and many."""

import contextlib

from benchmarks.contenders.base import new_id
from benchmarks.contenders.ours import DURABLE, take_turns
from benchmarks.deployment import CONSUMERS, Deployment
from benchmarks.preload import multiply, profiles, send
from benchmarks.results import Repeats, Section
from benchmarks.rig import Rig
from benchmarks.timing import Trial, check, clock, for_each, interleave, repeated
from benchmarks.workload import Conversation, conversation
from safepoint import Safepoint
from safepoint.core.ports import Topic

_RUNS_EACH = 5
_REAL_CUSTOMERS = 20
_AS_FAST = 1.25


async def encryption(rig: Rig, section: Section) -> None:
    sizes, main = rig.sizes, await rig.main()
    async with rig.deploy(*CONSUMERS, encrypted=False) as unkeyed:
        clients = {"plain": unkeyed.sp, "encrypted": main.sp}
        found: dict[str, Repeats] = {name: [] for name in clients}
        await _side_by_side(clients, conversation(sizes.turns))
        for _ in range(sizes.repeats):
            talks = [await _side_by_side(clients, conversation(sizes.turns, seed)) for seed in range(sizes.calls // 2)]
            for name in clients:
                found[name].append([seconds for talk in talks for seconds in talk[name]])
    plain, encrypted = (section.add(name, "ms", repeats) for name, repeats in found.items())
    section.compare(encrypted, plain, "<=", 1.1)


async def _side_by_side(clients: dict[str, Safepoint], talk: Conversation) -> dict[str, list[float]]:
    """They alternate turn by turn, as the difference is smaller than the machine's drift over one conversation."""
    seconds: dict[str, list[float]] = {name: [] for name in clients}
    async with contextlib.AsyncExitStack() as exits:
        runs = [(name, await exits.enter_async_context(sp.run())) for name, sp in clients.items()]
        for turn in talk.turns:
            runs.reverse()
            for name, run in runs:
                run.state.setdefault("messages", [dict(talk.prompt)]).append(dict(turn))
                began = clock()
                await run.checkpoint(DURABLE)
                seconds[name].append(clock() - began)
        for _, run in runs:
            await run.finish()
    return seconds


async def _customer(sp: Safepoint, runs: int) -> str:
    customer = new_id()
    await sp.profiles.put(customer, account_status="active")
    for _ in range(runs):
        async with sp.run(customer=customer) as run:
            await take_turns(run, conversation(10))
            await run.finish()
    return customer


async def _erasing(deployment: Deployment, customers: int, calls: int) -> Trial:
    await for_each(range(_REAL_CUSTOMERS), lambda _: _customer(deployment.sp, 1))
    await send(deployment.settings, Topic.PROFILES, profiles(customers))
    await deployment.sp._connected().require_persisted(Topic.PROFILES, None, 300)
    await deployment.persisted()
    await multiply(deployment, customers)

    async def erase() -> float:
        customer = await _customer(deployment.sp, _RUNS_EACH)
        await deployment.persisted()
        began = clock()
        receipt = await deployment.sp.erase(customer)
        seconds = clock() - began
        check((receipt.runs, receipt.profiles) == (_RUNS_EACH, 1), "the customer's runs and profile are erased")
        return seconds

    return repeated(erase, calls)


async def erasure(rig: Rig, section: Section) -> None:
    sizes, trials = rig.sizes, {}
    async with contextlib.AsyncExitStack() as exits:
        for customers in (sizes.stored_runs // 10, sizes.stored_runs):
            deployment = await exits.enter_async_context(rig.deploy("persister", bulk=True))
            trials[f"among {customers:,}"] = await _erasing(deployment, customers, sizes.conversations)
        found = await interleave(trials, sizes.repeats)
    few, many = (section.add(name, "ms", repeats) for name, repeats in found.items())
    section.compare(many, few, "<=", _AS_FAST)
