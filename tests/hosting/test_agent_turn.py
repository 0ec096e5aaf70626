"""What the frameworks' adapters share."""

import asyncio

from safepoint.sdk.hosting.agent_turn import AgentTurn
from tests.conversations.desk import Chat, answers, decide


def convert(entries):
    return [f"converted {each['content']}" for each in entries]


async def test_history_has_the_kept_items_and_else_the_transcripts(world):
    @world.sp.conversation("support")
    async def support(turn):
        agent = AgentTurn(turn)
        if turn.message == "slow":
            await asyncio.Event().wait()
        agent.keep([f"own {turn.number}"], replaces_history=turn.message == "summarise")
        return agent.history(convert) if turn.message == "show" else "reply"

    chat = Chat(world.sp)
    await chat.say("first")
    await chat.say("cut short")
    await chat.interrupt("re")
    slow = chat.start("slow")
    await world.settle()
    await chat.interrupt()
    await slow
    converted = ["converted cut short", "converted re", "converted slow"]
    assert (await chat.say("show")).value == ["converted first", "own 1", *converted]
    await chat.say("summarise")
    assert (await chat.say("show")).value == ["own 5"]


async def test_a_turn_makes_another_tools_approved_call_and_a_failure_to_reaches_a_person(world):
    made, forgets = [], [True]

    async def perform(arguments):
        made.append(arguments)
        return "sent"

    @world.sp.conversation("support", attempts=1)
    async def support(turn):
        agent = AgentTurn(turn)
        call = agent.approved_call
        if turn.message or (call and not (forgets and forgets.pop())):
            with agent.asking_approval():
                return str(await agent.call_other_tool("mail", call.arguments if call else {"to": "a"}, perform))
        return None

    run = (await Chat(world.sp).say("mail it")).run
    await decide(world.sp, "override", value={"to": "b"}, note="The other address.")
    await world.settle()
    (failure,) = await world.sp.reviews.list()
    assert (made, failure.name) == ([], "failed_turn")
    await world.sp.reviews.hand_back(failure.id, reviewer="supervisor")
    await world.advance(2000)
    assert (made, await world.sp.status(run)) == ([{"to": "b"}], "completed")
    assert answers(await world.sp.transcript(run))[::2] == ["awaiting_approval", "applied"]


async def test_a_frameworks_context_is_passed_on_and_never_stored(world):
    class Context:
        __module__ = "pydantic_ai.tools"

    given, hangs = [], [True]

    @world.sp.tool(idempotent=True)
    async def refund(context: Context, amount: int):
        given.append(context)
        if hangs and hangs.pop():
            await asyncio.Event().wait()

    @world.sp.conversation("support")
    async def support(turn):
        return (await refund(Context(), 5)).status

    chat = Chat(world.sp)
    await chat.say("refund", message_id="a", wait=0)
    await world.settle()
    await world.crash()
    await world.advance(5)
    reply = await chat.say("refund", message_id="a")
    assert (reply.value, [type(each) for each in given], await world.sp.reviews.list()) == (
        "applied",
        [Context] * 2,
        [],
    )
    assert (await world.sp.transcript(reply.run))[1]["tool_calls"][0]["function"]["arguments"] == '{"amount":5}'
