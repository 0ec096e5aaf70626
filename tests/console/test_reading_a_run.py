"""What a supervisor sees on a run's page, in a real browser."""

import asyncio
import contextlib
import re
from zoneinfo import ZoneInfo

import pytest
from langchain_core.messages import AIMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from playwright.async_api import expect

from safepoint.apps.console.story import newest_part
from safepoint.apps.console.story import reading as story_reading
from safepoint.integrations.langgraph import SafepointSaver, current_run
from safepoint.testing import Crashed
from tests.console.harness import EVIDENCE, review_of
from tests.console.reading import PHONE, reading, run_address, story_lines
from tests.conversations.desk import decide
from tests.support.desk import Desk
from tests.support.programs import debian_program

pytestmark = pytest.mark.timeout(900)  # The first may have to install Chromium.

MARKUP = '<img src=x id="from-customer">{{ 1 + 1 }}'
ARABIC = "بطاقتي 4417 مسروقة!"


@pytest.fixture(scope="module")
def chromium():
    return debian_program("chromium", "chromium")


async def test_a_conversation_reads_in_order_under_what_was_done(chromium, world, reviewer):
    desk = Desk(world.sp)
    earlier = (await desk.say("bye")).run
    await world.settle()
    run = (await desk.say(MARKUP, customer="c-42")).run
    for amount, decision in ((300, "approve"), (900, "override")):
        await desk.say({"refund": amount})
        await world.settle()
        await decide(world.sp, decision, note="As the policy says")
        await world.settle()
    await desk.interrupt("refund: ref")
    async with reading(chromium, reviewer, run, timezone_id="Asia/Tokyo", locale="en-GB") as page:
        lines = await story_lines(page)
        assert lines[:2] == [f"Customer {MARKUP}", f"Agent You said {MARKUP}"]
        assert lines[3:9] == [
            "Agent I will refund 300",
            "Action: refund Done",
            "Agent awaiting_approval: 300 for A1",
            "supervisor approved refund As the policy says",
            "Refund went through.",
            "Agent refund: applied",
        ]
        assert lines[-2:] == [
            "supervisor refused refund As the policy says",
            "Agent refund: ref The customer interrupted here",
        ]
        await expect(page.locator("#from-customer")).to_have_count(0)
        done = page.locator("#summary li")
        await expect(done).to_have_text(
            [re.compile(r"Done.*amount: 300.*refunded: 300.*Approved by supervisor", re.S), re.compile("Refused by")]
        )
        await expect(done.last).to_be_in_viewport()
        started = (await world.sp.show(run)).created_at.astimezone(ZoneInfo("Asia/Tokyo"))
        await expect(page.locator(".meta time")).to_have_text(re.compile(rf"{started:%-d %b\w? %Y, 0?%-H:%M} GMT\+9"))

        await page.get_by_role("link", name="Records").click()
        await expect(page.locator(".timeline .tag", has_text="Refused")).to_be_visible()
        await page.get_by_role("link", name="Earlier run").click()
        await expect(page).to_have_url(run_address(earlier))
        await page.get_by_role("link", name="Later run").click()
        await expect(page).to_have_url(run_address(run))


async def test_on_a_phone_long_text_folds_and_arabic_reads_from_the_right(chromium, world, reviewer):
    said = [
        ("system", "Follow the policy. " * 900),
        ("user", "My first words"),
        ("assistant", "x!" * 2500 + " The end"),
    ]
    async with world.sp.run("case") as run:
        run.state["chat"] = [{"role": role, "content": text} for role, text in [*said, ("user", f"{ARABIC}\nOK")]]
    async with reading(chromium, reviewer, "case", viewport=PHONE) as page:
        await expect(page.get_by_text("My first words")).to_be_in_viewport()
        for text, opener in (("Follow the policy", "Instructions to the agent"), ("The end", "Show all 5,008")):
            await expect(page.get_by_text(text)).to_be_hidden()
            await page.get_by_text(opener).click()
            await expect(page.get_by_text(text)).to_be_visible()
        assert await page.evaluate("document.documentElement.scrollWidth") == PHONE["width"]
        first, last = await page.get_by_text(ARABIC).evaluate(
            """(text, end) => [0, end].map(at => {
                const range = new Range();
                range.setStart(text.firstChild, at), range.setEnd(text.firstChild, at + 1);
                return range.getBoundingClientRect().x;
            })""",
            len(ARABIC) - 1,
        )
        assert last < first  # The exclamation mark ends the line, on the left.


