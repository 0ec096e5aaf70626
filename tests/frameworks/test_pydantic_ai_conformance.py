"""Pydantic AI's conformance suite for durable engines, on the adapter.

The adapter is not such an engine, so the suite's `durability` capability only ends the first attempt with an error
once the agent has answered. The attempt after that is the recovery.
"""

from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
from pydantic_ai.capabilities import AbstractCapability
from pydantic_ai.durable_exec import conformance

from safepoint.integrations.pydantic_ai import conversation
from tests.support.waiting import until


@dataclass
class FailsOnce(AbstractCapability):
    engine_spec = SimpleNamespace(steps_identified_by_start_order=False)
    outputs: list = field(default_factory=list)

    async def wrap_run(self, ctx, *, handler):
        result = await handler()
        self.outputs.append(result.output)
        if len(self.outputs) == 1:
            raise ConnectionError
        return result


class Engine:
    name = "safepoint"

    def __init__(self, world):
        self._world = world

    def durability(self):
        self._fails = FailsOnce()
        return self._fails

    async def run(self, agent, prompt):
        conversation(self._world.sp, "support", agent, attempts=2)
        self._send = lambda wait: self._world.sp.send("support", "chat-1", prompt, message_id="m1", wait=wait)
        await self._send(0)
        await until(lambda: self._fails.outputs)
        return conformance.EngineRun("", self._fails.outputs[0])

    async def recover(self, run, *, after=None):
        await self._world.advance(5)
        return conformance.EngineRun("", (await self._send(5)).value)


# It is called, and not subclassed, as a subclass's tests would run on another event loop than `world`.
SUITE = conformance.DurableEngineSuite()
# The suite demands the number of a ticket for each cell that is not supported.
SUITE.support = {
    f"RunContext.{name}_from_tool": conformance.Support(
        "broken", "Only a tool's result is recorded.", match="recovery lost", issue=0
    )
    for name in ("emit", "enqueue")
}


@pytest.mark.parametrize("name", SUITE.cases)
async def test_case(world, tmp_path, name):
    await SUITE.test_case(name, Engine(world), False, dict, tmp_path)


@pytest.mark.parametrize("name", SUITE.scenarios)
async def test_scenario(world, tmp_path, name):
    await SUITE.test_scenario(name, Engine(world), False, dict, tmp_path)


async def test_concurrent_units_keep_their_results(world):
    await SUITE.test_concurrent_units_keep_their_results(Engine(world))
