"""The web chat as it is run: its own process, a real browser, and a model behind the `openai` client."""

import asyncio
import contextlib
import re
from pathlib import Path

import httpx2
import pytest
from playwright.async_api import expect

from tests.console.chromium import chromium_page
from tests.conversations.desk import answers, decide
from tests.examples.model_server import BREAK_OFF, model_server
from tests.support.pipeline import consumers, process, python
from tests.support.programs import debian_program
from tests.support.waiting import until

APP = Path(__file__).parents[2] / "examples" / "web_chat" / "app.py"
NO_MODEL = {"CHAT_BASE_URL": "", "CHAT_MODEL": "", "CHAT_API_KEY": "", "PORT": "0", "no_proxy": "127.0.0.1"}
MARKUP = '<img src=x onerror="document.title=1"> & <b>bold</b>'


@pytest.fixture(scope="module")
def chromium():
    return debian_program("chromium", "chromium")


@contextlib.asynccontextmanager
async def web_chat(settings, log, **environment):
    """Yields its address."""
    with log.open("w") as output:
        options = {"env": NO_MODEL | environment, "stdout": output, "stderr": output}
        async with process(settings.model_copy(update={"lease_seconds": 30}), APP, **options) as app:

            async def address():
                assert app.returncode is None, log.read_text()
                return re.search(r"running on (http://\S+)", log.read_text())

            await until(address)
            yield (await address())[1]


async def say(page, text):
    await expect(page.get_by_role("button", name="Send")).to_be_enabled()
    await page.get_by_label("Your message").fill(text)
    await page.keyboard.press("Enter")


@pytest.mark.timeout(900)  # It may have to install Chromium.
async def test_a_chat_in_a_browser(chromium, settings, sp, tmp_path):
    expect.set_options(timeout=30_000)
    async with (
        consumers(settings, "persister"),
        model_server() as model,
        web_chat(settings, tmp_path / "log", CHAT_BASE_URL=model.url, CHAT_MODEL="test", CHAT_API_KEY="key") as url,
        chromium_page(chromium) as page,
    ):
        errors, said, bubbles, draft = [], [], page.locator("#said p"), page.locator("#draft")
        page.on("pageerror", lambda error: errors.append(error))

        async def shows(*more):
            said.extend(more)
            await expect(bubbles).to_have_text(said)
            await expect(draft).to_be_empty()

        await page.goto(url)
        await expect(page.locator("#model")).to_have_text("Model: test")

        # The reply streams as text, and goes on through a reload.
        model.will(MARKUP, rest := asyncio.Event(), " to you too.")
        await say(page, MARKUP)
        await expect(draft).to_have_text(MARKUP)
        await page.reload()
        await expect(bubbles).to_have_text([MARKUP])
        await expect(draft).to_have_text(MARKUP)
        rest.set()
        await shows(MARKUP, f"{MARKUP} to you too.")

        # The response to a message is lost, and the model makes every mistake before it gets the refund right.
        async def lose_the_response(route):
            await route.fetch()
            await route.abort()

        await expect(page.get_by_role("button", name="Send")).to_be_enabled()
        await page.route("**/messages", lose_the_response, times=1)
        model.will("One moment. ", ("list_orders", ""), ("pay", "{}"), ("refund", '{"order": "A-1'), ("refund", "[49]"))
        model.will(("refund", '{"order": "A-17", "amount": "all"}'), ("refund", '{"order": "A-17", "amount": 49}'))
        model.will("I have refu", BREAK_OFF)
        model.will("I have refunded 49.")
        await say(page, "My kettle came broken")
        await shows("My kettle came broken", "I have refunded 49.")
        told = [each["content"] for each in model.requests[2]["messages"] if each["role"] == "tool"]
        for words, answer in zip(("kettle", "no such tool", "not a JSON", "not a JSON"), told, strict=True):
            assert words in answer

        # Stop keeps what was shown.
        model.will("Our policy 🫖 is", asyncio.Event())
        await say(page, "What is your policy?")
        await expect(draft).to_have_text("Our policy 🫖 is")
        await page.get_by_role("button", name="Stop").click()
        await shows("What is your policy?", "Our policy 🫖 is")
        await expect(page.get_by_role("status")).to_have_text("Stopped.")

        # A supervisor's decision appears with no further message.
        model.will(("refund", '{"order": "B-52", "amount": 420}'))
        model.will("I have asked a supervisor.")
        model.will("The supervisor agreed: 420 is on its way.")
        await say(page, "The coffee machine leaks")
        await shows("The coffee machine leaks", "I have asked a supervisor.")
        await until(sp.reviews.list)
        await decide(sp)
        await shows("The supervisor agreed: 420 is on its way.")
        await page.reload()
        await shows()

        assert answers(model.requests[-1]["messages"])[1:] == ["rejected", "applied", "awaiting_approval", "applied"]
        assert (model.refusals, model.keys, errors) == ([], {"Bearer key"}, [])
        assert model.requests[0]["tools"][1]["function"]["parameters"]["required"] == ["order", "amount"]
        for width, height in ((1280, 800), (390, 760)):
            await page.set_viewport_size({"width": width, "height": height})
            assert await page.evaluate("document.documentElement.scrollWidth") == width
            await page.screenshot(path=tmp_path / f"{width}.png")


async def test_with_no_model_the_stand_in_answers_and_each_visitor_has_their_own_chat(settings, tmp_path):
    async with (
        web_chat(settings, tmp_path / "log") as url,
        httpx2.AsyncClient(base_url=url, trust_env=False, timeout=30) as first,
        httpx2.AsyncClient(base_url=url, trust_env=False, timeout=30) as second,
    ):
        message = {"id": "m1", "text": "My kettle came broken", "wait": True}
        assert (await first.post("/messages", json=message)).status_code == 401
        await asyncio.gather(first.get("/"), second.get("/"))
        assert (await first.post("/messages", json=message)).json() == {"status": "answered"}
        assert (await first.post("/messages", json=message | {"text": "Other words"})).status_code == 400
        history = (await first.get("/history")).json()
        assert history["model"] is None
        assert [each["content"][:25] for each in history["messages"]] == [message["text"], "Your refund has been made"]

        second.cookies.set("chat_run", first.cookies["chat_run"])
        assert (await second.get("/history")).json()["messages"] == []
        second.cookies.delete("chat_run")
        await second.post("/messages", json=message | {"text": "coffee", "wait": False})
        async with second.stream("GET", "/events") as events:
            async for line in events.aiter_lines():
                if line.startswith("data:"):
                    break
        assert line.startswith('data: {"value": "A ')


async def test_a_key_with_no_address_is_refused(settings):
    output = await python(settings, APP, env=NO_MODEL | {"CHAT_API_KEY": "key"}, timeout=60)
    assert (output.status, "Set both CHAT_BASE_URL and CHAT_MODEL" in output.err) == (1, True)
