"""A console on the world's servers in memory, served on loopback, with a supervisor's browser."""

import asyncio
import contextlib

from safepoint.apps.console.app import build_app
from safepoint.core.policy.reviewing import Role
from safepoint.pipeline.runtime.http import listen, serve_http
from tests.console.chromium import chromium_page
from tests.console.harness import console_on, token_for


class Office:
    def __init__(self, world):
        self.world, self.port, self.page = world, 0, None

    async def start(self):
        """Start the console, or start it again on the same port."""
        self._listener = listen("127.0.0.1", self.port)
        self.port = self._listener.getsockname()[1]
        self.address, self._stopping = f"http://127.0.0.1:{self.port}", asyncio.Event()
        self.console = console_on(self.world.sp._connected(), self.address)
        self._serving = asyncio.create_task(serve_http(build_app(self.console.site), self._listener, self._stopping))

    async def stop(self):
        self._stopping.set()
        await self._serving
        self._listener.close()

    async def sign_in(self, name="supervisor", role=Role.REVIEWER, page=None):
        await (page or self.page).goto(f"{self.address}/sign-in?token={token_for(name, role)}")

    async def open(self, path):
        await self.page.goto(self.address + path)


@contextlib.asynccontextmanager
async def office_on(world, program):
    office = Office(world)
    await office.start()
    try:
        async with chromium_page(program) as first:
            tabs = await first.context.browser.new_context()  # A page's own context takes no second tab.
            tabs.set_default_timeout(60_000)
            office.page, failures = await tabs.new_page(), []
            office.page.on("pageerror", failures.append)
            await office.sign_in()
            yield office
            assert failures == []
    finally:
        await office.stop()
