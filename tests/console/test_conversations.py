"""The pages for a tool's approval, a failed turn, a tool in doubt and a conversation's run."""

import html

import pytest

from tests.support.desk import Desk

MARKUP = '<b id="from-customer">{{ 1 + 1 }}</b>'
LARGE = {"refund": [4000, 321]}  # Only the model, the call and the reply have the sum.


@pytest.fixture
def desk(world):
    return Desk(world.sp)


async def reviews(world, kind):
    await world.settle()
    return [each.id for each in await world.sp.reviews.list(kind=kind)]


async def text_of(browser, path, **query):
    response = await browser.get(path, params=query)
    assert response.status_code == 200
    assert MARKUP not in response.text
    return html.unescape(response.text)


@pytest.mark.parametrize(
    ("decision", "fields", "paid"),
    [("approve", {}, [4321]), ("override", {"value-1": "40"}, [40]), ("refuse", {}, [])],
)
async def test_a_call_is_withheld_then_shown_and_decided(world, desk, reviewer, decision, fields, paid):
    await desk.say(MARKUP)
    run = (await desk.say(LARGE)).run
    (review,) = await reviews(world, "proposal")
    queue, page = await text_of(reviewer, "/"), await text_of(reviewer, f"/reviews/{review}")
    assert review in queue and f"You said {MARKUP}" in page
    assert "4321.0" not in queue + page and "refund 4321" not in page
    assert "withheld" in (whole := await text_of(reviewer, "/run", id=run)) and "4321.0" not in whole

    page = (await reviewer.assess(review)).text
    assert "<h3>Arguments</h3>" in page and "4321.0" in page and "confidence" not in page
    assert (await reviewer.decide(review, decision, note="Why", **fields)).status_code == 200
    await world.settle()
    assert desk.bank.paid == paid


@pytest.mark.parametrize(
    ("fields", "problem"),
    [({"value-1": "ten"}, "Amount must be a number"), ({"whole": "{}"}, "Order must be given")],
)
async def test_arguments_that_do_not_fit_are_refused(world, desk, reviewer, fields, problem):
    await desk.say(LARGE)
    (review,) = await reviews(world, "proposal")
    await reviewer.assess(review)
    response = await reviewer.decide(review, "override", note="Why", **fields)
    assert (response.status_code, problem in response.text) == (400, True)
    assert (await reviews(world, "proposal"), desk.bank.paid) == ([review], [])


async def test_a_reviewer_may_take_every_argument_away(world, reviewer):
    made = []

    @world.sp.tool(approve=True)
    async def close_account(wipe: bool = False):
        made.append(wipe)

    @world.sp.conversation("support")
    async def support(turn):
        if turn.message:
            await close_account(wipe=True)

    await world.sp.send("support", "chat", "Close it", message_id="m1")
    (review,) = await reviews(world, "proposal")
    await reviewer.assess(review)
    await reviewer.decide(review, "override", note="Keep the data", whole="{}")
    await world.settle()
    assert made == [False]


async def test_a_failed_turn_shows_its_calls_but_not_one_that_is_under_review(world, desk, reviewer):
    await desk.say(LARGE)
    assert (await desk.say({"refund": [7, 0.25], "order": MARKUP, "then": "raise"})).status == "failed"
    (approval,), (handoff,) = await reviews(world, "proposal"), await reviews(world, "handoff")
    page = await text_of(reviewer, f"/reviews/{handoff}")
    assert "could not answer" in page and "4000" in page and "Withheld" in page
    assert "7.25" in page.partition('id="done"')[2].partition('id="facts"')[0]
    assert not [each for each in ("4321.0", "refund 4321", "4321 for") if each in page]

    await reviewer.assess(approval)
    page = await text_of(reviewer, f"/reviews/{handoff}")
    assert "4321 for A1" in page and "Withheld" not in page
    assert "handed back" in (await reviewer.decide(handoff, "", note="Rang them")).text


async def test_a_tool_in_doubt_is_settled(world, desk, reviewer):
    await desk.say({"refund": 5})
    desk.bank.error = TimeoutError()
    run = (await desk.say({"refund": 6})).run
    (review,) = await reviews(world, "effect")
    page = await text_of(reviewer, f"/reviews/{review}")
    assert "refund#2" in page and desk.bank.requests[1][0] in page
    await reviewer.decide(review, "applied", value='{"refunded": 6}', **{"value-type": "json"})
    await world.settle()
    assert (await world.sp.transcript(run))[-1]["content"] == "refund: applied"
    done = (await text_of(reviewer, "/run", id=run)).partition("<h2>What was done")[2].partition("</section>")[0]
    assert (done.count(">Done<"), done.count("Settled by <b><bdi>reviewer")) == (2, 1)


async def test_the_run_page_has_the_transcript_and_every_record_but_no_attachment(world, desk, reviewer):
    file = "QUJD" * 500_000
    await desk.say("bye")
    photo = [{"type": "text", "text": MARKUP}, {"type": "image_url", "image_url": {"url": f"data:;base64,{file}"}}]
    for message in (photo, {"scan": file}, {"refund": 5, "order": MARKUP}):
        run = (await desk.say(message, labels={"channel": MARKUP})).run
    await desk.interrupt("appl")
    await world.sp.end_conversation("support", desk.id)
    await world.settle()
    transcript, timeline = [await text_of(reviewer, "/run", id=run, tab=tab) for tab in ("case", "records")]
    assert len(transcript + timeline) < 50_000 and "QUJD" not in transcript + timeline
    for shown in (
        f"{MARKUP}\n[image]",
        "2,000,000 characters of encoded data",
        ">refund<",
        ">appl<",
        ">Customer left<",
    ):
        assert shown in transcript
    for shown in ("Message received", "Call ended", "Tool requested", "Turn interrupted", "End requested", "turn 3"):
        assert shown in timeline
    assert "remembered" not in timeline and ">Customer left<" in await text_of(reviewer, "/runs")
