"""Each consumer alone: draining a long backlog, and as one, two and four copies."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

import psutil

from benchmarks import preload
from benchmarks.deployment import Deployment
from benchmarks.results import Repeats, Section
from benchmarks.rig import Rig
from benchmarks.timing import check, clock, until
from safepoint.core.ports import Topic

_COPIES = (1, 2, 4)
_DRAIN_SECONDS_MAX = 1500
_FLAT = 1.2


async def _contexts_staged(deployment: Deployment) -> int:
    return int((await deployment.redis.info("commandstats")).get("cmdstat_set", {}).get("calls", 0))


@dataclass(frozen=True)
class _Load:
    topic: Topic
    messages: Callable[[int], Iterator[preload.Keyed]]
    done: Callable[[Deployment], Awaitable[int]]  # Counted where its work comes out.
    # Of the full size. The slower consumers get less, to keep the whole run short.
    drain_share: float = 1
    burst_share: float = 1


_LOADS = {
    "persister": _Load(Topic.CHECKPOINTS, preload.checkpoints, Deployment.stored),
    "tracer": _Load(Topic.CHECKPOINTS, preload.checkpoints, Deployment.spans),
    "gate": _Load(Topic.CLAIMS, preload.claims, lambda each: each.written(Topic.CHECKPOINTS), 0.1, 0.4),
    "hydrator": _Load(Topic.CONTACTS, preload.contacts, _contexts_staged, 0.1, 0.4),
    "notifier": _Load(Topic.HANDOFFS, preload.handoffs, Deployment.webhooks, 0.004, 0.025),
}


async def store_profiles(deployment: Deployment) -> None:
    await preload.send(deployment.settings, Topic.PROFILES, preload.profiles(preload.CUSTOMERS))
    (persister,) = await deployment.serve("persister")
    await deployment.persisted(Topic.PROFILES)
    await persister.stop()
    await deployment.postgres.execute("VACUUM ANALYZE profiles, addresses")


async def _postgres_cpu_seconds(deployment: Deployment) -> float:
    """Of all its processes, ended ones too."""
    server = psutil.Process(await deployment.postgres.fetchval("SELECT pg_backend_pid()")).parent()
    seconds = 0.0
    for process in [server, *server.children()]:
        with contextlib.suppress(psutil.NoSuchProcess):
            seconds += sum(process.cpu_times()[:4])
    return seconds


async def _drain(deployment: Deployment, name: str, records: int) -> Section:
    section, load = Section(name), _LOADS[name]
    end = await load.done(deployment) + records
    (child,) = await deployment.serve(name)
    left, memory = end - await load.done(deployment), []
    began, own, stores = clock(), child.cpu_seconds(), await _postgres_cpu_seconds(deployment)

    async def drained() -> bool:
        child.check_alive()
        memory.append(child.megabytes())
        return await load.done(deployment) >= end

    await until(drained, f"the {name} drains its topic", every=0.1, seconds=_DRAIN_SECONDS_MAX)
    seconds, own, stores = clock() - began, child.cpu_seconds() - own, await _postgres_cpu_seconds(deployment) - stores
    await child.stop()
    check(left > 0 and len(memory) > 1, f"the {name}'s backlog lasts long enough to be measured")
    section.add_one(f"{name}, {records:,} records", "records/s", left / seconds)
    per_core = section.add_one(f"{name}, per core", "records/s", left / own)
    if name == "persister":
        section.add_one(f"{name}, per core with Postgres's own work", "records/s", left / (own + stores))
        section.require(per_core.name, per_core.value, ">=", 10_000, per_core.unit)
    half = len(memory) // 2
    section.require(f"{name}, peak memory", max(memory), "<", 300, "MB")
    section.require(
        f"{name}, peak in the second half ÷ the first", max(memory[half:]) / max(memory[:half]), "<=", _FLAT, "x"
    )
    return section


async def drain(rig: Rig, section: Section) -> None:
    # Two at a time, so that the persister and the tracer share one preloaded topic.
    for names in (("persister", "tracer"), ("gate", "hydrator"), ("notifier",)):
        async with rig.deploy(bulk=True) as deployment:
            if "hydrator" in names:
                await store_profiles(deployment)
            counts = {name: round(rig.sizes.drain * _LOADS[name].drain_share) for name in names}
            for topic, name in {_LOADS[name].topic: name for name in names}.items():
                await preload.send(deployment.settings, topic, _LOADS[name].messages(counts[name]))
            for part in await asyncio.gather(*(_drain(deployment, name, counts[name]) for name in names)):
                section.figures += part.figures
                section.targets += part.targets


async def _burst(deployment: Deployment, load: _Load, records: int) -> float:
    """The seconds from the first record sent until the last is done."""
    messages, end = list(load.messages(records)), await load.done(deployment) + records

    async def done() -> bool:
        return await load.done(deployment) >= end

    began = clock()
    await preload.send(deployment.settings, load.topic, messages)
    await until(done, "the copies finish a burst")
    return clock() - began


async def copies(rig: Rig, section: Section) -> None:
    for name, load in _LOADS.items():
        records = round(rig.sizes.burst * load.burst_share)
        async with rig.deploy(bulk=True) as deployment:
            if name == "hydrator":
                await store_profiles(deployment)
            running = []
            for count in _COPIES:
                running += await deployment.serve(*[name] * (count - len(running)))
                await _burst(deployment, load, records // 4)
                rates: Repeats = []
                costs: Repeats = []
                for _ in range(rig.sizes.slow_repeats):
                    used = sum(child.cpu_seconds() for child in running)
                    rates.append([records / await _burst(deployment, load, records)])
                    costs.append([(sum(child.cpu_seconds() for child in running) - used) / records])
                label = f"{name}, {count} {'copy' if count == 1 else 'copies'}"
                section.add(label, "records/s", rates)
                section.add(f"{label}, processor time a record", "µs", costs)
