"""The search box, the list of runs and the calibration page, as a person sees them in Chromium."""

import asyncio
import contextlib
import logging
import re
from datetime import timedelta
from zoneinfo import ZoneInfo

import httpx2
import pytest
from playwright.async_api import expect

from safepoint import Evidence, FieldPolicy, GatePolicy, Policy, Safepoint
from safepoint.admin.calibration.budgets import load_past
from safepoint.apps.console import runs
from safepoint.core.policy.budget_bounds import PastOutcomes
from safepoint.core.policy.budget_records import BudgetId
from safepoint.core.policy.reviewing import Role
from safepoint.pipeline.runtime.http import listen, serve_http
from safepoint.testing import World
from tests.console.chromium import chromium_page
from tests.console.harness import console_on, person, served, token_for
from tests.support.programs import debian_program

pytestmark = pytest.mark.timeout(900)  # It may have to install Chromium.

PHONE = {"viewport": {"width": 390, "height": 844}}
CRM = """
from safepoint import Safepoint

sp = Safepoint()

@sp.profiles.resolver
async def owner(address):
    return {"+447400000456": "c-8"}[address]
"""
SEARCH = "Search by phone number, e-mail address or id"


@contextlib.asynccontextmanager
async def supervisor(world, **options):
    """A signed-in page, and every request line that a proxy in front of the console would log."""
    stopping, logged = asyncio.Event(), []
    expect.set_options(timeout=30_000)
    with listen("127.0.0.1", 0) as listener:
        address = f"http://127.0.0.1:{listener.getsockname()[1]}"
        app = console_on(world.sp._connected(), address).asgi
        serving = asyncio.create_task(serve_http(app, listener, stopping))
        try:
            async with chromium_page(debian_program("chromium", "chromium"), base_url=address, **options) as page:
                page.on("request", lambda request: logged.append(f"{request.url} {request.headers}"))
                await page.goto(f"/sign-in?token={token_for('supervisor', Role.READ_ONLY)}")
                yield page, logged
        finally:
            stopping.set()
            await serving


async def begin(sp, run_id, *, finish=False, **options):
    async with sp.run(run_id, **options) as run:
        if finish:
            await run.finish()


async def fits_the_screen(page):
    return await page.evaluate("document.documentElement.scrollWidth <= innerWidth")


@pytest.fixture
async def customers(world):
    """A customer with a profile, one that only the CRM knows, and an unidentified caller with two conversations."""
    sp = world.sp
    sp._connected().phone_region = sp._connected().finder._region = "GB"

    @sp.profiles.resolver
    async def crm(address):
        if address == "+447400000999":
            raise ConnectionError(address)
        return {"+447400000456": "c-8"}.get(address)

    @sp.conversation("support")
    async def support(turn):
        await turn.finish()

    await sp.profiles.put("c-7", addresses=["+44 7400 000123", "mira@example.com"])
    await sp.profiles.put("c-9", addresses=["+44 7400 000321"])
    await sp.profiles.put("theirs", addresses=["+44 7400 000123"], tenant="other")
    await begin(sp, "case-1", customer="c-7")
    await begin(sp, "case-2", customer="c-8")
    await begin(sp, "case-3", customer="c-7", tenant="other")
    await sp.contacts.send("contact-1", address="+447400000123")
    await sp.contacts.send("CA-contact-2", address="+447400000123")
    chats = [(await sp.send("support", "whatsapp:+447400000789", "Hello", message_id=each)).run for each in "12"]
    call = (await sp.send("support", "CA-contact-2", "Hello", message_id="1")).run
    await world.settle()
    return chats, call


async def test_each_kind_of_id_is_found_in_any_spelling_and_only_in_the_tenant(customers, reviewer, caplog):
    caplog.set_level(logging.DEBUG)
    chats, call = customers
    expected = {
        ("c-7", " C-7\u200b ", "case-1\t", "contact-1", "07400 000 123", "\u202a+44 (0)7400 000-123\u202c"): ["case-1"],
        ("tel:+447400000123", " MIRA@example.com ", "mira @example.com", "Mira <mira@example.com>"): ["case-1"],
        ("c-8", "07400\u00a0000456"): ["case-2"],
        ("07400 000789", "+44 7400 000789", "whatsapp:+447400000789"): chats,
        ("CA-contact-2", call): [call],
        ("case-3", "theirs", "case", "%", "anonymous", "07400 000321", "07400 000999"): [],
    }
    for texts, run_ids in expected.items():
        for text in texts:
            page = (await reviewer.submit("/search", text=text)).text
            assert sorted(re.findall(r'href="/run\?id=([^"]+)"', page)) == run_ids, text
            assert ("Part of the search got no answer" in page) == (text == "07400 000999")
            assert ("This customer has no runs" in page) == (text == "07400 000321")
    assert not re.search(
        "7400 ?000|mira",
        "".join(each.getMessage() for each in caplog.records if "token=" not in each.getMessage()),
        re.IGNORECASE,
    )
    assert (await reviewer.submit("/search", text="x" * 600)).status_code == 400
    assert (
        (await reviewer.get("/search")).url.path == (await reviewer.submit("/search", text="\0 ")).url.path == "/runs"
    )


