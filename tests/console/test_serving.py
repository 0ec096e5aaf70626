import asyncio
import signal
import socket

import httpx2
import psutil
import pytest

from safepoint import ConfigError
from safepoint.apps.console import freshness, server
from safepoint.apps.console import settings as console_settings
from safepoint.apps.console.server import serve_console
from safepoint.apps.console.settings import ConsoleSettings
from safepoint.cli.serve import _print_link
from tests.console.harness import EVIDENCE, SECRET
from tests.support.otlp import collector
from tests.support.pipeline import consumers, process
from tests.support.waiting import until


@pytest.fixture
def busy_port():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        yield taken.getsockname()[1]


async def test_a_busy_default_port_is_given_up_only_when_nobody_expects_it(unused_servers, busy_port, monkeypatch):
    monkeypatch.setattr(console_settings, "DEFAULT_PORT", busy_port)
    stopping, links = asyncio.Event(), []
    stopping.set()
    await serve_console(unused_servers, ConsoleSettings(), "default", stopping, links.append)
    (link,) = map(httpx2.URL, links)
    assert link.host == "127.0.0.1"
    assert link.port != busy_port
    for chosen in (ConsoleSettings(port=busy_port), ConsoleSettings(secret=SECRET)):
        with pytest.raises(ConfigError, match=f"port {busy_port}"):
            await serve_console(unused_servers, chosen, "default", stopping, links.append)
    await serve_console(unused_servers, ConsoleSettings(secret=SECRET, port=0), "default", stopping, links.append)
    assert len(links) == 1  # With a secret, a link in the log would let its readers in.


async def test_a_console_of_ones_own_on_a_frozen_copy_signs_in_without_kafka(unused_servers, monkeypatch):
    async def is_frozen(_):
        return True

    monkeypatch.setattr(server, "detach_if_frozen", is_frozen)
    stopping, links = asyncio.Event(), []
    console = ConsoleSettings(port=0)
    serving = asyncio.create_task(serve_console(unused_servers, console, "default", stopping, links.append))
    try:
        (link,) = map(httpx2.URL, await until(lambda: links))
        async with httpx2.AsyncClient(trust_env=False, timeout=60) as browser:
            assert (await browser.get(link)).status_code == 303
            assert 'action="/sign-out"' in (await browser.get(link.join("/sign-in"))).text
    finally:
        stopping.set()
        await serving


@pytest.mark.parametrize(("is_terminal", "printed"), [(True, "\nOpen the console: LINK\n\n"), (False, "LINK\n")])
def test_the_sign_in_link_is_named_in_a_terminal_and_bare_for_a_script(capsys, monkeypatch, is_terminal, printed):
    monkeypatch.setattr("sys.stdout.isatty", lambda: is_terminal)
    _print_link("LINK")
    assert capsys.readouterr().out == printed


async def test_lists_say_when_the_persister_is_behind_and_stop_once_it_has_caught_up(sp, settings, monkeypatch):
    monkeypatch.setattr(freshness, "_PATIENCE_SECONDS", 0.05)
    async with sp.run("case") as run:
        await run.handoff("fraud", "Summary")
    stopping, links = asyncio.Event(), []
    serving = asyncio.create_task(serve_console(settings, ConsoleSettings(port=0), "default", stopping, links.append))
    try:
        (link,) = map(httpx2.URL, await until(lambda: links))
        async with httpx2.AsyncClient(trust_env=False, follow_redirects=True, timeout=60) as browser:

            async def says(text, path="/"):
                return text in (await browser.get(link.join(path))).text

            async def caught_up():
                return await says("fraud") and not await says("may be out of date")

            await browser.get(link)
            await until(lambda: says("may be out of date"))
            assert not await says("Nothing is waiting here")
            assert await says("may be out of date", "/runs")
            assert await says("may be out of date", "/calibration")
            async with consumers(settings, "persister"):
                await until(caught_up)
    finally:
        stopping.set()
        await serving


@pytest.mark.slow
async def test_the_consumers_outlive_a_console_that_cannot_listen(sp, settings, busy_port, tmp_path):
    log = tmp_path / "log"
    with log.open("w") as output, collector() as traces:
        env = {"OTEL_EXPORTER_OTLP_ENDPOINT": traces.url}
        command = ["-m", "safepoint", "serve", "all", "--port", busy_port]
        async with process(settings, *command, stderr=output, env=env) as parent:
            try:
                await until(lambda: "The consumers carry on" in log.read_text(), 120)
                children = psutil.Process(parent.pid).children()
                async with sp.run("case") as run:
                    verdict = await run.claim("intent", "billing", confidence=0.9, evidence=EVIDENCE, wait=120)
                assert verdict.status == "committed"
            finally:
                parent.send_signal(signal.SIGTERM)
                await asyncio.wait_for(parent.wait(), 60)
    assert parent.returncode == 0
    assert not psutil.wait_procs(children, timeout=30)[1]
    assert f"port {busy_port}" in log.read_text()
