"""A real browser on a run's page. Its requests go straight to a console in this process, so no port is opened."""

import contextlib
from urllib.parse import urlencode

from playwright.async_api import expect

from tests.console.chromium import chromium_page
from tests.console.harness import ADDRESS

PHONE = {"width": 390, "height": 844}


def run_address(run, **query):
    return f"{ADDRESS}/run?{urlencode({'id': run} | query)}"


@contextlib.asynccontextmanager
async def reading(chromium, signed_in, run, **options):
    """The run's page, as `signed_in` sees it. A script's error or a breach of the security policy fails the test."""

    async def answer(route):
        response = await signed_in.get(route.request.url)
        await route.fulfill(status=response.status_code, headers=dict(response.headers), body=response.content)

    expect.set_options(timeout=20_000)
    async with chromium_page(chromium, **options) as page:
        complaints = []
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", complaints.append)
        await page.route("**/*", answer)
        await page.goto(run_address(run))
        yield page
        assert complaints == []


async def story_lines(page):
    """What each item shows, on one line and without its time."""
    return await page.locator(".story > li").evaluate_all(
        """items => items.map(item => [...item.querySelectorAll("time")]
            .reduce((text, time) => text.replace(time.innerText, ""), item.innerText).replace(/\\s+/g, " ").trim())"""
    )
