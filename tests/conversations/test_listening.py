"""`sp.listen`: each reply once, its chunks before it, and a restart for chunks that no reply stands behind."""

import asyncio
import base64
import contextlib
import re

import pytest

from safepoint import InvalidArgument, Policy, Safepoint, Utterance
from safepoint.core.errors import Unavailable
from safepoint.sdk.conversation import chunks
from safepoint.testing import World
from tests.conversations.desk import Chat
from tests.support.waiting import until


class Ear:
    def __init__(self, utterances):
        self.all = []
        self.task = asyncio.create_task(self._collect(utterances))

    async def _collect(self, utterances):
        async for each in utterances:
            self.all.append(each)

    async def hears(self, *expected):
        """Wait for exactly these, from the start. A chunk is its value, and a reply is its value in a list."""
        await until(lambda: len(self.all) >= len(expected) or self.task.done(), 10)
        words = [{"chunk": each.value, "reply": [each.value], "restart": ...}[each.kind] for each in self.all]
        assert words == list(expected)


@pytest.fixture
async def listen(world):
    ears = []

    def start(after=None, sp=None):
        ears.append(Ear((sp or world.sp).listen("support", "chat-1", after)))
        return ears[-1]

    yield start
    for ear in ears:
        ear.task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await ear.task


@pytest.fixture
def go_on():
    return asyncio.Event()


@pytest.fixture
def agent(world, go_on):
    """It emits each word of the message and replies with the message, but obeys the words in capitals."""
    failures = []

    @world.sp.conversation("support", attempts=2, idle=100)
    async def support(turn):
        for word in turn.message.split():
            if word == "WAIT":
                await go_on.wait()
            elif word == "FAIL" or (word == "STUMBLE" and not failures):
                failures.append(word)
                raise RuntimeError
            elif word == "HUSH":
                return None
            elif word.islower():
                turn.emit(word)
        return turn.message


pytestmark = pytest.mark.usefixtures("agent")


def hot_of(sp):
    return sp._connected().backend.hot


@pytest.mark.parametrize("is_elsewhere", [False, True])
async def test_an_instant_turns_chunks_come_before_its_reply(world, chat, listen, is_elsewhere):
    ear = listen(sp=await world.client() if is_elsewhere else None)
    await chat.say("a b")
    await chat.say("c")
    await ear.hears("a", "b", ["a b"], "c", ["c"])
    assert all(isinstance(each, Utterance) and re.fullmatch(r"[\w-]+", each.cursor) for each in ear.all)


async def test_a_reply_waits_for_chunks_that_its_record_overtook(world, chat, listen, go_on, monkeypatch):
    add = hot_of(world.sp).add_chunks

    async def late_and_twice(*batch):
        await go_on.wait()
        return await add(*batch) and await add(*batch)

    monkeypatch.setattr(hot_of(world.sp), "add_chunks", late_and_twice)
    ear = listen(sp=await world.client())
    await chat.say("a b", wait=0)
    await world.advance(1.1)
    go_on.set()
    await ear.hears("a", "b", ["a b"])


async def test_a_reply_comes_though_its_chunks_never_do(world, chat, listen, go_on, monkeypatch):
    async def lost(*_):
        await go_on.wait()
        raise Unavailable("Redis is stopped.")

    monkeypatch.setattr(hot_of(world.sp), "add_chunks", lost)
    ear = listen()
    await chat.say("a b", wait=0)
    await world.settle()
    go_on.set()
    await world.advance(3)
    await ear.hears(["a b"])


async def test_it_starts_with_the_run_that_is_open_when_it_is_called(world, chat):
    await chat.say("earlier")
    await world.advance(101)
    await chat.say("a")
    utterances = world.sp.listen("support", "chat-1")
    await chat.say("b")
    await world.advance(101)
    await chat.say("c")
    ear = Ear(utterances)
    await ear.hears(["a"], "b", ["b"], "c", ["c"])
    ear.task.cancel()


async def test_the_next_runs_chunks_come_without_a_poll(world, chat, listen):
    ear = listen(sp=await world.client())
    await chat.say("a")
    for _ in range(9):  # Its polls grow seconds apart.
        await world.advance(10.8)
    await world.advance(3)  # The run ends between two of them.
    await chat.say("b WAIT", wait=0)
    await world.settle()
    assert [each.value for each in ear.all] == ["a", "a", "b"]


async def test_every_cursor_gives_each_later_reply_once(world, chat, listen):
    ear = listen()
    await chat.say("a b")
    await world.advance(101)
    await chat.say("c HUSH")
    await chat.say("d")
    await ear.hears("a", "b", ["a b"], "c", ..., "d", ["d"])
    other = await world.client()
    rests = [[["a b"], ["d"]]] * 2 + [[["d"]], [..., ["d"]], [["d"]], [["d"]], []]
    later = [listen(each.cursor, other) for each in ear.all]
    await chat.say("e")
    for resumed, rest in zip(later, rests, strict=True):
        await resumed.hears(*rest, "e", ["e"])


async def test_a_turn_in_hand_is_resumed_after_a_chunk_or_joined_from_its_start(world, chat, listen, go_on):
    ear = listen()
    await chat.say("a b WAIT c", wait=0)
    await ear.hears("a", "b")
    resumed, joined = listen(ear.all[0].cursor, await world.client()), listen()
    await resumed.hears("b")
    go_on.set()
    await resumed.hears("b", "c", ["a b WAIT c"])
    await joined.hears("a", "b", "c", ["a b WAIT c"])


