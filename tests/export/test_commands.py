"""`runs export`, `replay` and `audit`, as a user runs them."""

import asyncio
import importlib
import json
import os
import sys

import pytest

from safepoint import Safepoint
from safepoint.adapters import servers
from safepoint.core.names import RunRef
from safepoint.settings import Settings
from safepoint.testing import World
from tests.export.common import SAMPLE, lines
from tests.support.pipeline import consumers, process
from tests.workers.hosting import command

MODULE, TARGET = "tests.export.agent", "tests.export.agent:sp"
HOSTILE = "hi \x1b[2J\u202e [bold]x"
# A list is a refund of its sum, which the customer's own words then do not give away.
CHATS = {"small": [HOSTILE, [15, 5]], "medium": ["hi", [55, 5], [1]], "talk": ["hi"], "large": [[1000, 234]]}
# The command line, in a process that ends at once if it tries to connect to anything.
WITHOUT_NETWORK = """
import os, runpy, sys
sys.addaudithook(lambda event, _: event in ("socket.connect", "socket.getaddrinfo") and os._exit(99))
runpy.run_module("safepoint", run_name="__main__")
"""


@pytest.fixture
def fresh_agent():
    """Imports the agent again, so that its client takes the environment of the moment."""

    def load():
        sys.modules.pop(MODULE, None)
        return importlib.import_module(MODULE)

    yield load
    sys.modules.pop(MODULE, None)


async def converse(sp):
    runs = {}
    for chat, messages in CHATS.items():
        for number, message in enumerate(messages):
            options = {"message_id": f"m{number}", "customer": f"c-{chat}", "labels": {"size": chat}}
            runs[chat] = (await sp.send("support", chat, message, **options)).run
    return runs


def different(output):
    return {each["run"] for each in json.loads(output.out)["runs"] if each["status"] == "different"}


@pytest.fixture
async def offline(fresh_agent, tmp_path, monkeypatch):
    """Gives a function that replays an exported file, and the runs' ids. Reaching for a server fails the test."""
    agent = fresh_agent()
    async with World(agent.sp) as world:
        runs = await converse(world.sp)
        (path := tmp_path / "runs.jsonl").write_text("".join(f"{x.model_dump_json()}\n" for x in await lines(world.sp)))
    monkeypatch.setattr(servers, "server_backend", lambda *_, **__: pytest.fail("It reached for the servers."))
    agent = fresh_agent()
    yield (
        lambda *more, target=TARGET, file=path: command(Settings(), "replay", target, "--file", str(file), *more),
        runs,
    )
    assert agent.paid == []


async def test_a_file_gives_exactly_the_conversations_that_a_changed_rule_touches(offline, monkeypatch):
    replay, runs = offline
    counts = (await replay("--json")).json()
    assert (counts["same"], counts["different"], counts["skipped"]) == (3, 0, 1)

    monkeypatch.setenv("APPROVE_ABOVE", "50")
    changed = await replay("--json", "--recorded")
    assert (changed.status, different(changed)) == (1, {runs["medium"]})
    shown = await replay()
    assert shown.status == 1 and f"Different: {runs['medium']}" in shown.out and "1 different, 2 same" in shown.out
    assert "Turn 2" in shown.out and "awaiting_approval" in shown.out and "Debugging" not in shown.out
    assert "! changed: tool refund\n      made → approval asked\n" in shown.out
    assert (await replay("--label", "size=small")).status == (await replay(runs["talk"])).status == 0


async def test_only_the_arguments_that_changed_are_named(offline, monkeypatch):
    replay, runs = offline
    monkeypatch.setenv("ORDER", "B\x1b2")
    shown = await replay(runs["small"])
    assert shown.status == 1 and '      order: "A1" → "B\\u001b2"\n' in shown.out and "amount:" not in shown.out


async def test_new_wording_is_shown_as_text_and_passes(offline, monkeypatch):
    replay, runs = offline
    monkeypatch.setenv("GREETING", "Howdy")
    shown = await replay(runs["small"])
    assert shown.status == 0 and "customer: hi \\x1b[2J\\u202e [bold]x" in shown.out
    assert any("Hello." in line and "Howdy." in line for line in shown.out.splitlines())
    assert "\x1b[2J" not in shown.out and "\u202e" not in shown.out
    assert (await replay("--recorded", "--json")).json()["reworded"] == 0


