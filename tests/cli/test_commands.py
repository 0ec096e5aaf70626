import asyncio
import json

import psutil
import pytest

from safepoint import InvalidArgument
from tests.console.harness import command
from tests.support import otlp
from tests.support.pipeline import cli, consumers, process
from tests.support.waiting import until


async def test_runs_are_listed_and_shown_as_text_and_as_json(sp, settings, pipeline):
    run_id = "[bold]case\x1b[2J"
    async with sp.run(run_id, customer="c-1") as run:
        run.state["card"] = "frozen"
        await run.effect("order", lambda idempotency_key: {"order": 7})
        await run.finish("done")
    await until(lambda: sp.runs(status="completed"))

    commands = (["list"], ["show", run_id], ["history", run_id], ["verify", run_id])
    listed, shown, history, verified = [
        each.json() for each in await asyncio.gather(*(cli(settings, "runs", *each, "--json") for each in commands))
    ]
    assert [(each["id"], each["status"], each["customer"]) for each in listed] == [(run_id, "completed", "c-1")]
    assert (shown["state"], shown["result"], shown["effects"][0]["result"]) == (
        {"card": "frozen"},
        "done",
        {"order": 7},
    )
    assert [each["event"] for each in history] == ["effect_started", "effect_completed", "run_completed"]
    assert verified == {"id": run_id, "ok": True, "records": 4}
    for text in await asyncio.gather(*(cli(settings, "runs", *each) for each in commands[:2])):
        assert "[bold]case\\x1b[2J" in text.out


async def test_a_list_warns_while_the_persister_is_behind(sp, settings):
    async with sp.run("case") as run:
        await run.handoff("fraud", "Summary")
    for listing in (["runs", "list"], ["reviews", "list"], ["calibrate"]):
        stale = await command(settings, *listing, "--json")
        assert (stale.exit_code, json.loads(stale.stdout)) == (0, [])
        assert "the persister has yet to store" in stale.stderr
    async with consumers(settings, "persister"):
        await until(sp.reviews.list)
        await sp._connected().require_all_persisted(60)
        current = await command(settings, "reviews", "list", "--json")
    assert (len(json.loads(current.stdout)), current.stderr) == (1, "")


@pytest.mark.parametrize(
    ("arguments", "advice"),
    [
        (["serve", "gateway", "--tenant", "acme", "--port", "0"], "only for the console"),
        (["runs", "settle", "case", "order", "applied"], "Give --result"),
    ],
)
async def test_an_option_is_neither_ignored_nor_guessed(settings, arguments, advice):
    refused = (await command(settings, *arguments)).exception
    assert isinstance(refused, InvalidArgument)
    assert advice in str(refused)


async def test_serve_all_is_a_process_for_each_consumer_and_all_stop_cleanly(settings):
    with otlp.collector() as collector:
        options = {"env": {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}, "stderr": asyncio.subprocess.PIPE}
        async with process(settings, "-m", "safepoint", "serve", "all", **options) as server:
            names, ready = {"persister", "gate", "hydrator", "tracer"}, set()
            try:
                while not names <= ready:
                    line = await server.stderr.readline()
                    if b'"ready"' in line or not line:
                        ready.add(json.loads(line)["service"])
                children = psutil.Process(server.pid).children()
            finally:
                server.terminate()
                rest = (await server.stderr.read()).decode()
            assert await server.wait() == 0
    assert names <= {each["service"] for each in map(json.loads, rest.splitlines()) if each["event"] == "stopped"}
    assert len(children) >= len(names)
    assert not any(child.is_running() for child in children)


@pytest.mark.slow
async def test_serve_all_names_the_signal_that_killed_a_consumer(settings):
    options = {"env": {"OTEL_TRACES_EXPORTER": "none"}, "stderr": asyncio.subprocess.PIPE}
    async with process(settings, "-m", "safepoint", "serve", "all", "--port", "0", **options) as server:
        try:
            (gate,) = await until(lambda: [c for c in psutil.Process(server.pid).children() if "gate" in c.cmdline()])
            gate.kill()
            await until(lambda: server.returncode is not None, 120)
        finally:
            if server.returncode is None:
                server.terminate()
            logged = (await server.stderr.read()).decode()
    assert "The gate stopped, so the others were stopped too. It got SIGKILL" in logged


async def test_a_hold_is_placed_and_lifted(sp, settings, pipeline):
    async with sp.run("case") as run:
        await run.finish("done")
    for verb, on_hold in (("place", True), ("lift", False)):
        done = await command(settings, "holds", verb, "--run", "case", "--actor", "legal", "--json")
        assert json.loads(done.stdout) == {"on_hold": on_hold}
        assert (await sp.show("case")).on_hold is on_hold