async def test_a_retry_and_a_failure_restart(world, chat, listen):
    ear = listen()
    await world.settle()
    await chat.say("a STUMBLE", wait=0)
    await world.advance(1)
    await ear.hears("a", ..., "a", ["a STUMBLE"])
    await listen(ear.all[0].cursor).hears(..., ["a STUMBLE"])
    await chat.say("FAIL", wait=0)
    await world.advance(1)
    await chat.say("b FAIL", wait=0)
    await world.advance(1)
    await chat.say("c")
    await until(lambda: ear.all[-1].value == "c" and ear.all[-1].kind == "reply")
    # The last attempt's chunk is left out if the turn is known to have failed by then.
    assert [each.value for each in ear.all[4:]] in (["b", None, "c", "c"], ["b", None, "b", None, "c", "c"])


async def test_a_crash_restarts(world, chat, listen, go_on):
    ear = listen(sp=await world.client())
    await chat.say("a WAIT", wait=0)
    await ear.hears("a")
    await world.crash()
    await world.advance(60)
    await ear.hears("a", ..., "a")
    go_on.set()
    await ear.hears("a", ..., "a", ["a WAIT"])


async def test_an_interruption_restarts_only_after_chunks(world, chat, listen):
    ear = listen()
    for message in ("WAIT", "a WAIT"):
        await chat.say(message, wait=0)
        await world.settle()
        await chat.interrupt()
    await chat.say("b")
    await ear.hears("a", ..., "b", ["b"])


async def test_a_gap_ends_the_attempts_chunks(world, chat, listen, go_on):
    await chat.say("a WAIT b", wait=0)
    await world.settle()
    world._servers.redis.chunks.items.clear()
    ear = listen()
    await world.settle()
    go_on.set()
    await chat.say("c")
    await ear.hears(["a WAIT b"], "c", ["c"])


@pytest.mark.parametrize("how", ["cancel", "erase"])
async def test_a_run_that_is_cut_off_loses_its_chunks(world, chat, listen, how):
    ear = listen(sp=await world.client())
    await chat.say("a", customer="c-1")
    run = (await chat.say("b WAIT", wait=0)).run
    await ear.hears("a", ["a"], "b")
    await (world.sp.cancel(run) if how == "cancel" else world.sp.erase("c-1"))
    assert not world._servers.redis.chunks.items
    await world.advance(2)
    await chat.say("c")
    await ear.hears("a", ["a"], "b", ..., "c", ["c"])
    await listen(ear.all[0].cursor).hears(["a"] if how == "cancel" else ..., ["c"])


@pytest.mark.parametrize("part", ["kafka", "redis", "postgres"])
async def test_it_rides_out_an_outage(world, chat, listen, part):
    await chat.say("a")
    other = await world.client()
    await world.stop(part)
    ear = listen(sp=other)
    await world.advance(2)
    await world.start(part)
    await chat.say("b")
    await ear.hears(["a"], "b", ["b"])


async def test_a_turn_goes_on_without_redis(world, chat, listen, go_on):
    ear = listen(sp=await world.client())
    reply = chat.start("a WAIT b")
    await ear.hears("a")
    await world.stop("redis")
    go_on.set()
    assert (await reply).status == "answered"
    await world.advance(1)
    await ear.hears("a", ["a WAIT b"])


async def test_chunks_past_the_limit_are_dropped(chat, listen, monkeypatch):
    monkeypatch.setattr(chunks, "_ATTEMPT_BYTES_MAX", 10)
    monkeypatch.setattr(chunks, "_BATCH_BYTES_MAX", 1)
    ear = listen()
    await chat.say("a b long c")
    await ear.hears("a", "b", ["a b long c"])


async def test_a_turn_without_chunks_adds_none(world, chat):
    await chat.say("NOTHING")
    assert not world._servers.redis.chunks.items


async def test_a_bad_cursor_is_refused_at_once(world, chat, listen):
    ear = listen()
    await chat.say("NOTHING")
    await ear.hears(["NOTHING"])
    good = ear.all[0].cursor
    for id, cursor in [("chat-2", good), *(("chat-1", bad) for bad in ("", 7, "2" + good[1:], good[:-1], good + "\n"))]:
        with pytest.raises(InvalidArgument, match="not a cursor of this conversation"):
            await anext(world.sp.listen("support", id, cursor))
    with pytest.raises(InvalidArgument, match="not a cursor"):
        await anext(world.sp.listen("support", "chat-1", good, tenant="another"))


async def test_chunks_from_a_thread_are_encrypted_and_listening_ends_with_the_client():
    sp = Safepoint(policy=Policy(), encryption_keys=f"k1:{base64.b64encode(bytes(32)).decode()}")

    @sp.conversation("support")
    async def support(turn):
        await asyncio.to_thread(turn.emit, {"text": "a secret"})
        return "done"

    async with World(sp) as world:
        ear = Ear(sp.listen("support", "chat-1"))
        await Chat(sp).say("hello")
        await ear.hears({"text": "a secret"}, ["done"])
        ((batches, _),) = world._servers.redis.chunks.items.values()
        assert [batch[:4] for _, _, batch in batches] == [b'"k1.']
    await asyncio.wait_for(ear.task, 10)
    assert not world._servers.redis.chunk_subscribers
