from unittest.mock import AsyncMock

import pytest

from safepoint import Evidence, Inference, current_turn
from tests.conversations.desk import Chat
from tests.evidence.asking import HELD, stored, verdict_on
from tests.support.waiting import until


async def search(query):
    return ["Kettles have a two-year warranty."]


@pytest.mark.parametrize("when", ["in the same turn", "in a later turn", "in another process"])
async def test_a_turn_knows_its_conversations_sources(world, when):
    cases = {
        ("transcript", "my kettle came broken"): "committed",
        ("transcript", "refunded: 39"): "committed",
        ("refund", "refunded: 39"): "committed",
        ("refund#1", "refunded: 39"): "committed",
        ("tool:stock", "none left"): "committed",
        ("search", "two-year warranty"): "committed",
        ("page", "open until six"): "committed",
        ("note", "rang twice"): "committed",
        ("refund", ""): "committed",
        ("refund#2", ""): HELD,
        ("refund", "my kettle came broken"): HELD,
        ("search", "my kettle came broken"): HELD,
        ("transcript", "refund was carried out"): HELD,
        ("anything", "she dropped it herself"): HELD,
        ("anything", "you will get a voucher"): HELD,
    }

    def host(sp):
        @sp.tool
        async def refund(reason: str) -> dict:
            return {"refunded": 39, "reason": reason}

        @sp.tool(read_only=True)
        def stock() -> str:
            current_turn().source("page", "Open until six.")
            return "None left."

        @sp.conversation("support")
        async def support(turn):
            if turn.number == 1:
                turn.state["note"] = "She rang twice."
                turn.preface("You will get a voucher")
                await refund("she dropped it herself")
                await stock()
                await turn.call(search, "warranty")
                if when != "in the same turn":
                    return "You will get a voucher"
            await turn.source("page", "Open until six.")
            return [await verdict_on(turn, *each) for each in cases]

        return sp

    chat = Chat(host(world.sp))
    reply = await chat.say("My kettle came broken")
    if when != "in the same turn":
        reply = await chat.say("Well?", sp=host(await world.client()) if when == "in another process" else None)
    assert dict(zip(cases, reply.value, strict=True)) == cases
    assert (await stored(world.sp, reply.run)).count(b'"text":"Open until six."') == 1


async def test_a_models_output_does_not_vouch_for_its_own_quote(world):
    async def parse(prompt) -> Inference[int]:
        return Inference[int](quote="I paid 89", value=89, confidence=0.99)

    async def chat(messages):
        return "I paid 89"

    async def complete(prompt):
        return {"text": "I paid 89", "usage": {"input_tokens": 1, "output_tokens": 1}}

    @world.sp.conversation("support")
    async def support(turn):
        output = await turn.call(parse, turn.message)
        turn.state["output"] = output.model_dump()
        await turn.call(chat, messages=turn.transcript)
        await turn.call(complete, turn.message)
        sources = ("transcript", "parse", "chat", "complete", "output", "anything")
        return [(await turn.claim(f"{each} {turn.number}", **output.as_claim(each))).reasons for each in sources]

    customer = Chat(world.sp)
    for _ in range(2):
        assert (await customer.say("I paid 39")).value == [[HELD]] * 6


async def test_bare_text_in_the_state_counts_only_if_it_is_cited(world):
    @world.sp.conversation("support")
    async def support(turn):
        turn.state["summary"] = "She paid 89"
        cases = [("customer", "paid 89"), ("summary", "paid 89"), ("customer", "paid 39")]
        return [await verdict_on(turn, *each) for each in cases]

    assert (await Chat(world.sp).say("I paid 39")).value == [HELD, "committed", "committed"]


async def test_a_tools_requirement_sees_a_verdict_that_is_only_in_the_log(world, monkeypatch):
    monkeypatch.setattr(type(world.sp._connected().backend.hot), "hint", AsyncMock())  # Redis loses every hint.

    @world.sp.tool(requires=["facts.amount"])
    async def refund() -> str:
        return "paid"

    @world.sp.conversation("support")
    async def support(turn):
        evidence = [Evidence(source="transcript", excerpt="39")]
        verdict = await turn.claim("amount", 39, confidence=1, evidence=evidence, wait=0)
        await world.start("gate")
        await until(has_verdict)
        return [verdict.status, dict(turn.facts), (await refund()).status]

    async def has_verdict():
        return b"claim_judged" in await stored(world.sp, current_turn().run)

    await world.stop("gate")
    assert (await Chat(world.sp).say("I paid 39")).value == ["pending", {}, "applied"]


async def test_a_turns_proposal_needs_no_confidence_and_its_evidence_is_marked(world):
    @world.sp.conversation("support")
    async def support(turn):
        turn.state["note"] = "She rang twice."
        return (await turn.propose("voucher", "Be kind", evidence=[Evidence(source="note", excerpt="twice")])).id

    (check,) = (await world.sp.reviews.show((await Chat(world.sp).say("Hello")).value)).checks
    assert (check.source, check.passage, check.marks) == ("state.note", "She rang twice.", [(9, 14)])
