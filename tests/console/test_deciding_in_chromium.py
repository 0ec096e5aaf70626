"""What a supervisor sees as she decides: by keyboard, on a phone, and while things around her fail."""

import base64
import contextlib
import re
import time
from decimal import Decimal
from typing import Annotated, Literal

import pytest
from playwright.async_api import expect
from pydantic import BaseModel, Field

from safepoint import EffectInDoubt, Evidence, Unavailable
from safepoint.core.policy.reviewing import Role
from tests.console.browsing import office_on
from tests.console.harness import console_on, person, propose, review_of
from tests.support.programs import debian_program

pytestmark = pytest.mark.timeout(900)  # It may have to install Chromium.
REFUND = {"amount_pence": 4900, "currency": "GBP"}
REASON = "Not due: the second payment lapsed"


class Receipt(BaseModel):
    reference: str
    amount: Annotated[Decimal, Field(gt=0, le=500, decimal_places=2)]
    currency: Literal["GBP", "EUR"]


@pytest.fixture
async def office(world):
    expect.set_options(timeout=60_000)
    async with office_on(world, debian_program("chromium", "chromium")) as opened:
        yield opened


async def open_decision(office, run="case"):
    review = await propose(office.world.sp, run, REFUND)
    await office.world.sp.reviews.assess(review, "Not owed", reviewer="supervisor")
    await office.open(f"/reviews/{review}")
    return review


async def answers(world, review):
    return [(each.what, each.text) for each in (await world.sp.reviews.show(review)).events if each.what != "assessed"]


def button(page):
    return page.locator("form.act .submit button")


async def stored(page):
    return await page.evaluate("Object.values(localStorage)")


async def test_stray_typing_chooses_nothing_and_the_button_names_the_decision(office, world):
    page, review = office.page, await open_decision(office)
    await page.keyboard.type("arnot due")
    await page.keyboard.press("Control+Enter")
    await expect(page.locator("[name=decision]:checked")).to_have_count(0)
    await expect(button(page)).to_have_accessible_name("Choose a decision")
    await expect(page.get_by_label("Reason")).to_have_value("arnot due")
    assert await answers(world, review) == []

    await page.get_by_label("Reason").clear()
    await page.keyboard.press("Alt+a")
    await expect(button(page)).to_have_accessible_name("Approve the proposal")
    await page.keyboard.press("Enter")
    await page.keyboard.press("Alt+r")
    await page.keyboard.type("not due, or a queer one")
    await expect(button(page)).to_have_accessible_name("Refuse the proposal")
    await page.keyboard.press("Control+Enter")
    await expect(page.get_by_role("status")).to_have_text("Saved. This review is closed: refused by supervisor.")
    await expect(page.locator("main")).not_to_contain_text("verridden")
    assert await answers(world, review) == [("refused", "not due, or a queer one")]


