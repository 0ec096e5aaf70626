"""The console in this process or in its own, and a client that fills in its forms."""

import asyncio
import contextlib
import re
from typing import NamedTuple

import httpx2
from starlette.types import ASGIApp
from typer.testing import CliRunner

from safepoint import Evidence
from safepoint.adapters.memory.link import Link
from safepoint.adapters.memory.log import MemoryKafka, MemoryLog
from safepoint.adapters.servers import server_backend, system_clock
from safepoint.apps.console.app import build_app
from safepoint.apps.console.identity import Viewer, issue_token
from safepoint.apps.console.sessions import Sessions
from safepoint.apps.console.settings import ConsoleSettings
from safepoint.apps.console.visit import Site
from safepoint.cli import main
from safepoint.core.policy.model import Policy
from safepoint.pipeline.runtime.access_list import AccessList
from safepoint.sdk.connection import Connection
from tests.support.pipeline import process
from tests.support.waiting import until

SECRET = "a secret that only these tests know"
ADDRESS = "http://127.0.0.1:8750"  # Never dialled: requests go straight to the application.
EVIDENCE = [Evidence(source="transcript", excerpt="I was charged twice on Tuesday.")]
NO_KAFKA = "127.0.0.1:0"
_SESSIONS_WITHOUT_SERVERS = MemoryKafka(system_clock, partitions=1)


class Console(NamedTuple):
    site: Site
    asgi: ASGIApp


def console_on(connection, address=ADDRESS, tenant="default", kafka=None, **options):
    access = AccessList(kafka or connection.backend.log, connection.background, 60, with_sessions=True)
    site = Site(connection, ConsoleSettings(secret=SECRET, **options), SECRET, address, tenant, Sessions(access))
    return Console(site, build_app(site))


@contextlib.asynccontextmanager
async def console_app(settings, address=ADDRESS, **options):
    connection = Connection(server_backend(settings), Policy())
    kafka = MemoryLog(_SESSIONS_WITHOUT_SERVERS, Link()) if settings.kafka == NO_KAFKA else None
    try:
        yield console_on(connection, address, settings.tenant, kafka, **options)
    finally:
        await connection.close()


@contextlib.asynccontextmanager
async def served(settings, *arguments, **options):
    """`safepoint serve ...` with nothing configured: its process and its sign-in link."""
    async with process(
        settings, "-m", "safepoint", "serve", *arguments, stdout=asyncio.subprocess.PIPE, **options
    ) as child:
        yield child, (await asyncio.wait_for(child.stdout.readline(), 90)).decode().strip()


async def command(settings, *arguments, **env):
    """The command line, without the cost of a new process."""
    return await asyncio.to_thread(CliRunner().invoke, main.app, arguments, env=settings.as_environment() | env)


class Browser(httpx2.AsyncClient):
    def __init__(self, app, address=ADDRESS):
        super().__init__(transport=httpx2.ASGITransport(app.asgi), base_url=address, follow_redirects=True)
        self.site = app.site

    async def who(self):
        """The name, role and tenant that the pages show, if it is signed in."""
        page = (await self.get("/sign-in")).text
        shown = re.search(r"<b><bdi>(.*)</bdi></b>\s*<span>(.*) · <bdi>(.*)</bdi>", page)
        return shown and shown.groups()

    async def submit(self, path, **fields):
        (csrf, *_) = re.findall(r'name="csrf" value="([^"]+)"', (await self.get("/sign-in")).text)
        return await self.post(path, data={"csrf": csrf} | fields)

    async def assess(self, review, text="My own view"):
        return await self.submit(f"/reviews/{review}/assess", text=text)

    async def decide(self, review, decision, **fields):
        return await self.submit(f"/reviews/{review}/decide", decision=decision, **fields)


def token_for(name, role, tenant="default"):
    return issue_token(SECRET, Viewer.lasting(1, name, role, tenant))


@contextlib.asynccontextmanager
async def person(app, name, role, tenant="default"):
    async with Browser(app) as browser:
        link = f"/sign-in?token={token_for(name, role, tenant)}"
        assert (await browser.get(link, follow_redirects=False)).status_code == 303
        yield browser


async def propose(sp, run_id, action=None, tenant=None, **options):
    """The id of a new proposal's review, once the queue has it."""
    async with sp.run(run_id, tenant=tenant) as run:
        await run.propose("resolution", "A duplicate", action=action, confidence=0.7, evidence=EVIDENCE, **options)
    return await review_of(sp, run_id, "proposal", tenant)


async def review_of(sp, run_id, kind, tenant=None):
    return (await until(lambda: sp.reviews.list(run=run_id, kind=kind, tenant=tenant)))[0].id
