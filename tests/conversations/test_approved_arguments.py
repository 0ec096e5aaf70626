"""A framework that makes an approved call fills in defaults and converts types. It is still that call."""

import pytest

from safepoint.sdk.hosting.agent_turn import AgentTurn
from tests.conversations.desk import Chat, answers, decide


class Context:
    __module__ = "agents.run_context"


@pytest.mark.parametrize("given", [{"amount": 25}, {"amount": 25, "note": "none"}])
async def test_a_reviewers_arguments_may_leave_defaults_out(world, given):
    paid = []

    @world.sp.tool(approve=True)
    async def refund(context: Context, amount: float, note: str = "none", tags: tuple[str, ...] = ()):
        assert isinstance(context, Context)
        paid.append((amount, note))

    @world.sp.conversation("support")
    async def support(turn):
        call = AgentTurn(turn).approved_call
        await refund(Context(), **{"note": "none", "tags": ()} | (call.arguments if call else {"amount": 400}))

    run = (await Chat(world.sp).say("refund")).run
    await decide(world.sp, "override", value=given, note="Less.")
    await world.settle()
    assert (paid, await world.sp.reviews.list()) == ([(25, "none")], [])
    assert answers(await world.sp.transcript(run)) == ["awaiting_approval", "applied"]
