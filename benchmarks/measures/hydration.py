"""Staged context: what an agent waits for it, and how fast a burst of contacts is staged."""

from benchmarks import crm, preload
from benchmarks.contenders.base import new_id
from benchmarks.deployment import Deployment
from benchmarks.measures.consumers import store_profiles
from benchmarks.measures.round_trips import known_customer
from benchmarks.results import Repeats, Section, p99
from benchmarks.rig import Rig
from benchmarks.timing import check, clock, interleave, repeated, timed, until
from safepoint import Run
from safepoint.adapters.redis.commands import Commands
from safepoint.core.customers.profiles import customer_key
from safepoint.core.names import DEFAULT_TENANT
from safepoint.core.ports import Topic

_BURST = 10_000
_READS_PER_CALL = 10
_BARE, _STAGED = "bare Redis GET of the same value", "staged run.context()"


def _key(deployment: Deployment, customer: str) -> str:
    return Commands(deployment.settings).key(customer_key(DEFAULT_TENANT, customer), "context")


def _add_loader(deployment: Deployment) -> None:
    """To the agent, and to the hydrators that start from now on."""
    deployment.settings = deployment.settings.model_copy(update={"loaders": "benchmarks.crm:sp"})
    deployment.sp.profiles.loader("crm", timeout=5)(crm.load)


async def _read(run: Run[dict[str, object]], *, staged: bool) -> float:
    began = clock()
    context = await run.context()
    seconds = clock() - began
    check(context.staged is staged and not context.missing, f"the context is {'staged' if staged else 'read now'}")
    check(context.recent and context.session and "crm_id" in (context.profile or {}), "the context is whole")
    return seconds


async def context(rig: Rig, section: Section) -> None:
    async with rig.deploy("persister", bulk=True) as deployment:
        _add_loader(deployment)
        await deployment.serve("hydrator")
        customer, address = await known_customer(deployment, 0)
        await deployment.persisted()
        key, calls = _key(deployment, customer), rig.sizes.calls * _READS_PER_CALL
        async with deployment.sp.run(customer=customer) as run:
            unstaged = [[await _read(run, staged=False)] for _ in range(rig.sizes.repeats)]
            await deployment.sp.contacts.send(contact := new_id(), address=address, customer=customer)
            await until(lambda: deployment.redis.exists(key), "the hydrator stages the context")
            trials = {
                _BARE: repeated(lambda: timed(deployment.redis.get(key)), calls),
                _STAGED: repeated(lambda: _read(run, staged=True), calls),
                "staged, by contact id": repeated(lambda: timed(deployment.sp.contacts.context(contact)), calls),
            }
            found = await interleave(trials, rig.sizes.repeats)
    figures = {name: section.add(name, "µs", repeats) for name, repeats in found.items()}
    slowest = section.add(f"{_STAGED}, p99", "ms", found[_STAGED], p99)
    section.add(f"not staged, with a loader of {crm.SECONDS * 1000:g} ms", "ms", unstaged)
    section.compare(figures[_STAGED], figures[_BARE], "<=", 1.5)
    section.require(f"{slowest.name}, with that loader", slowest.value, "<", 5, "ms")


async def _burst(deployment: Deployment) -> tuple[float, int]:
    """The seconds from the first contact sent until the last is staged, and how many never were."""
    keys = [_key(deployment, f"c{number}") for number in range(_BURST)]
    await deployment.redis.delete(*keys)
    contacts, began = list(preload.contacts(_BURST)), clock()
    await preload.send(deployment.settings, Topic.CONTACTS, contacts)
    staged, last_at = 0, began

    async def done_or_stalled() -> bool:
        nonlocal staged, last_at
        if (now := await deployment.redis.exists(*keys)) > staged:
            staged, last_at = now, clock()
        return staged == _BURST or clock() - last_at > 10

    await until(done_or_stalled, "the hydrator finishes a burst", every=0.2)
    return last_at - began, _BURST - staged


async def burst(rig: Rig, section: Section) -> None:
    async with rig.deploy(bulk=True) as deployment:
        await store_profiles(deployment)
        for name in ("one hydrator", f"one hydrator, with a loader of {crm.SECONDS * 1000:g} ms"):
            (hydrator,) = await deployment.serve("hydrator")
            rates: Repeats = []
            used, lost = hydrator.cpu_seconds(), 0
            for _ in range(rig.sizes.slow_repeats):
                seconds, missed = await _burst(deployment)
                rates.append([(_BURST - missed) / seconds])
                lost += missed
            rate = section.add(name, "contacts/s", rates)
            cost = (hydrator.cpu_seconds() - used) / (_BURST * len(rates))
            section.add_one(f"{name}, processor time a contact", "µs", cost)
            section.require(f"{name}, contacts lost", lost, "<=", 0)
            await hydrator.stop()
            if deployment.settings.loaders is None:  # With one, its latency and concurrency set the rate.
                section.require(name, rate.value, ">=", 1000, rate.unit)
                _add_loader(deployment)
