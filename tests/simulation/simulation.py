"""Plays the schedule of each seed."""

import asyncio
import logging
from dataclasses import dataclass
from unittest import mock

from structlog.testing import capture_logs

from safepoint.settings import Settings
from safepoint.testing.process import tasks_belong_to_processes
from tests.simulation.conversations.simulation import ConversationSimulation
from tests.simulation.ledger import Ledger
from tests.simulation.network import LEASE_SECONDS, TIMEOUT_SECONDS
from tests.simulation.runs import RunSimulation
from tests.simulation.schedule import Schedule, scenario_of
from tests.simulation.virtual_time import VirtualLoop

SETTINGS = Settings.model_construct(lease_seconds=LEASE_SECONDS, timeout_seconds=TIMEOUT_SECONDS)


@dataclass
class Result:
    seed: int
    schedule: Schedule
    ledger: Ledger

    def story(self):
        return "\n".join(f"{at:9.4f}  {' '.join(map(str, words))}" for at, words in self.schedule.trace)


def simulate(seeds):
    """Yields each seed's result."""
    # Reading the environment for every client would take longer than the schedule itself.
    with mock.patch("safepoint.sdk.client.load_settings", lambda **_: SETTINGS), capture_logs() as log:
        for seed in seeds:
            log.clear()
            with asyncio.Runner(loop_factory=VirtualLoop) as runner:
                result = runner.run(_one(seed))
            for line in log:
                result.ledger.require(_is_expected(line), "no surprise", line)
            yield result


def _is_expected(line):
    """A worker catches what it and its agent raise, so a bug there shows only in its log."""
    if line["event"] == "the agent raised":
        return "may or may not have happened" in line["error"]
    return line["log_level"] != "error"


async def _one(seed):
    simulation = (ConversationSimulation if scenario_of(seed).workload == "conversations" else RunSimulation)(seed)

    def logged(record):
        """The SDK logs what it catches in the background. Only a failed turn is an error that a schedule may cause."""
        simulation.schedule.note(record.levelname, line := record.getMessage())
        simulation.ledger.require(record.levelno < logging.ERROR or "gone to a person" in line, "no surprise", line)

    with (
        tasks_belong_to_processes(),
        mock.patch.object(logging.getLogger("safepoint"), "handle", logged),
        mock.patch("safepoint.apps.worker.worker.random", simulation.random),
        mock.patch("safepoint.sdk.conversation.hosting.random", simulation.random),
    ):
        await simulation.run()
    return Result(seed, simulation.schedule, simulation.ledger)