async def test_a_search_that_is_copied_from_a_log_shows_nobody_else_the_number(world, customers, reviewer):
    link = (await reviewer.submit("/search", text="07400 000123")).url
    for name, tenant in [("colleague", "default"), ("reviewer", "other")]:
        async with person(console_on(world.sp._connected()), name, Role.SENIOR, tenant) as other:
            page = (await other.get(link)).text
            assert "This search is no longer available" in page
            assert not re.search("07400 000|case-", page)
    assert "This search is no longer available" in (await reviewer.get("/runs?search=é")).text


async def test_the_command_searches_with_the_region_and_the_resolver_and_logs_no_number(
    sp, settings, pipeline, tmp_path
):
    (tmp_path / "crm.py").write_text(CRM)
    await begin(sp, "case", customer="c-8")

    @sp.conversation("support")
    async def support(turn):
        return "Hello"

    chat = (await sp.send("support", "+447400000456", "Hello", message_id="1")).run
    await sp._connected().require_all_persisted(60)
    settings = settings.model_copy(update={"phone_region": "GB", "loaders": f"{tmp_path / 'crm.py'}:sp"})
    with (tmp_path / "log").open("w") as log:
        async with (
            served(settings, "console", "--port", "0", stderr=log) as (_, link),
            httpx2.AsyncClient(follow_redirects=True, trust_env=False, timeout=60) as browser,
        ):
            csrf = re.search(r'name="csrf" value="([^"]+)"', (await browser.get(link)).text)[1]
            found, failed = [
                (await browser.post(httpx2.URL(link).join("/search"), data={"csrf": csrf, "text": text})).text
                for text in ("07400 000456", "07400 000999")
            ]
    assert re.findall(r'href="/run\?id=([^"]+)"', found) == [chat, "case"]
    assert "runs may be missing" in failed
    assert "The resolver failed" in (logged := (tmp_path / "log").read_text())
    assert not re.search("7400 ?000", logged)


async def test_a_search_survives_going_back_and_reaches_no_access_log(world, customers):
    async with supervisor(world) as (page, logged):
        await page.get_by_label(SEARCH).fill(" 07400 000 123 ")
        await page.keyboard.press("Enter")
        await expect(page.locator("#found")).to_have_text("Customer c-7")
        await page.get_by_role("row").filter(has_text="case-1").click()
        await page.wait_for_url("**/run?id=case-1")
        for leave in (page.go_back, page.reload):
            await leave()
            await expect(page.locator(".run-id")).to_have_text(["case-1"])
            await expect(page.get_by_label(SEARCH)).to_have_value("07400 000 123")
        await page.get_by_label(SEARCH).fill("nobody@example.com")
        await page.keyboard.press("Enter")
        await expect(page.get_by_role("heading", name="Nothing found for “nobody@example.com”")).to_be_visible()
    assert not re.search("07400.{1,3}000|nobody", "".join(logged))


