"""Copies of the gateway, in this process or in their own."""

import asyncio
import contextlib
import json

import httpx2
import pytest

from safepoint.core.errors import Unavailable
from safepoint.core.ports import Topic
from safepoint.gateway.app import create_app
from safepoint.gateway.identity import issue_token
from safepoint.gateway.serving import Gateway
from safepoint.gateway.settings import GatewaySettings
from safepoint.sdk.client import setup_of
from tests.gateway.agent import Refusal
from tests.support.pipeline import process

SECRET = "a-secret-that-only-the-tests-use"


def token(tenant="default", name="tester", hours=1, secret=SECRET):
    return issue_token(GatewaySettings(secret=secret), name, tenant, hours)


class Copy(httpx2.AsyncClient):
    """An HTTP client of a gateway that serves from the connected client `sp`."""

    def __init__(self, sp, app=None, **settings):
        settings = GatewaySettings(**{"secret": SECRET} | settings)
        self.app = app or create_app(sp._connected(), settings, setup_of(sp).settings)
        if app:
            app.state.gateway = Gateway(sp._connected(), settings, setup_of(sp).settings.lease_seconds)
        self.backend = sp._connected().backend
        super().__init__(transport=httpx2.ASGITransport(self.app), base_url="http://gateway")

    @contextlib.contextmanager
    def dying(self, *, landed):
        """Its next write is never acknowledged. Yields a function that makes the write reach Kafka late."""
        log, held = self.backend.log, []

        async def append_all(topic, messages):
            assert topic is Topic.CHECKPOINTS
            held.append(messages)
            if landed:
                await land()
            raise Unavailable("The copy died.")

        async def land():
            await type(log).append_all(log, Topic.CHECKPOINTS, held[0])

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(log, "append", lambda topic, *message: append_all(topic, [message]))
            patch.setattr(log, "append_all", append_all)
            yield land
        assert len(held) == 1


@contextlib.contextmanager
def refused(status, code):
    with pytest.raises(Refusal) as caught:
        yield caught
    assert (caught.value.status, caught.value.code) == (status, code), caught.value


@contextlib.asynccontextmanager
async def served(settings, port=0, **env):
    """`safepoint serve gateway`. Yields the process and its address."""
    arguments = ["-m", "safepoint", "serve", "gateway", "--port", port]
    variables = {"SAFEPOINT_GATEWAY_SECRET": SECRET} | env
    async with process(settings, *arguments, env=variables, stderr=asyncio.subprocess.PIPE) as child:
        said = b""
        async with asyncio.timeout(120):
            while b'"listening"' not in (line := await child.stderr.readline()):
                assert line, said.decode()
                said += line
        draining = asyncio.create_task(child.stderr.read())  # Or a full pipe would stop it.
        try:
            yield child, f"http://127.0.0.1:{json.loads(line)['port']}"
        finally:
            draining.cancel()
