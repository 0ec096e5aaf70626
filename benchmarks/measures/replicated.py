"""A step, a turn and many runs on three brokers, where Kafka waits for replicas instead of its disk."""

import asyncio
import contextlib

from benchmarks.chat import Customer, register_support
from benchmarks.contenders.floor import open_floor
from benchmarks.contenders.ours import Ours
from benchmarks.deployment import CONSUMERS
from benchmarks.measures.throughput import many_at_once
from benchmarks.measures.turns import conversations
from benchmarks.results import Section, p99
from benchmarks.rig import Rig
from benchmarks.timing import interleave
from benchmarks.workload import conversation
from safepoint.local import temporary_stack


async def replicated(rig: Rig, section: Section) -> None:
    """It has no target: three brokers share this machine's cores, and the peer has one node."""
    sizes, restate = rig.sizes, await rig.peer("Restate")
    talks = [conversation(sizes.turns, seed) for seed in range(sizes.conversations)]
    async with contextlib.AsyncExitStack() as exits:
        stack = exits.enter_context(temporary_stack(brokers=3, start=False))
        for broker in stack.brokers:
            broker.full_jit = rig.full_jit
        await asyncio.to_thread(stack.up)
        three = await exits.enter_async_context(rig.deploy(*CONSUMERS, stack=stack))
        ours, floor = Ours(three), await exits.enter_async_context(open_floor(three.settings))
        register_support(three.sp)
        for each in (ours, floor, ours, floor):
            await rig.warm_up(each)
        steps = await interleave({each.name: each.trial(talks) for each in (floor, ours, restate)}, sizes.repeats)
        trials = {
            ours.name: conversations(lambda: Customer.of(three.sp), sizes, three.persisted),
            restate.name: conversations(restate.customer, sizes, restate.settle),
        }
        turns = await interleave(trials, sizes.slow_repeats)
        trials = {each.name: many_at_once(each, sizes.concurrent_runs, sizes.turns) for each in (ours, restate)}
        rates = await interleave(trials, sizes.slow_repeats)
    for name, repeats in steps.items():
        section.add(f"{name}, a step", "ms", repeats)
        section.add(f"{name}, a step, p99", "ms", repeats, p99)
    for name, repeats in turns.items():
        section.add(f"{name}, a turn", "ms", repeats)
    for name, repeats in rates.items():
        section.add(f"{name}, {sizes.concurrent_runs} at once", "steps/s", repeats)