async def test_filters_are_in_the_readers_zone_and_survive_paging_and_going_back(world, monkeypatch):
    monkeypatch.setattr(runs, "PAGE_ROWS", 2)
    sp, now = world.sp, world.now.astimezone(ZoneInfo("Asia/Tokyo"))
    midnight = now.replace(hour=0, minute=0, second=0, microsecond=0) + timedelta(days=2)
    for run_id, minutes in {"eve": -5, "first": 5, "noon": 720, "last": 1435, "morrow": 1445}.items():
        await world.advance(midnight + timedelta(minutes=minutes) - world.now)
        await begin(sp, run_id, finish=True, customer=f"c-{run_id}", labels={"channel": "voice"})
        await begin(sp, f"{run_id}-chat", finish=True, labels={"channel": "chat"})
        await begin(sp, f"{run_id}-open", labels={"channel": "voice"})
    agent, started = await world.client(), asyncio.Event()

    async def order(idempotency_key):
        started.set()
        await asyncio.Event().wait()

    async def die_in_an_order():
        async with agent.run("died") as run:
            await run.effect("order", order)

    dying = asyncio.create_task(die_in_an_order())
    await started.wait()
    await world.crash(agent)
    await world.advance(60)
    dying.cancel()
    await asyncio.wait([dying])

    async with supervisor(world, timezone_id="Asia/Tokyo", locale="en-GB", **PHONE) as (page, _):
        await page.goto("/runs")
        listed, day = page.locator(".run-id"), midnight.date().isoformat()
        await expect(page.get_by_role("row").filter(has_text="died").locator(".tag")).to_have_text(["In doubt"])
        await page.get_by_text("Filters", exact=True).click()
        for name in ("From", "To"):
            await page.get_by_label(name, exact=True).fill(day)
        await page.get_by_label("Outcome").select_option(label="Completed")
        await page.get_by_label("Channel").select_option("voice")
        await page.get_by_role("button", name="Apply").click()
        await expect(listed).to_have_text(["last", "noon"])
        for part in ("c-last", "Completed", "23:55", "channel: voice"):
            await expect(page.get_by_role("row").first.get_by_text(part)).to_be_in_viewport(ratio=1)
        assert await fits_the_screen(page)
        await page.get_by_role("link", name="Older runs").click()
        await expect(listed).to_have_text(["first"])
        await page.get_by_label("Outcome").select_option(label="In doubt")
        await page.get_by_role("button", name="Apply").click()
        await expect(page.get_by_text("No runs match these filters")).to_be_visible()
        await page.go_back()
        await expect(listed).to_have_text(["first"])
        for name, value in {"From": day, "To": day, "Outcome": "outcome:completed", "Channel": "voice"}.items():
            await expect(page.get_by_label(name, exact=True)).to_have_value(value)
        await page.goto("/runs?in_doubt=1")
        await expect(listed).to_have_text(["died"])


async def test_calibration_gives_each_field_a_verdict_and_shows_what_it_rests_on():
    gate = GatePolicy(verify_excerpts=False, sample_rate=0, fields={"intent": FieldPolicy(max_error=0.2)})
    async with World(Safepoint(policy=Policy(gate=gate))) as world:
        sp = world.sp

        async def claim(field, confidence, right=None):
            async with sp.run() as run:
                verdict = await run.claim(field, "x", confidence=confidence, evidence=[Evidence(source="crm")])
            if right is not None and verdict.status == "committed":
                await sp.outcome(run.id, field, correct=right)
            elif right:
                await sp.reviews.assess(verdict.id, "Checked", reviewer="desk-1")
                await sp.reviews.decide(verdict.id, "approve", reviewer="desk-1")

        for number in range(16):
            await claim("amount", 0.99, right=number % 2 == 0)
            await claim("branch", 0.9, right=True)
        await claim("branch", 0.5, right=True)
        await claim("branch", 0.5)
        await claim("intent", 0.95)
        await load_past(sp._connected().backend, BudgetId("default", "intent"), PastOutcomes.of([(0.95, True)] * 300))
        await world.advance(3600)
        await claim("intent", 0.95)
        await world.settle()

        async with supervisor(world, **PHONE) as (page, _):
            await page.goto("/calibration")
            verdicts = page.locator(".verdicts .tag")
            await expect(verdicts).to_have_text(
                ["Too loose: act now", "About 83 more reviews needed", "Within its budget"]
            )
            await expect(page.locator(".verdict")).to_contain_text("16 claims that reach the threshold, 8 were wrong")
            await expect(page.get_by_text("No figure here is weighted")).to_be_visible()
            bar, axis = (
                await page.locator(".bar").bounding_box(),
                await page.locator("#reliability .guide").evaluate("line => line.getBoundingClientRect().toJSON()"),
            )
            assert (bar["x"] + bar["width"] / 2 - axis["x"]) / axis["width"] == pytest.approx(0.99, abs=0.005)
            assert await fits_the_screen(page)

            await page.get_by_role("link", name="branch").click()
            await expect(page.locator(".figures dt").filter(has_text="Right")).to_have_text("Right weighted")
            await expect(page.locator(".figures dt").first).to_have_text("Claims checked count")
            await page.get_by_label("Judge it by a limit of").fill("20")
            await page.keyboard.press("Enter")
            await expect(page.locator(".verdict h3")).to_contain_text(re.compile("Within the limit of 20%|Stricter"))

            await page.get_by_role("link", name="intent").click()
            await expect(page.locator(".changes li")).to_contain_text(["Set to 0.95", "Every claim is held"])
            await expect(page.get_by_role("img", name="The threshold over time")).to_be_visible()
