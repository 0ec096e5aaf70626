"""The routes of conversations. Streams go over a socket, as the test transport waits for a whole response."""

import asyncio
import contextlib
import json
import logging
from urllib.parse import quote

import fastapi.routing
import httpx2
import pytest
from prometheus_client import generate_latest

from safepoint.core.limits import CUSTOMER_MESSAGE_BYTES_MAX
from safepoint.pipeline.runtime.http import listen, serve_http
from safepoint.sdk.conversation import sending
from safepoint.sdk.conversation.follower import Follower
from tests.gateway.copies import Copy, served, token
from tests.support.pipeline import consumers
from tests.support.waiting import until

ID = "whatsapp:+447700900123/a b%2F"
PATH = f"/v1/conversations/support/{quote(ID, safe='+:')}"


def bearer(**options):
    return {"Authorization": f"Bearer {token(**options)}"}


def host(sp):
    """Register an agent that emits each word of a message. Return the event that lets it past the word "wait"."""
    go_on = asyncio.Event()

    @sp.conversation("support", attempts=1, idle=100)
    async def support(turn):
        for word in turn.message.split(" ")[:10]:
            if word == "fail":
                raise RuntimeError("the password is swordfish")
            await (go_on.wait() if word == "wait" else turn.emit(word[:10]))
        return turn.message[:20]

    return go_on


@pytest.fixture
def go_on(world):
    return host(world.sp)


@pytest.fixture
def http(copies):
    copies[0].headers.update(bearer())
    return copies[0]


async def say(http, message, message_id="m1", **body):
    return await http.post(f"{PATH}/messages", json={"message": message, "message_id": message_id} | body)


def problem(response):
    return response.status_code, response.json()["error"]["code"]


