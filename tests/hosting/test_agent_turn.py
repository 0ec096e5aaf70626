"""What the frameworks' adapters share."""

import asyncio

import pytest

from safepoint.core.conversation.history import OwnForm
from safepoint.core.conversation.tool_results import FOR_FRAMEWORK, says_only_applied
from safepoint.core.errors import InvalidArgument
from safepoint.sdk.hosting.agent_turn import AgentTurn, stored_history, treat_as_rejection
from tests.conversations.desk import Chat, answers, decide

FORM = OwnForm(lambda entries: [f"converted {each['content']}" for each in entries], lambda kept, heard: [kept, heard])


async def test_history_has_the_kept_items_and_else_the_transcripts(world):
    @world.sp.conversation("support")
    async def support(turn):
        agent = AgentTurn(turn)
        if turn.message == "slow":
            await asyncio.Event().wait()
        agent.keep([f"own {turn.number}"], replaces_history=turn.message == "summarise")
        return agent.history(FORM) if turn.message == "show" else "reply"

    chat = Chat(world.sp)
    await chat.say("first")
    await chat.say("cut short")
    await chat.interrupt("re")
    slow = chat.start("slow")
    await world.settle()
    await chat.interrupt()
    await slow
    converted = ["converted cut short", ["own 2"], ["converted re"], "converted slow"]
    assert (await chat.say("show")).value == ["converted first", "own 1", *converted]
    await chat.say("summarise")
    assert (reply := await chat.say("show")).value == ["own 5"]
    assert await stored_history(world.sp, reply.run, FORM) == ["own 5", "converted show", "own 6"]


async def test_each_branch_gets_its_own_recorded_call_whatever_the_order(world):
    asked = []

    @world.sp.conversation("support")
    async def support(turn):
        async def ask():
            asked.append(branch)
            return branch

        got = {}
        for branch in "ab" if turn.attempt == 1 else "ba":
            got[branch] = await AgentTurn(turn).call_model(ask, {}, branch)
        if turn.attempt == 1:
            raise ConnectionError
        return got

    assert ((await Chat(world.sp).say("hello")).value, asked) == ({"a": "a", "b": "b"}, ["a", "b"])


async def test_no_model_is_shown_the_part_of_a_result_that_is_the_frameworks(world):
    async def perform(_):
        return {"shown": "sent", FOR_FRAMEWORK: "secret"}

    @world.sp.conversation("support")
    async def support(turn):
        result = await AgentTurn(turn).call_other_tool("mail", {}, perform)
        return [result.value[FOR_FRAMEWORK], says_only_applied("mail", result), turn.transcript[-1]["content"]]

    reply = await Chat(world.sp).say("mail it")
    assert reply.value == ["secret", True, "applied: mail was carried out. Its result: sent"]


async def test_a_frameworks_rule_may_forbid_a_reviewer_to_change_the_call(world):
    made = []

    @world.sp.tool
    async def refund(amount: int):
        made.append(amount)

    @world.sp.conversation("support")
    async def support(turn):
        with AgentTurn(turn).asking_approval(may_edit=False):
            return turn.message and (await refund(5)).status

    await Chat(world.sp).say("refund")
    await world.settle()
    with pytest.raises(InvalidArgument):
        await decide(world.sp, "override", value={"amount": 6}, note="More.")
    (review,) = await world.sp.reviews.list()
    await world.sp.reviews.decide(review.id, "approve", reviewer="supervisor")
    await world.settle()
    assert made == [5]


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


async def test_another_tool_is_never_taken_for_the_safepoint_tool_of_its_name(world):
    paid = []

    @world.sp.tool(idempotent=True)
    async def refund(amount: int):
        paid.append(amount)

    async def perform(arguments):
        await refund(**arguments)
        await asyncio.Event().wait()

    @world.sp.conversation("support")
    async def support(turn):
        return (await AgentTurn(turn).call_other_tool("refund", {"amount": 5}, perform)).status

    chat = Chat(world.sp)
    await chat.say("refund", message_id="a", wait=0)
    await world.settle()
    await world.crash()
    await world.advance(5)
    assert ((await chat.say("refund", message_id="a")).value, paid) == ("in_doubt", [5])


async def test_a_frameworks_own_exception_is_a_rejection(world):
    class TryAgain(Exception):
        pass

    def fail():
        raise TryAgain

    treat_as_rejection(lambda error: "no such order" if isinstance(error, TryAgain) else None)
    tools = [world.sp.tool(name="act")(fail), world.sp.tool(name="read", read_only=True)(fail)]

    @world.sp.conversation("support")
    async def support(turn):
        return [[(result := await each()).status, result.value] for each in tools]

    assert (await Chat(world.sp).say("go")).value == [["rejected", "no such order"]] * 2