async def test_a_thread_shows_its_messages_and_none_of_its_checkpoints(chromium, world, reviewer):
    async def pay(order, *, idempotency_key):
        return {"reference": "BK-7"}

    async def refund(order: str) -> str:
        """Refund an order."""
        return str(await current_run().effect(f"refund:{order}", pay, order))

    async def find_order(order: str) -> str:
        """Find an order."""
        return "A kettle, delivered"

    script = [
        AIMessage("", tool_calls=[{"id": "1", "name": "find_order", "args": {"order": "A-17"}}]),
        AIMessage("Shall I refund it?"),
        AIMessage("", tool_calls=[{"id": "2", "name": "refund", "args": {"order": "A-17"}}]),
        AIMessage("It is refunded."),
    ]
    builder = StateGraph(MessagesState).add_node("model", lambda _: {"messages": [script.pop(0)]})
    builder.add_node(ToolNode([refund, find_order])).add_edge(START, "model").add_edge("tools", "model")
    graph = builder.add_conditional_edges("model", tools_condition).compile(checkpointer=SafepointSaver(world.sp))
    for messages in ([("system", "Be kind. " * 2000), ("user", "My kettle is broken")], [("user", "Yes")]):
        await graph.ainvoke({"messages": messages}, {"configurable": {"thread_id": "thread"}}, durability="sync")
    async with reading(chromium, reviewer, "thread") as page:
        assert await story_lines(page) == [
            "Instructions to the agent",
            "Customer My kettle is broken",
            "Tool: find order",
            "Agent Shall I refund it?",
            "Customer Yes",
            "Action: refund Done",
            "Agent It is refunded.",
        ]
        await expect(page.locator("#summary")).to_contain_text("reference: BK-7")
        assert await page.evaluate("document.documentElement.scrollHeight") < 1200
        await page.get_by_text("Tool: find order").click()
        await expect(page.get_by_text("A kettle, delivered")).to_be_visible()


async def test_an_agent_that_dies_in_an_order_leaves_it_in_doubt_until_the_retry(chromium, world, reviewer):
    keys, reached = [], asyncio.Event()
    agent = await world.client()

    async def order(item, idempotency_key):
        keys.append(idempotency_key)
        reached.set()
        return {"order": "ORD-1"} if keys[1:] else await asyncio.Future()

    async def work():
        with contextlib.suppress(Crashed):
            async with agent.run("case") as run:
                run.state["stage"] = "ordering"
                await run.checkpoint("account_verified")
                await run.effect("order_card", order, "card", in_doubt="retry")

    working = asyncio.ensure_future(work())
    await reached.wait()
    async with reading(chromium, reviewer, "case") as page:
        await expect(page.locator("h1")).to_have_text("case Working")
        await expect(page.locator("#summary .tag")).to_have_text("Under way")
        await world.crash(agent)
        await world.advance(60)
        await asyncio.wait([working])
        await page.reload()
        await expect(page.locator("h1")).to_have_text("case In doubt")
        await expect(page.locator("#summary .tag")).to_have_text("In doubt")
        assert (await story_lines(page))[-1].startswith("The agent stopped during order card")

        await work()
        await page.reload()
        lines = await story_lines(page)
        assert [each for each in lines if "order card" in each.lower()] == [
            "Action: order card Done",
            "The agent crashed during order card and another agent took over.",
            "The agent sent order card again with the same key, so that the provider does it only once.",
            "Order card went through.",
        ]
        assert keys[0] == keys[1]
        await expect(page.locator("#summary")).to_contain_text("ORD-1")
        await expect(page.locator("#state")).to_contain_text("ordering")