@contextlib.asynccontextmanager
async def on_a_socket(world, **settings):
    app, stopping = Copy(await world.client(), **settings).app, asyncio.Event()
    with listen("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(serve_http(app, listener, stopping))
        try:
            async with client_of(f"http://127.0.0.1:{listener.getsockname()[1]}") as http:
                yield http, app.state.gateway
        finally:
            stopping.set()
            await serving


def client_of(address):
    return httpx2.AsyncClient(base_url=address, headers=bearer(), trust_env=False, timeout=None)


class Stream:
    def __init__(self, response):
        self.last_id = None
        self._pieces, self._buffer = response.aiter_bytes(), b""

    async def block(self):
        """Return the fields up to the next blank line, or None at the stream's end."""
        while b"\n\n" not in self._buffer:
            if (piece := await asyncio.wait_for(anext(self._pieces, None), 60)) is None:
                return None
            self._buffer += piece
        block, self._buffer = self._buffer.split(b"\n\n", 1)
        return dict(line.split(": ", 1) for line in block.decode().split("\n"))

    async def take(self, count):
        events = []
        while len(events) < count:
            if "event" in (fields := await self.block()):
                events.append((fields["event"], json.loads(fields["data"])))
                self.last_id = fields.get("id", self.last_id)
        return events


@contextlib.asynccontextmanager
async def events(http, **options):
    async with http.stream("GET", f"{PATH}/events", **options) as response:
        assert (response.status_code, response.headers["content-type"]) == (200, "text/event-stream; charset=utf-8")
        stream = Stream(response)
        assert await stream.take(1) == [("start", None)]
        yield stream


async def test_a_host_answers_a_message_once(world, http, copies, go_on):
    first = (await say(http, "hello", customer="c-1", labels={"channel": "sms"})).json()
    assert first == {"status": "answered", "value": "hello", "run": first["run"]}
    copies[1].headers.update(bearer())
    assert (await say(copies[1], "hello")).json() == first
    assert (await world.sp.send("support", ID, "hello", message_id="m1")).run == first["run"]
    assert (await world.sp.show(first["run"])).customer == "c-1"
    assert (await http.get(f"/v1/runs/{first['run']}/transcript")).json() == {
        "transcript": [{"role": "user", "content": "hello"}, {"role": "assistant", "content": "hello"}]
    }


async def test_a_turn_is_interrupted_and_its_conversation_ended(world, http, go_on):
    assert (await http.post(f"{PATH}/end")).json() == {"run": None}
    assert (await http.post(f"{PATH}/interrupt")).status_code == 200
    pending = (await say(http, "hello wait", wait=0)).json()
    assert pending["status"] == "pending"
    await world.settle()
    assert (await http.post(f"{PATH}/interrupt", json={"heard": 2})).status_code == 200
    assert (await say(http, "hello wait")).json()["status"] == "interrupted"
    assert (await http.post(f"{PATH}/end")).json() == {"run": pending["run"]}
    await world.settle()
    assert await world.sp.status(pending["run"]) == "completed"
    assert (await world.sp.transcript(pending["run"]))[-1] == {"role": "assistant", "content": "he"}


async def test_a_failed_turns_error_stays_inside(http, go_on):
    response = await say(http, "fail")
    assert (response.json()["status"], "swordfish" in response.text) == ("failed", False)


async def test_the_largest_message_is_accepted(http, go_on):
    largest = "x" * (CUSTOMER_MESSAGE_BYTES_MAX - len('""'))
    assert problem(await say(http, largest + "x")) == (413, "message_too_large")
    assert (await say(http, largest)).json()["status"] == "answered"


async def test_refusals_never_name_the_conversation(world, http, go_on, monkeypatch, caplog, capsys):
    caplog.set_level(logging.DEBUG, "safepoint")
    await say(http, "hello", customer="c-1")
    await say(http, "wait", "m2", wait=0)
    refusals = [
        (await say(http, "other"), 409, "message_conflict"),
        (await say(http, "hello", "m3", customer="c-2"), 409, "customer_mismatch"),
        (await say(http, None, "m3"), 422, "invalid_argument"),
        (await say(http, "hello", "m3", wait=31), 422, "invalid_argument"),
        (await http.post(f"{PATH}/interrupt", json={"heard": True}), 422, "invalid_argument"),
        (await http.post(f"{PATH}{'x' * 600}/end"), 422, "invalid_argument"),
        (await http.get(f"{PATH}/events", params={"after": "7"}), 422, "invalid_argument"),
        (await http.get(f"{PATH.replace('support', 'a%20b')}/events"), 422, "invalid_argument"),
        (await http.get(f"{PATH}/events", headers={"Authorization": ""}), 401, "unauthorized"),
        (await http.get(f"{PATH}/messages"), 405, "method_not_allowed"),
    ]
    monkeypatch.setattr(sending, "MESSAGES_WAITING_MAX", 1)
    refusals.append((await say(http, "hello", "m3"), 409, "conversation_full"))
    await world.stop("kafka")
    refusals.append((await say(http, "hello", "m4"), 503, "unavailable"))
    await world.start("kafka")
    assert [problem(response) for response, *_ in refusals] == [(status, code) for _, status, code in refusals]
    logged = [each.getMessage() for each in caplog.records if not each.name.startswith("httpx")]
    seen = [each[0].text for each in refusals], logged, capsys.readouterr(), generate_latest(), await world.spans()
    assert "7700900123" not in repr(seen)


async def test_another_tenant_has_another_conversation(http, go_on):
    run = (await say(http, "hello")).json()["run"]
    http.headers.update(bearer(tenant="other"))
    assert problem(await http.get(f"/v1/runs/{run}/transcript")) == (404, "run_not_found")
    assert (await say(http, "another")).json()["value"] == "another"


async def test_events_resume_from_their_last_id(world, go_on):
    async with on_a_socket(world) as (http, _):
        async with events(http) as stream:
            start = stream.last_id
            await say(http, "a\n\u2028 b wait", wait=0)
            assert await stream.take(1) == [("chunk", "a\n\u2028")]
        async with events(http, headers={"Last-Event-ID": stream.last_id}, params={"after": start}) as stream:
            assert await stream.take(1) == [("chunk", "b")]
            await http.post(f"{PATH}/interrupt")
            await say(http, "c", "m2")
            assert await stream.take(3) == [("restart", None), ("chunk", "c"), ("reply", "c")]
        await world.advance(101)
        async with events(http, params={"after": start}) as stream:
            assert await stream.take(1) == [("reply", "c")]


async def test_a_stream_is_kept_alive_until_its_token_expires(world, monkeypatch):
    monkeypatch.setattr(fastapi.routing, "_PING_INTERVAL", 1000)
    async with on_a_socket(world) as (http, _), events(http, headers=bearer(hours=1)) as stream:
        await world.advance(1001)  # Also past the time that a request's body may take.
        assert await stream.block() == {"": "ping"}
        await world.advance(2600)
        while (block := await stream.block()) is not None:
            assert block == {"": "ping"}


async def test_streams_are_bounded_and_a_disconnect_frees_one(world):
    async with on_a_socket(world, streams_at_once=1) as (http, gateway):
        async with events(http):
            assert problem(await http.get(f"{PATH}/events")) == (503, "overloaded")
            assert world._servers.redis.chunk_subscribers
        await until(lambda: not gateway.streams and not world._servers.redis.chunk_subscribers)
        async with events(http):
            assert len(gateway.streams) == 1


async def test_a_failure_in_a_stream_is_its_last_event(world, monkeypatch):
    async def fail(*_):
        raise RuntimeError(ID)

    async with on_a_socket(world) as (http, _), events(http) as stream:
        monkeypatch.setattr(Follower, "follow", fail)
        ((kind, data),) = await stream.take(1)
        assert (kind, data["error"]["code"], ID in repr(data)) == ("problem", "internal", False)
        assert await stream.block() is None


async def test_a_served_gateway_streams_a_turn_and_ends_the_stream_as_it_stops(settings, sp):
    go_on = host(sp)
    async with (
        consumers(settings, "persister"),
        served(settings) as (gateway, address),
        client_of(address) as http,
        events(http) as stream,
    ):
        reply = asyncio.create_task(say(http, "a wait b c"))
        assert await stream.take(1) == [("chunk", "a")]
        go_on.set()
        assert await stream.take(3) == [("chunk", "b"), ("chunk", "c"), ("reply", "a wait b c")]
        assert (await reply).json()["value"] == "a wait b c"
        gateway.terminate()
        while await stream.block() is not None:  # A stream that is cut off, and not ended, raises here.
            pass
        assert await gateway.wait() == 0