async def test_an_override_and_a_settlement_ask_for_each_field_in_its_shape(office, world):
    page, review = office.page, await open_decision(office)
    await page.get_by_label("Override").check()
    await page.get_by_label("Reason").fill(REASON)
    amount = page.get_by_label("Amount pence")
    for typed, rule in [("£20", "no currency sign"), ("-4900.005", "must be a whole number"), ("-1", "at least 0")]:
        await amount.fill(typed)
        await button(page).click()
        await expect(page.get_by_role("alert")).to_contain_text(rule)
        await expect(amount).to_be_focused()
        await expect(amount).to_have_value(typed)
    await amount.fill("2000")
    await expect(page.get_by_label("Your changes")).to_have_text("Amount pence: from 4900 to 2000")
    await page.get_by_role("button", name="Override with my changes").click()
    await expect(page.get_by_role("status")).to_contain_text("Saved.")
    assert (await world.sp.reviews.show(review)).events[-1].value == REFUND | {"amount_pence": 2000}

    async def pay(idempotency_key) -> Receipt:
        raise TimeoutError

    async def try_to_pay():
        async with world.sp.run("payment") as run:
            await run.claim("mood", "calm", confidence=0.1, evidence=[Evidence(source="call")], wait=30)
            with contextlib.suppress(EffectInDoubt):
                return await run.effect("pay", pay)

    await try_to_pay()  # The claim is still open, and must not keep anyone from settling.
    await office.open(f"/reviews/{await review_of(world.sp, 'payment', 'effect')}")
    await page.get_by_label("It went through").check()
    amount = page.get_by_label("Amount")
    await expect(amount).to_have_accessible_description(
        "A plain number, more than 0, at most 500, given to at most 2 decimal places."
    )
    await page.get_by_label("Reference").fill("007")
    await amount.fill("£20")
    await page.get_by_label("Currency").select_option("GBP")
    await button(page).click()
    await expect(page.get_by_role("alert")).to_have_text("Nothing was saved. Amount must be a plain number.")
    await amount.fill("19.99")
    await page.get_by_role("button", name="Record: it went through").click()
    await expect(page.get_by_role("status")).to_contain_text("recorded as having gone through")
    assert await try_to_pay() == Receipt(reference="007", amount=Decimal("19.99"), currency="GBP")


async def test_typed_text_outlasts_sign_ins_and_is_kept_from_the_next_person(office, world):
    page, review = office.page, await open_decision(office)
    await page.get_by_label("Refuse").check()
    await page.get_by_label("Reason").fill(REASON)
    await page.context.clear_cookies()
    await button(page).click()
    await expect(page.get_by_role("alert")).to_contain_text("Nothing was saved. You are signed out.")
    await page.get_by_role("link", name="Sign in").click()
    await office.sign_in()
    await expect(page.get_by_label("Reason")).to_have_value(REASON)
    await expect(page.get_by_role("alert")).to_contain_text("It is not saved yet")

    tab = await page.context.new_page()
    await world.sp.reviews.assess(review, "Unsure", reviewer="colleague")
    await office.sign_in("colleague", page=tab)
    await tab.goto(page.url)
    assert await tab.evaluate("drafts.reviews()") == []
    await expect(tab.get_by_label("Reason")).to_have_value("")
    (kept,) = await stored(tab)
    assert b"lapsed" not in kept.encode() + base64.b64decode(kept.split()[-1])
    await button(page).click()  # Her form must not be saved under the colleague's name.
    await expect(page.get_by_role("alert")).to_contain_text("Nothing was saved. This form is from an earlier sign-in")

    await office.sign_in(page=tab)
    await expect(tab.get_by_text("You typed something in a review")).to_be_visible()
    await button(page).click()
    await expect(page.get_by_role("status")).to_have_text("Saved. This review is closed: refused by supervisor.")
    assert (await answers(world, review), await stored(page)) == ([("refused", REASON)], [])

    await open_decision(office, "another")
    await page.get_by_label("Reason").fill(REASON)
    await page.evaluate("drafts.reviews()")
    await tab.clock.install(time=time.time() + 12 * 3600 + 60)
    await tab.reload()
    assert await tab.evaluate("drafts.reviews()") == []
    await page.get_by_label("Reason").fill("Once more")
    assert len(await page.evaluate("drafts.reviews()")) == 1
    await tab.get_by_role("button", name="Sign out").click()
    await expect(page.get_by_role("heading", name="Sign in to the review console")).to_be_visible()
    assert await stored(page) == []


