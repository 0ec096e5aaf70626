"""Clients that are slow or stop cost a server bounded memory and time, and keep nobody else out."""

import asyncio
import contextlib

import pytest
from starlette.applications import Starlette
from starlette.responses import Response
from starlette.routing import Route

from safepoint.pipeline.runtime import connections, endpoints, http, uploads
from safepoint.pipeline.runtime.health import Health
from tests.gateway.copies import Copy, token
from tests.support.slow_clients import SlowClients
from tests.support.waiting import until

KIB = 1024


@contextlib.asynccontextmanager
async def serving(app=None, **options):
    async def echo_size(request):
        return Response(str(len(await request.body())))

    routes = [
        Route("/", echo_size, methods=["POST"]),
        Route("/unread", lambda _: Response(), methods=["POST"]),
        Route("/large", lambda _: Response(bytes(32 * KIB * KIB))),
    ]
    stopping = asyncio.Event()
    with http.listen("127.0.0.1", 0) as listener:
        task = asyncio.create_task(http.serve_http(app or Starlette(routes=routes), listener, stopping, **options))
        try:
            async with SlowClients(listener.getsockname()[1]) as clients:
                yield clients
        finally:
            stopping.set()
            await task


@pytest.mark.parametrize(
    "sent",
    [
        b"",
        b"POST / HTTP/1.1\r\nHost: x\r\nX: ",
        b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 0\r\n\r\nPOST / HTTP/1.1\r\nX: ",
        b"POST /unread HTTP/1.1\r\nHost: x\r\nContent-Length: 99999\r\n\r\n",
        b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 99999\r\n\r\n",
    ],
    ids=["nothing", "headers", "a second request's headers", "a body that was answered", "a body"],
)
async def test_an_unfinished_request_is_cut_off_though_it_trickles(monkeypatch, sent):
    monkeypatch.setattr(connections, "HEADERS_SECONDS", 0.2)
    monkeypatch.setattr(http, "BODY_SECONDS", 0.2)
    async with serving(timeout_keep_alive=600) as clients:
        client = await clients.send(sent, trickle=bool(sent))
        await until(lambda: client.is_closed)
    assert (b" 408 " in client.received) == sent.startswith(b"POST / HTTP/1.1\r\nHost: x\r\nContent-Length: 9")


async def test_a_slow_handler_and_an_idle_connection_outlast_the_deadline_for_headers(monkeypatch):
    monkeypatch.setattr(connections, "HEADERS_SECONDS", 0.5)
    released = asyncio.Event()

    async def wait(request):
        await released.wait()
        return Response()

    async with serving(Starlette(routes=[Route("/", wait)]), timeout_keep_alive=600) as clients:
        client = await clients.send(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
        for _ in range(2):
            silent = await clients.send(b"")
            await until(lambda: silent.is_closed)  # noqa: B023
            released.set()
        assert (client.status, client.is_closed) == (200, False)


async def test_the_oldest_unfinished_requests_make_room_for_a_new_one(monkeypatch):
    monkeypatch.setattr(connections, "AWAITING_HEADERS_MAX", 3)
    monkeypatch.setattr(connections, "HEADERS_SECONDS", 600)
    monkeypatch.setattr(uploads, "UNFINISHED_BODIES_MAX", 1)
    async with serving() as clients:
        silent = [await clients.send(b"") for _ in range(5)]
        await until(lambda: [each.is_closed for each in silent] == [True, True, False, False, False])
        slow = [await clients.upload("/", 100, unsent=1) for _ in range(3)]
        await until(lambda: [each.status for each in slow].count(503) == 2)
        assert await (await clients.upload("/", 100)).answered() == 200


async def test_a_client_that_stops_reading_is_dropped(monkeypatch):
    monkeypatch.setattr(connections, "UNREAD_RESPONSE_SECONDS", 0.1)
    lost = asyncio.Event()

    class Watched(connections.TimedProtocol):
        def connection_lost(self, exc):
            lost.set()
            super().connection_lost(exc)

    async with serving(http=Watched, timeout_keep_alive=600) as clients:
        client = await clients.send(b"GET /large HTTP/1.1\r\nHost: x\r\n\r\n", reads=False)
        await until(lost.is_set)
        assert not client.received


async def test_slow_uploads_fill_only_their_share_of_the_gateway_and_give_way(world, monkeypatch):
    monkeypatch.setattr(uploads, "BODIES_BYTES_MAX", 4096 * KIB)
    path, headers = "/v1/runs/x/checkpoint", {"Authorization": f"Bearer {token()}", "Content-Type": "application/json"}
    async with serving(Copy(await world.client()).app, has_uploads=True) as clients:
        slow = [await clients.upload(path, 1000 * KIB, headers, unsent=10) for _ in range(12)]
        await until(lambda: [each.status for each in slow].count(503) >= 9)
        assert b'"overloaded"' in await until(lambda: b"".join(each.received for each in slow))
        assert await (await clients.upload(path, KIB, headers)).answered() == 422  # It was read, and is only spaces.
        monkeypatch.setattr(uploads, "_SLOW_SECONDS", 0)
        assert await (await clients.upload(path, 1000 * KIB, headers)).answered() == 422


async def test_answered_bodies_leave_the_total_and_one_body_may_be_over_it(monkeypatch):
    monkeypatch.setattr(uploads, "BODIES_BYTES_MAX", 512 * KIB)
    async with serving() as clients:
        assert [await (await clients.upload("/", 600 * KIB)).answered() for _ in range(3)] == [200] * 3


async def test_stalled_clients_keep_no_probe_from_the_health_port_and_are_cut_off(monkeypatch):
    monkeypatch.setattr(endpoints, "_REQUEST_SECONDS", 600)
    with endpoints.serving_endpoints("127.0.0.1", 0, Health()) as port:
        async with SlowClients(port) as clients:
            stalled = [await clients.send(b"GET /healthz HTTP/1.1\r\nX: ") for _ in range(40)]
            assert await (await clients.send(b"GET /healthz HTTP/1.0\r\n\r\n")).answered() == 200
            await until(lambda: sum(each.is_closed for each in stalled) >= 8)
            monkeypatch.setattr(endpoints, "_REQUEST_SECONDS", 0.2)
            trickling = await clients.send(b"GET /healthz HTTP/1.1\r\nX: ", trickle=True)
            await until(lambda: trickling.is_closed)
