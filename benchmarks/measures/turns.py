"""What a conversation's turn costs its sender: early, late, and in a process that has not seen the conversation."""

import contextlib
import operator
import time
from collections.abc import Awaitable, Callable, Iterator
from typing import Any
from unittest import mock

from benchmarks.chat import Customer, register_support
from benchmarks.contenders.floor import FLOOR
from benchmarks.deployment import CONSUMERS, Deployment
from benchmarks.results import Repeats, Section, p99
from benchmarks.rig import Rig
from benchmarks.sizes import Sizes
from benchmarks.timing import Trial, check, interleave
from safepoint import Safepoint
from safepoint.adapters.kafka.cluster import Cluster
from safepoint.adapters.kafka.produce_request import ProduceRequest

_EARLY_TURN = 10
_TURNS_AROUND = 10
# Long enough for a record that is written before the call to need a request of its own.
_SLOW_MODEL_SECONDS = 0.03


@contextlib.contextmanager
def _produce_requests() -> Iterator[list[object]]:
    """Yields the produce requests that this process's clients send to Kafka meanwhile."""
    sent, send = [], Cluster.send

    def noting(cluster: Cluster, broker: int, request: object, *connection: int) -> Any:
        if isinstance(request, ProduceRequest):
            sent.append(request)
        return send(cluster, broker, request, *connection)

    with mock.patch.object(Cluster, "send", noting):
        yield sent


async def acknowledgements(sp: Safepoint, turns: int) -> list[float]:
    """The produce requests of each turn from the first, whether or not the turn waited for them."""
    register_support(sp, "slow", _SLOW_MODEL_SECONDS)
    customer, counts = Customer.of(sp, "slow"), []
    for _ in range(turns):
        with _produce_requests() as sent:
            await customer.say()
        check(sent, "a turn is written to Kafka")
        counts.append(float(len(sent)))
    return counts


def conversations(new_customer: Callable[[], Customer], sizes: Sizes, settle: Callable[[], Awaitable[None]]) -> Trial:
    async def trial() -> list[float]:
        customers = [new_customer() for _ in range(sizes.conversations)]
        seconds = [await each.say() for each in customers for _ in range(sizes.turns)]
        await settle()
        return seconds

    return trial


async def turn(rig: Rig, section: Section) -> None:
    sizes, main, restate, steps = rig.sizes, await rig.main(), await rig.peer("Restate"), await rig.floor_trial()
    register_support(main.sp)

    async def floor() -> list[float]:
        """Two of the floor's steps: the message is in the log before the turn, and the reply before it is given."""
        seconds = await steps()
        return list(map(operator.add, seconds[::2], seconds[1::2]))

    trials = {
        FLOOR: floor,
        "safepoint": conversations(lambda: Customer.of(main.sp), sizes, main.persisted),
        restate.name: conversations(restate.customer, sizes, restate.settle),
    }
    found = await interleave(trials, sizes.repeats)
    medians = {name: section.add(name, "ms", repeats) for name, repeats in found.items()}
    for name in ("safepoint", restate.name):
        section.add(f"{name}, p99", "ms", found[name], p99)
        section.add(f"{name}, first turn", "ms", [each[:: sizes.turns] for each in found[name]])
    section.compare(medians[restate.name], medians["safepoint"], ">=", 3)
    counts = await acknowledgements(main.sp, sizes.turns)
    section.require("Kafka acknowledgements in a turn, at the most", max(counts), "<=", 2)


async def late_turn(rig: Rig, section: Section) -> None:
    sizes = rig.sizes
    async with rig.deploy(*CONSUMERS) as deployment:
        register_support(deployment.sp)
        await (old := Customer.of(deployment.sp)).talk_until(sizes.late_turn - 1)
        await deployment.persisted()
        seconds: dict[bool, Repeats] = {False: [], True: []}  # By whether the turn is late.
        processor: dict[bool, Repeats] = {False: [], True: []}
        for _ in range(sizes.repeats):
            for repeats in (*seconds.values(), *processor.values()):
                repeats.append([])
            for _ in range(sizes.conversations):
                await (young := Customer.of(deployment.sp)).talk_until(_EARLY_TURN - _TURNS_AROUND // 2)
                for number in range(_TURNS_AROUND):
                    for customer in (young, old) if number % 2 else (old, young):
                        began = time.process_time()
                        seconds[customer is old][-1].append(await customer.say())
                        processor[customer is old][-1].append(time.process_time() - began)
        for what, found in (("", seconds), (", processor", processor)):
            early = section.add(f"turn {_EARLY_TURN}{what}", "ms", found[False])
            late = section.add(f"turn {sizes.late_turn:,}{what}", "ms", found[True])
            section.compare(late, early, "<=", 1.2)
        for customer, turns in ((young, _EARLY_TURN + _TURNS_AROUND // 2), (old, sizes.late_turn)):
            loads = [await _first_load(deployment, customer) for _ in range(sizes.slow_repeats)]
            section.add(f"a new process's first turn, after {turns:,}", "ms", [[each] for each, _ in loads])
        section.add("the memory that it gains", "MB", [[each] for _, each in loads])


async def _first_load(deployment: Deployment, customer: Customer) -> tuple[float, float]:
    """The seconds and the megabytes that a new process takes for the conversation's next turn."""
    await deployment.persisted()
    host = await deployment.spawn("benchmarks.chat", customer.id)
    entries, seconds, grown = (await host.says(r"loaded (.*)\n")).split()
    await host.stop()
    check(int(entries) == 2 * customer.turns + 1, "a new process has the whole transcript")
    customer.turns += 1
    return float(seconds), int(grown) / 1e6
