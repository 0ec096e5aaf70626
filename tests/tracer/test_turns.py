"""The shape of a conversation's trace: each turn is a span, with its calls under it."""

import asyncio
import contextlib
import functools

import pytest

from safepoint import EffectRejected
from safepoint.sdk.conversation.model_calls import request_attributes, response_attributes
from tests.conversations.desk import Chat, decide
from tests.tracer.reading import SECRET, edges, seconds, whole_trace

TURN = "invoke_agent support"
COMPLETION = {
    "object": "chat.completion",
    "model": "small-1",
    "choices": [{"message": {"content": SECRET}}],
    "usage": {"prompt_tokens": 90, "completion_tokens": 7, "prompt_tokens_details": {"cached_tokens": 64}},
}


@pytest.fixture
def chat(world):
    return Chat(world.sp, id=SECRET)


def named(spans, name):
    return [span for span in spans if span.name == name]


def operations(spans):
    return [span.name for span in spans if "gen_ai.operation.name" in span.attributes]


def gen_ai(attributes):
    return {key.removeprefix("gen_ai."): value for key, value in attributes.items() if key.startswith("gen_ai.")}


async def search(own, wait=0):
    own.mark("GET search")
    await asyncio.sleep(wait)
    return {"model": SECRET}


async def test_a_turn_has_its_model_and_tool_calls_under_it(world, chat, own):
    @world.sp.tool
    async def refund(card: str) -> str:
        own.mark("POST refund")
        await asyncio.sleep(20)
        return card

    @world.sp.tool(read_only=True)
    async def orders() -> str:
        own.mark("GET orders")
        return SECRET

    async def model():
        own.mark("POST model")
        await asyncio.sleep(10)
        return COMPLETION

    @world.sp.conversation("support")
    async def support(turn):
        own.mark("thinking")
        await turn.call(model)
        await turn.call(search, own)
        await orders()
        await refund(SECRET)
        await refund(unknown=SECRET)
        await turn.checkpoint("noted")
        return SECRET

    with own.span("POST /chat") as request:
        reply = await chat.say(SECRET, customer=SECRET, labels={"channel": "web"}, wait=0)
    own.exporter.clear()
    await world.advance(10)
    await world.advance(20)
    spans = await whole_trace(world)
    assert sorted(edges(spans)) == sorted(
        [
            ("run_started", "message_received"),
            ("run_started", TURN),
            (TURN, "turn_started"),
            ("turn_started", "tool_requested"),
            ("turn_started", "effect_started"),
            (TURN, "chat small-1"),
            (TURN, "call search"),
            (TURN, "execute_tool orders"),
            (TURN, "execute_tool refund"),
            (TURN, "tool_requested"),  # Its arguments do not fit, so nothing ran.
            (TURN, "noted"),
        ]
    )
    assert own.parents(spans)[-3:] == [
        ("GET search", "call search"),
        ("GET orders", "execute_tool orders"),
        ("POST refund", "execute_tool refund"),
    ]
    assert set(operations(spans)) == {TURN, "chat small-1", "execute_tool orders", "execute_tool refund"}
    (turn,), (call,), (tool,) = (named(spans, each) for each in (TURN, "chat small-1", "execute_tool refund"))
    assert [round(seconds(each)) for each in (turn, call, tool)] == [30, 10, 20]
    assert [each.attributes["safepoint.label.channel"] for each in (turn, call, tool)] == ["web"] * 3
    assert turn.links == ((f"{request.context.trace_id:032x}", f"{request.context.span_id:016x}"),)
    assert gen_ai(turn.attributes) == {
        "conversation.id": reply.run,
        "operation.name": "invoke_agent",
        "agent.name": "support",
    }
    assert gen_ai(call.attributes)["usage.input_tokens"] == 90
    assert gen_ai(tool.attributes)["tool.name"] == "refund"


