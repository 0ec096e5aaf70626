"""The Overview: what an operations lead reads on it, and where its figures lead."""

import html
import re
from datetime import timedelta

import pytest
from playwright.async_api import expect

from safepoint import EffectRejected
from safepoint.core.policy.reviewing import Role
from tests.console.browsing import office_on
from tests.console.harness import console_on, person
from tests.console.reading import PHONE
from tests.support.programs import debian_program
from tests.support.waiting import until

MARKUP = '<b id="from-label">new'


@pytest.fixture
async def week(world):
    """Twenty calls on each of two prompts, over two days. The old prompt hands off sixteen, and the new one two."""
    sp = world.sp

    @sp.tool
    async def refund() -> None:
        raise EffectRejected("too late")

    @sp.conversation("support")
    async def support(turn):
        turn.usage(model="small", input_tokens=100, output_tokens=10, cost=0.05)
        if turn.message == "refund":
            turn.usage(model="unlisted", input_tokens=5)
            await refund()
        if turn.message == "hard":
            await turn.handoff("desk", "Help")
        await turn.finish(outcome="transferred" if turn.message == "hard" else "resolved")

    for prompt, messages in (
        ("old", ["hard"] * 16 + ["easy"] * 3 + ["refund"]),
        (MARKUP, ["hard"] * 2 + ["easy"] * 18),
    ):
        for number, message in enumerate(messages):
            await sp.send("support", f"{prompt}-{number}", message, message_id="m", labels={"prompt": prompt})
        await world.advance(timedelta(days=1))


@pytest.mark.timeout(900)  # It may have to install Chromium.
async def test_a_lead_compares_two_prompts_and_follows_figures_to_their_runs(world, week):
    expect.set_options(timeout=30_000)
    async with office_on(world, debian_program("chromium", "chromium")) as office:
        page, complaints = office.page, []
        page.on("console", lambda message: complaints.append(message.text))
        runs = page.locator(".run-list tbody tr")
        await page.get_by_role("link", name="Overview").click()
        await expect(page.locator("#outcomes .key li")).to_have_text(["Resolved 22 55%", "Transferred 18 45%"])
        await expect(page.locator("#no_person .figure")).to_have_text("55%")
        await expect(page.locator("#cost .figure")).to_have_text("at least 2.00")
        await expect(page.locator("#models tr", has_text="unlisted")).to_contain_text("no price")
        bars = page.locator("#outcomes rect")
        heights = [(await each.bounding_box())["height"] for each in await bars.all()]
        assert [20 * each / sum(heights[:2]) for each in heights] == pytest.approx([4, 16, 18, 2], abs=0.2)

        await bars.nth(1).click()
        await expect(runs).to_have_count(16)
        await page.go_back()
        await page.locator("#tools tr", has_text="refund").get_by_role("link").nth(1).click()
        await expect(runs).to_have_count(1)
        await expect(page.get_by_role("list", name="Further filters")).to_contain_text("A tool failed")
        await page.get_by_role("button", name="Apply").click()
        await expect(runs).to_have_count(1)

        await office.open("/overview")
        await expect(page.get_by_label("From")).to_be_hidden()
        await page.get_by_label("Compare by label").select_option("prompt")
        await page.get_by_role("button", name="Show").click()
        await expect(page.locator("#groups thead th")).to_have_text([MARKUP, "old"])
        await expect(page.locator("#groups tr", has_text="Handed off").locator("td")).to_have_text(
            ["10% 3–30%", "80% 58–92%"]  # noqa: RUF001
        )
        await expect(page.locator("#comparisons li", has_text="Handed off")).to_contain_text("Clearly higher with old")
        await expect(page.locator("#comparisons li", has_text="A tool failed")).to_contain_text("No clear difference")
        await page.set_viewport_size(PHONE)
        assert await page.evaluate("document.documentElement.scrollWidth") <= PHONE["width"]
        await page.locator("#groups tr", has_text="Handed off").get_by_role("link").first.click()
        await expect(runs).to_have_count(2)
        await runs.first.get_by_role("link").click()
        await expect(page.locator("#about")).to_contain_text("100 tokens in, 10 out. Cost: 0.0500")
        assert complaints == []


async def test_each_days_share_leads_to_as_many_runs_as_it_counts(week, reviewer):
    page = (await reviewer.get("/overview?by=prompt&timezone=Asia/Kolkata")).text
    links = re.findall(r'href="(/runs\?[^"]+)">[\d.]+% \((\d+) of', page)
    assert len(links) == 5
    for address, count in links:
        assert (await reviewer.get(html.unescape(address))).text.count('class="row-link"') == int(count)


async def test_every_role_sees_its_own_tenant_only(world, week):
    console = console_on(world.sp._connected())
    async with person(console, "auditor", Role.READ_ONLY) as own, person(console, "lead", Role.SENIOR, "b") as other:
        assert "40 <span>runs" in (await own.get("/overview")).text
        page = (await other.get("/overview?tenant=default")).text
        assert "No runs began in this period" in page
        assert "prompt" not in page
        own.cookies.clear()
        assert (await own.get("/overview")).url.path == "/sign-in"


@pytest.mark.parametrize(
    ("query", "status", "shown"),
    [
        ("period=1d", 200, "No runs began"),
        ("period=90d&timezone=Nowhere/Known", 200, ", UTC</p>"),
        ("period=dates&since=2020-01-01&until=2020-01-31", 200, "to 31 Jan 2020, 23:59"),
        ("period=dates&since=2020-02-01&until=2020-01-01", 400, "“From” must be before “To”"),
        ("period=dates&since=yesterday", 400, "as dates, such as"),
        ("period=dates&since=0001-01-01", 400, 'role="alert"'),
        ("period=dates", 400, "Choose a period"),
    ],
)
async def test_a_period_is_shown_or_refused_beside_its_form(reviewer, query, status, shown):
    response = await reviewer.get(f"/overview?{query}")
    assert response.status_code == status
    assert shown in response.text
    assert "Compare by label" in response.text


async def test_outcome_and_usage_reach_the_page_and_the_customers_context_through_real_servers(sp, sign_in):
    async with sp.run("case", customer="c-1") as run:
        run.usage(model="small", input_tokens=1200, cost=1.5)
        await run.finish("card replaced", outcome="resolved")
    await until(lambda: sp.runs(outcome="resolved"))

    page = (await (await sign_in("lead")).get("/overview")).text
    assert "<bdi>Resolved</bdi> <b>1</b>" in page
    assert "<td>1,200</td><td>0</td><td>1.50</td>" in page
    async with sp.run(customer="c-1") as run:
        context = await run.context()
    assert (context.recent[0].outcome, context.profile["last_resolution"]) == ("resolved", "card replaced")
