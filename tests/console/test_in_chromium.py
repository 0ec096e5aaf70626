"""The real command, a real worker and a real browser. Nothing is clicked."""

import asyncio

import httpx2
import psutil
import pytest
from playwright.async_api import expect

from safepoint import Evidence
from safepoint.apps.worker.worker import Worker
from tests.console.chromium import chromium_page
from tests.console.harness import served
from tests.support.pipeline import client
from tests.support.programs import debian_program
from tests.support.waiting import until

MARKUP = '</textarea>"><b id="from-customer">charged {{ 1 + 1 }} times</b>'
ACTION = {"order": "00123", "amount": 86.4, "memo": f"\n{MARKUP}", "label": MARKUP}


@pytest.fixture(scope="module")
def chromium():
    return debian_program("chromium", "chromium")


@pytest.mark.timeout(900)  # It may have to install Chromium.
async def test_two_phases_by_keyboard_alone_wake_the_parked_run(chromium, sp, settings, pipeline, tmp_path):
    host, stopping, log = client(settings), asyncio.Event(), tmp_path / "log"

    @host.agent("support")
    async def support(run, _):
        evidence = [Evidence(source=MARKUP, excerpt=MARKUP)]
        run.state["said"] = MARKUP
        decision = await run.propose("dispute", "Refund in full", action=ACTION, confidence=0.91, evidence=evidence)
        return [decision.status, decision.action, decision.note]

    async def parked():
        return (await sp.history("call"))[-1].outcome == "awaiting_input"

    working = asyncio.create_task(Worker(host, 1).run(stopping))
    expect.set_options(timeout=60_000)
    try:
        with log.open("w") as stderr:
            async with served(settings, "console", "--port", "0", stderr=stderr) as (console, link):
                sockets = psutil.Process(console.pid).net_connections()
                assert [each.laddr.ip for each in sockets if each.status == psutil.CONN_LISTEN] == ["127.0.0.1"]
                async with chromium_page(chromium) as page:
                    complaints, hosts = [], set()
                    page.on("console", lambda message: complaints.append(message.text))
                    page.on("pageerror", complaints.append)
                    page.on("request", lambda request: hosts.add(httpx2.URL(request.url).netloc))
                    await page.goto(link)
                    await expect(page.get_by_text("Nothing is waiting here")).to_be_visible()
                    await sp.start("support", "call")
                    await until(parked)
                    await expect(page.locator("#filter-proposal b")).to_have_text("1")  # With no reload.
                    await _review(page)
                    assert await sp.result("call") == ["overridden", ACTION | {"amount": 40.0}, "Only one settled"]

                    await page.goto(str(httpx2.URL(link).join("/run?id=call&tab=records")))
                    await expect(page.locator(".timeline")).to_contain_text("charged {{ 1 + 1 }} times</b>")
                    await expect(page.locator("#from-customer")).to_have_count(0)
                assert (complaints, hosts) == ([], {httpx2.URL(link).netloc})
                console.terminate()
                assert (await console.stdout.read(), await console.wait()) == (b"", 0)
    finally:
        stopping.set()
        await working
    assert "listening" in log.read_text()
    assert not [each for each in (httpx2.URL(link).params["token"], "charged", "pending") if each in log.read_text()]


async def _review(page):
    async def go(key):
        async with page.expect_navigation():
            await page.keyboard.press(key)

    await page.keyboard.press("j")
    await go("Enter")
    await expect(page.get_by_label("Based on this evidence, what would you conclude?")).to_be_focused()
    await expect(page.locator("blockquote")).to_have_text(MARKUP)
    source = await page.content()
    assert not [each for each in ("Refund in full", "0.91", "86.4") if each in source]

    await page.keyboard.type("One is pending")
    await page.keyboard.press("Tab")
    await go("Enter")
    await expect(page.locator("#conclusion")).to_contain_text("Refund in full")
    await expect(page.locator(".confidence b")).to_have_text("0.91")
    await expect(page.locator("[name=decision]:checked")).to_have_count(0)
    await expect(page.locator("#from-customer")).to_have_count(0)

    await page.keyboard.press("Alt+o")
    await _tab_to(page, page.get_by_label("Amount", exact=True))
    await page.keyboard.type("40")
    await _tab_to(page, page.get_by_label("Reason"))
    await page.keyboard.type("Only one settled")
    await go("Control+Enter")
    await expect(page.get_by_role("status")).to_contain_text("closed: overridden")
    await go("q")
    await expect(page.get_by_text("Nothing is waiting here")).to_be_visible()


async def _tab_to(page, field):
    for _ in range(12):
        await page.keyboard.press("Tab")
        if await field.evaluate("field => field === document.activeElement"):
            return
    raise AssertionError(f"Tab does not reach {field}")