async def test_an_approved_call_and_each_retry_hang_from_the_turn_that_asked(world, chat, own):
    failures = [TimeoutError(SECRET)]

    @world.sp.tool(approve=True, idempotent=True)
    async def refund() -> None:
        own.mark("POST refund")
        await asyncio.sleep(10)
        if failures:
            raise failures.pop()

    @world.sp.conversation("support")
    async def support(turn):
        return "Done." if turn.event else (await refund()).status

    await chat.say("Refund me.")
    await world.advance(86_400)
    await decide(world.sp)
    for _ in range(3):
        await world.advance(10)
    spans = await whole_trace(world)
    (asked, _), calls = named(spans, TURN), named(spans, "execute_tool refund")
    assert [(each.parent_id, each.attributes.get("error.type")) for each in calls] == [
        (asked.span_id, "TimeoutError"),
        (asked.span_id, None),
    ]
    assert len({each.attributes["gen_ai.tool.call.id"] for each in calls}) == 1
    assert [f"{each.parent.span_id:016x}" for each in own.exporter.get_finished_spans()] == [
        each.span_id for each in calls
    ]
    assert {(TURN, "approval_requested"), ("turn_started", "run_parked")} <= set(edges(spans))


@pytest.mark.parametrize("answer", ["paid", EffectRejected("No.")], ids=["applied", "rejected"])
async def test_a_look_up_is_no_call_of_the_tool(world, chat, answer):
    async def look_up():
        if isinstance(answer, Exception):
            raise answer
        return answer

    @world.sp.tool(look_up=look_up)
    async def refund() -> str:
        raise TimeoutError

    @world.sp.conversation("support")
    async def support(turn):
        return (await refund()).status

    await chat.say("Refund me.")
    spans = await whole_trace(world)
    assert sorted(operations(spans)) == ["execute_tool refund", TURN]
    assert len([child for parent, child in edges(spans) if parent == "effect_started"]) == 1


async def test_an_interruption_cuts_off_the_calls_and_a_tool_outlives_its_turn(world, chat, own):
    @world.sp.tool
    async def refund() -> None:
        await asyncio.sleep(40)

    @world.sp.tool(read_only=True)
    async def orders() -> None:
        await search(own, 1000)

    @world.sp.conversation("support")
    async def support(turn):
        if turn.number == 1:
            await asyncio.gather(refund(), orders(), turn.call(search, own, 1000))

    await chat.say("Refund me.", wait=0)
    await world.advance(10)
    await chat.interrupt()
    await chat.say("Hello?", wait=0)
    await world.advance(30)
    spans = await whole_trace(world)
    first = named(spans, TURN)[0]
    assert {
        each.name: (each.attributes["safepoint.outcome"], round(seconds(each)), each.failed)
        for each in spans
        if first.span_id in (each.span_id, each.parent_id) and each.name != "turn_started"
    } == {
        TURN: ("interrupted", 10, False),
        "call search": ("interrupted", 10, False),
        "execute_tool orders": ("interrupted", 10, False),
        "execute_tool refund": ("applied", 40, False),
    }
    assert sorted(own.parents(spans)) == [("GET search", "call search"), ("GET search", "execute_tool orders")]


async def test_after_a_kill_every_span_has_its_parent(world, chat, own):
    @world.sp.tool(idempotent=True)
    async def refund() -> None:
        own.mark("POST refund")
        await asyncio.sleep(len(attempts) == 1 and 50)

    attempts = []

    @world.sp.conversation("support")
    async def support(turn):
        attempts.append(turn.attempt)
        await turn.call(search, own)
        await asyncio.gather(refund(), turn.call(search, own, turn.attempt == 1 and 50))

    await chat.say("Refund me.", wait=0)
    await world.settle()
    await world.crash()
    await world.advance(10)
    await world.advance(10)
    spans = await whole_trace(world)
    assert attempts == [1, 2]
    assert sorted(own.parents(spans)) == (
        [("GET search", "call search")] * 3 + [("POST refund", "execute_tool refund")] * 2
    )
    assert [(len(named(spans, each))) for each in (TURN, "call search", "execute_tool refund")] == [1, 2, 2]
    assert sorted((each.name, each.attributes["error.type"]) for each in spans if each.failed) == [
        ("execute_tool refund", "WriterLost"),
        ("turn_started", "WriterLost"),
    ]