async def test_an_outage_keeps_the_form_and_says_whether_it_was_saved(office, world, monkeypatch):
    page, review = office.page, await open_decision(office)
    await page.get_by_label("Refuse").check()
    await page.get_by_label("Reason").fill(REASON)
    for server in ("postgres", "kafka"):
        await world.stop(server)
        async with page.expect_response("**/decide"):
            await button(page).click()
        await expect(page.get_by_role("alert")).to_contain_text("Nothing was saved. The console cannot reach its data")
        await world.start(server)
    await office.stop()
    await button(page).click()
    await expect(page.get_by_role("alert")).to_contain_text("It is not known whether this was saved")
    await office.start()
    await page.reload()
    await expect(page.get_by_role("alert")).to_contain_text("has not been saved so far")
    await expect(page.get_by_label("Reason")).to_have_value(REASON)

    log = office.console.site.connection.backend.log
    append = log.append

    async def lose_the_answer(*arguments):
        await append(*arguments)
        raise Unavailable("Kafka did not answer.")

    with monkeypatch.context() as patch:
        patch.setattr(log, "append", lose_the_answer)
        await page.get_by_role("button", name="Refuse the proposal").click()
        await expect(page.get_by_role("alert")).to_contain_text("It is not known whether this was saved")
    await world.stop("redis")
    await button(page).click()
    await expect(page.get_by_role("status")).to_have_text("Saved. This review is closed: refused by supervisor.")
    assert await answers(world, review) == [("refused", REASON)]


async def test_a_colleague_is_named_and_her_text_is_given_back_if_they_decide_first(office, world):
    page, review = office.page, await propose(world.sp, "case", REFUND)
    async with person(console_on(world.sp._connected()), "colleague", Role.REVIEWER) as colleague:
        await colleague.assess(review)
        await expect(page.get_by_text("colleague has it open")).to_be_visible()
        await page.get_by_role("link", name="Review next").click()
        await expect(page.get_by_text("There is no other review here for you")).to_be_visible()
        await page.get_by_role("link", name="resolution").click()
        await expect(page.get_by_text("colleague has this review open too")).to_be_visible()
        await page.get_by_label("what would you conclude").fill(REASON)
        await colleague.decide(review, "approve")
    await button(page).click()
    await expect(page.get_by_role("alert")).to_contain_text("already approved by colleague")
    await expect(page.locator("#unsaved")).to_contain_text(REASON)

    office.console.site.freshness.gate_is_down = True
    await office.open("/")
    await expect(page.get_by_text("The gate is down")).to_be_visible()
    await expect(page.get_by_text("Nothing is waiting here")).to_have_count(0)


async def test_on_a_phone_a_briefing_opens_at_its_top_and_rows_can_be_told_apart(office, world):
    async def block_card(card, idempotency_key):
        return {"blocked": "B-77"}

    async with world.sp.run("call") as run:
        await run.effect("block_card", block_card, "4417")
        await run.handoff("fraud", "Three payments abroad.\n" * 60)
        run.source("call", "I am in Leeds")
        await run.claim("city", "Leeds", confidence=0.99, evidence=[Evidence(source="call", excerpt="Leeds")], wait=30)
    page = office.page
    await page.set_viewport_size({"width": 390, "height": 844})
    await office.open(f"/reviews/{await review_of(world.sp, 'call', 'handoff')}")
    await expect(page.get_by_role("heading", level=1)).to_be_in_viewport()
    await expect(page.locator("#done")).to_contain_text(re.compile("block card.*4417.*B-77", re.DOTALL))
    await expect(page.locator("#facts")).to_contain_text("Leeds")  # Which was established after the handoff.
    assert await page.evaluate("scrollY") == 0

    runs = [f"a-long-name-that-two-calls-from-one-contact-centre-share-{end}" for end in ("one", "two")]
    for each in runs:
        await open_decision(office, each)
    await page.get_by_label("Override").check()
    assert (await page.get_by_label("Amount pence").bounding_box())["width"] > 300
    await office.open("/?kind=proposal")
    for each in runs:
        await page.get_by_text(each).scroll_into_view_if_needed()
        await expect(page.get_by_text(each)).to_be_in_viewport(ratio=1)
    assert await page.evaluate(
        "[...document.querySelectorAll('html, .flush')].every(e => e.scrollWidth <= e.clientWidth)"
    )