async def test_a_long_run_opens_at_its_newest_part_and_pages_back(chromium, world, reviewer, monkeypatch):
    monkeypatch.setattr(story_reading, "PART_ITEMS", 20)
    monkeypatch.setattr(newest_part, "LONG_RECORDS", 50)
    monkeypatch.setattr(newest_part, "_CHAIN_RECORDS", 30)
    monkeypatch.setattr(newest_part, "_EXTERNAL_RECORDS", 5)
    desk = Desk(world.sp)
    await desk.say({"refund": 5})
    for number in range(25):
        run = (await desk.say(f"message {number}.")).run
    await world.settle()
    first_view = (await reviewer.get(run_address(run))).text
    assert ("message 24." in first_view, "message 15." in first_view, "No action" in first_view) == (True, False, False)
    async with reading(chromium, reviewer, run, viewport={"width": 1280, "height": 1000}) as page:
        await expect(page.locator("#summary")).to_contain_text("refunded: 5")
        await expect(page.get_by_text("You said message 24.")).to_be_in_viewport()
        lines = await story_lines(page)
        while await page.get_by_text("Show earlier").count():
            async with page.expect_navigation():
                await page.get_by_text("Show earlier").click()
            lines = await story_lines(page) + lines
        assert [each for each in lines if "Customer m" in each] == [f"Customer message {n}." for n in range(25)]
        await page.goto(run_address(run))
        await page.locator("#summary li a").click()
        await expect(page.get_by_text("Action: refund")).to_be_in_viewport()


async def test_an_open_claim_withholds_its_conclusion_and_not_the_call(chromium, world, reviewer):
    @world.sp.tool
    async def dispute(charge: int, category: str, memo: str) -> dict:
        return {"reference": "BK-3", "filed_as": category}

    @world.sp.conversation("support")
    async def support(turn):
        if turn.number == 2:
            await turn.claim("cause", "fraud", confidence=0.4321, evidence=EVIDENCE, wait=30)
            await dispute(8420, "fraud", "Somebody else used the card")
        if turn.number == 4:
            await turn.finish(summary="A thief used the card")
        return ["How can I help?", "A thief did this.", "It was Fraudulent.", "Goodbye."][turn.number - 1]

    for message in ("Hello", EVIDENCE[0].excerpt, "Why?", "Thanks"):
        run = (await world.sp.send("support", "chat", message, message_id=message)).run
    review, secrets = await review_of(world.sp, run, "claim"), ["fraud", "thief", "somebody", "0.4321"]
    async with reading(chromium, reviewer, run) as page:
        said = [each for each in await story_lines(page) if each.startswith(("Customer", "Agent"))]
        hidden = "Agent Withheld until you have assessed the review"
        assert said[1::2] == ["Agent How can I help?", hidden, hidden, "Agent Goodbye."]
        assert said[2] == f"Customer {EVIDENCE[0].excerpt}"
        await expect(page.locator("#summary li").first).to_contain_text(re.compile("Done.*8420.*BK-3", re.S))
        await expect(page.locator("#assess-first a")).to_have_attribute("href", f"/reviews/{review}")
        await world.sp.fork(run, new_id="copy")
        for address in (run_address(run), run_address(run, tab="records"), run_address("copy")):
            source = (await (await page.goto(address)).text()).lower()
            assert [each for each in secrets if each in source] == []

        await reviewer.assess(review)
        await page.goto(run_address(run))
        for text in ("A thief did this.", "It was Fraudulent."):
            await expect(page.get_by_text(text)).to_be_visible()
        await expect(page.locator("#summary")).to_contain_text("A thief used the card")
