"""With Kafka's stock timeouts and our default settings, the loss of one broker of three only delays work."""

import asyncio
import contextlib
import signal

import psutil
import pytest

from safepoint.adapters.kafka.lag import LagReader
from safepoint.adapters.kafka.survey import survey
from safepoint.adapters.kafka.topics import running_copies
from safepoint.admin.migrate import migrate
from safepoint.local.kafka import STOCK_TIMEOUTS
from tests.gateway.copies import Copy, token
from tests.support.kafka import active_controller, closing, kafka_cluster
from tests.support.pipeline import client, consumers
from tests.support.waiting import until


@pytest.mark.slow
@pytest.mark.parametrize("fault", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
async def test_losing_the_broker_that_is_also_the_controller_fails_nothing(new_namespace, fault):
    async with contextlib.AsyncExitStack() as stack:
        cluster = stack.enter_context(kafka_cluster(3, STOCK_TIMEOUTS))
        settings = new_namespace.model_copy(update={"kafka": cluster.settings().kafka, "lease_seconds": 3})
        await migrate(settings, partitions=3)
        await stack.enter_async_context(consumers(settings, "persister", "gate"))
        sp = await stack.enter_async_context(client(settings))
        gateway = await stack.enter_async_context(Copy(sp))
        lag = await stack.enter_async_context(closing(LagReader(settings)))
        runs = [await stack.enter_async_context(sp.run(f"open-{number}")) for number in range(6)]

        @sp.conversation("support")
        async def support(turn):
            return "Hello"

        async def boundary(run, phase):
            run.state["phase"] = phase
            await run.checkpoint("step_completed")
            assert (await run.claim(phase, "a guess", confidence=0.1, evidence=[], wait=60)).status != "pending"

        async def open_in_a_new_client(name):
            async with client(settings, host=False) as new, new.run(name) as run:
                await run.finish(name)

        async def open_by_http(name):
            reply = await gateway.post(f"/v1/runs/{name}/open", headers={"Authorization": f"Bearer {token()}"})
            assert reply.status_code == 200, reply.text

        async def send(chat, phase):
            assert (await sp.send("support", chat, "Hi", message_id=phase, wait=60)).status == "answered"

        async def do_everything(phase):
            await asyncio.gather(
                *(boundary(run, phase) for run in runs),
                *(open_in_a_new_client(f"{phase}-{number}") for number in range(4)),
                *(open_by_http(f"http-{phase}-{number}") for number in range(4)),
                *(send(f"chat-{number}", phase) for number in range(4)),
                lag.lags(),
                survey(settings),
                running_copies(settings, ["persister", "gate"]),
            )

        async def all_are_stored():
            return len(await sp.runs(status="completed")) == 8

        await do_everything("before")
        psutil.Process(active_controller(cluster).pid).send_signal(fault)
        await do_everything("during")
        await until(all_are_stored, 60)