async def test_a_file_is_replayed_with_no_settings_and_shows_its_tokens(offline, tmp_path):
    environment = {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "APPROVE_ABOVE": "50"}
    arguments = "replay", TARGET, "--file", "runs.jsonl"
    child = await asyncio.create_subprocess_exec(
        sys.executable,
        "-c",
        WITHOUT_NETWORK,
        *arguments,
        cwd=tmp_path,
        env=environment | {"HOME": str(tmp_path)},
        stdout=asyncio.subprocess.PIPE,
    )
    out = " ".join((await asyncio.wait_for(child.communicate(), 120))[0].decode().split())

    assert child.returncode == 1
    assert "tokens 1,200 in and 30 out 1,200 in and 30 out" in out
    assert "Tokens: 7,200 in and 180 out as recorded, and 7,200 in and 180 out now." in out


async def test_no_client_connects_from_a_thread_of_a_replayed_handler(offline, monkeypatch):
    async def model(message):
        await asyncio.get_running_loop().run_in_executor(None, asyncio.run, Safepoint().__aenter__())

    monkeypatch.setattr(sys.modules[MODULE], "model", model)
    output = await offline[0]()
    assert output.status == 1 and "A replay is running" in output.out


async def test_a_gate_never_passes_on_nothing(offline, tmp_path, monkeypatch):
    replay, runs = offline
    found = (tmp_path / "runs.jsonl").read_text().splitlines(keepends=True)
    (tmp_path / "withheld").write_text("".join(each * 4 if runs["large"] in each else each for each in found))
    (tmp_path / "empty").touch()
    (tmp_path / "cut").write_bytes(SAMPLE.read_bytes()[:-20])
    (tmp_path / "exits.py").write_text("raise SystemExit(0)")
    monkeypatch.setattr(sys, "path", [*sys.path])
    for output, cause in [
        (await replay(file=tmp_path / "empty"), "No run matches"),
        (await replay("--until", "2001-01-01"), "No run matches"),
        (await replay(runs["large"]), "Every run was skipped"),
        (await replay(file=tmp_path / "withheld"), "Most conversations were skipped"),
        (await replay(runs["talk"], "typo"), "has no run 'typo'"),
        (await replay(file=tmp_path / "cut"), "line 3"),
        (await replay(target="nowhere:sp"), "no module"),
        (await replay(target=f"{tmp_path}/exits.py:sp"), "SystemExit"),
        (await command(Settings(), "replay", TARGET), "Say which runs"),
    ]:
        assert output.status == 2 and cause in output.err


async def test_exports_and_replays_from_the_servers_are_in_the_audit_trail(settings, fresh_agent, monkeypatch):
    async def audited(*filters):
        rows = map(json.loads, (await command(settings, "audit", *filters)).out.splitlines())
        return [each for each in rows if each["kind"] == "export"]

    for name, value in settings.as_environment().items():
        monkeypatch.setenv(name, value)
    agent = fresh_agent()
    async with consumers(settings, "persister"):
        async with agent.sp as sp:
            runs = await converse(sp)
            transcript = await sp.transcript(runs["small"])
        exported = await command(settings, "runs", "export", "--since", "1h", "--actor", "ana")
        found = {each["id"]: each for each in map(json.loads, exported.out.splitlines())}
        assert found.keys() == set(runs.values()) and found[runs["small"]]["messages"] == transcript
        assert "\u202e" not in exported.out and exported.err.startswith("Exported 4 run(s). 1 have only")

        monkeypatch.setenv("APPROVE_ABOVE", "5000")
        replayed = await command(settings, "replay", TARGET, "--since", "1h", "--actor", "ci", "--json")
        assert (replayed.status, different(replayed)) == (1, {runs["large"]})
        shown = await command(settings, "replay", TARGET, runs["large"], "--actor", "ci")
        assert "withheld" in shown.out and not any("1234.0" in each.out for each in (exported, replayed, shown))
        assert sorted(agent.paid) == [1, 20, 60]

        start, *rows = await audited()
        assert (start["event"], start["actor"], start["name"][:6]) == ("export_started", "ana", "since=")
        assert {each["run"] for each in rows if each["subject"] == start["id"]} == found.keys()
        assert await audited("--tenant", "other") == []
        async with agent.sp as sp:
            await sp.erase("c-talk")
        key = RunRef("default", runs["talk"]).key
        for rows in (await audited("--customer", "c-talk"), await audited("--run", runs["talk"])):
            assert [(each["event"], each["actor"], each["run_key"]) for each in rows] == [
                ("run_exported", "ana", key),
                ("run_replayed", "ci", key),
            ]

        read, write = os.pipe()
        os.close(read)
        async with process(
            settings, "-m", "safepoint", "runs", "export", stdout=write, stderr=asyncio.subprocess.PIPE
        ) as child:
            os.close(write)
            _, complaint = await asyncio.wait_for(child.communicate(), 120)
        assert (child.returncode, complaint) == (141, b"")
        assert len(await audited("--run", runs["small"])) == 3