async def test_a_failed_turn_has_each_attempts_calls(world, chat, own):
    async def model():
        raise ValueError(SECRET)

    @world.sp.conversation("support", attempts=2)
    async def support(turn):
        await asyncio.gather(turn.call(search, own, 5), turn.call(model))

    await chat.say("Hello.", wait=0)
    for _ in range(3):
        await world.advance(5)
    spans = await whole_trace(world)
    (turn,) = named(spans, TURN)
    assert (turn.failed, turn.attributes["error.type"]) == (True, "ValueError")
    assert [each.attributes["error.type"] for each in spans if each.name.endswith(".model")] == ["ValueError"] * 2
    assert own.parents(spans) == [("GET search", "call search")] * 2


@pytest.mark.parametrize("owner_is_dead", [False, True])
async def test_a_cancel_takes_the_place_of_the_turn_that_it_cuts_off(world, chat, own, owner_is_dead):
    @world.sp.conversation("support")
    async def support(turn):
        await turn.call(search, own)
        await asyncio.sleep(turn.number == 2 and 1000)

    await chat.say("Hello.")
    reply = await chat.say("Are you there?", wait=0)
    await world.settle()
    if owner_is_dead:
        await world.crash()
    await world.sp.cancel(reply.run)
    await world.advance(20)
    assert {(TURN, "call search"), ("run_canceled", "call search")} <= set(edges(await whole_trace(world)))


async def test_a_forwarded_messages_turn_links_to_its_own_sender(world, chat, own):
    may_finish = asyncio.Event()

    @world.sp.conversation("support")
    async def support(turn):
        if turn.message == "Bye.":
            await may_finish.wait()
            await turn.finish()

    traces = []
    for message in ("Bye.", "One more thing."):
        with own.span("POST /chat") as request:
            await chat.say(message, wait=0)
        traces.append(f"{request.context.trace_id:032x}")
    may_finish.set()
    turns = named(await world.spans(), TURN)
    assert [each.links[0][0] for each in turns] == traces
    assert turns[0].trace_id != turns[1].trace_id


@pytest.mark.parametrize(
    ("result", "expected"),
    [
        (COMPLETION, ["chat", "openai", "small-1", 90, 7, 64]),
        ({"object": "chat.completion", "model": "My card is lost", "usage": None}, ["chat", "openai"]),
        (
            {
                "object": "response",
                "model": "small-1",
                "usage": {"input_tokens": 90, "output_tokens": 7, "input_tokens_details": {"cached_tokens": 64}},
            },
            ["chat", "openai", "small-1", 90, 7, 64],
        ),
        (
            {
                "type": "message",
                "model": "small-2",
                "usage": {
                    "input_tokens": 6,
                    "output_tokens": 7,
                    "cache_read_input_tokens": 64,
                    "cache_creation_input_tokens": 20,
                },
            },
            ["chat", "anthropic", "small-2", 90, 7, 64, 20],
        ),
        ({"model": "Fiesta", "usage": "commuting"}, []),
        ({"type": "message", "model": "Fiesta", "usage": {"input_tokens": SECRET, "output_tokens": True}}, []),
        ([COMPLETION], []),
        (None, []),
    ],
)
def test_only_a_models_response_gives_attributes(result, expected):
    assert list(response_attributes(result).values()) == expected


def test_only_a_models_own_client_is_asked_for_its_model():
    assert request_attributes(functools.partial(search, model="Fiesta")) == {}
    client = pytest.importorskip("openai").OpenAI(api_key="unused", base_url="http://unused.invalid")
    with contextlib.closing(client):
        for create in (client.chat.completions.create, client.responses.create):
            assert gen_ai(request_attributes(functools.partial(create, model="small"))) == {
                "operation.name": "chat",
                "provider.name": "openai",
                "request.model": "small",
            }
