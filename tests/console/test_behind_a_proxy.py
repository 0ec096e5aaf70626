"""The console and the gateway behind real nginx, which ends TLS on a port of its own."""

import asyncio
import base64
import contextlib
import hmac

import httpx2
import pytest
from playwright.async_api import expect

from safepoint.apps.console.server import serve_console
from safepoint.apps.console.settings import load_console_settings
from safepoint.core.policy.reviewing import Role
from safepoint.local.ports import free_ports
from tests.console.chromium import chromium_page
from tests.console.harness import SECRET, propose, token_for
from tests.console.nginx import tls_proxy
from tests.console.provider import CLIENT_ID, CLIENT_SECRET, stand_in_provider
from tests.gateway.test_conversations import ID, PATH, Stream, bearer, host, on_a_socket
from tests.support.programs import debian_program
from tests.support.waiting import until

JSON = {"Content-Type": "application/json"}
pytestmark = pytest.mark.timeout(900)  # It may have to install nginx and Chromium.


@contextlib.asynccontextmanager
async def console_at(settings, port, **options):
    stopping, console = asyncio.Event(), load_console_settings(port=port, secret=SECRET, **options)
    serving = asyncio.create_task(serve_console(settings, console, "default", stopping, print))
    try:
        await asyncio.sleep(0)  # It listens before it first waits.
        assert not serving.done()
        yield
    finally:
        stopping.set()
        await serving


async def test_people_sign_in_decide_and_sign_out_in_a_browser(sp, settings, pipeline, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    chromium, (public, private) = debian_program("chromium", "chromium"), free_ports(2)
    # The provider is at 127.0.0.1, so the way back from it comes from another site.
    address, review = f"https://reviews.test:{public}", await propose(sp, "case")
    expect.set_options(timeout=60_000)
    async with stand_in_provider() as provider:
        provider.claims = {"email": "two@example.com", "safepoint_role": "reviewer"}
        oidc = {"oidc_issuer": provider.issuer, "oidc_client_id": CLIENT_ID, "oidc_client_secret": CLIENT_SECRET}
        async with (
            console_at(settings, private, url=address, **oidc),
            tls_proxy(tmp_path, public, private),
            chromium_page(chromium, ignore_https_errors=True) as page,
        ):
            requested, failed = [], []
            page.on("request", lambda request: requested.append(request.url))
            page.on("response", lambda response: response.status >= 400 and failed.append(response.url))

            await page.goto(f"{address}/reviews/{review}")
            await page.fill("#token", token_for("one", Role.SENIOR))
            await page.keyboard.press("Enter")
            await expect(page).to_have_url(f"{address}/reviews/{review}")
            (cookie,) = await page.context.cookies()
            flags = [cookie[name] for name in ("name", "domain", "secure", "httpOnly", "sameSite")]
            assert flags == ["__Host-safepoint", "reviews.test", True, True, "Lax"]
            await page.fill("form.act textarea", "My own view")
            await page.keyboard.press("Control+Enter")
            await expect(page.locator("body")).to_contain_text("A duplicate")

            (cookie,) = await page.context.cookies()
            await page.click("form.who button")
            await expect(page).to_have_url(f"{address}/sign-in")
            await page.context.add_cookies([cookie])
            # The longest address that is remembered, and sign-ins that were given up, make the largest cookie.
            wanted = f"{address}/runs?status=completed&filler={'x' * 960}"
            await page.goto(wanted)
            await expect(page).to_have_url(f"{address}/sign-in")
            for _ in range(4):
                await page.evaluate("fetch('/oidc/start', {redirect: 'manual'}).then(() => null)")
            await page.get_by_text("Continue with single sign-on").click()
            await expect(page).to_have_url(wanted)
            await expect(page.locator("form.who")).to_contain_text("two@example.com")
            assert failed == []
            assert [each for each in requested if not each.startswith((f"{address}/", provider.issuer))] == []

            # A page of another site posts a form, and even knows its token.
            csrf = await page.input_value("form.who [name=csrf]")
            await page.goto(f"{provider.issuer}/missing")
            await page.set_content(
                f'<form method="post" action="{address}/sign-out"><button name="csrf" value="{csrf}">Go</button></form>'
            )
            await page.click("button")
            await expect(page.locator("body")).to_contain_text("only from its own pages")
            await page.goto(f"{address}/sign-in?token={token_for('three', Role.SENIOR)}")
            await expect(page).to_have_url(f"{address}/")
    assert (tmp_path / "access.log").read_text() == ""


async def test_the_cookie_is_secure_behind_a_proxy_that_the_console_was_not_told_of(settings, tmp_path):
    public, private = free_ports(2)
    async with (
        console_at(settings, private),
        tls_proxy(tmp_path, public, private) as trust,
        httpx2.AsyncClient(verify=trust, trust_env=False, timeout=60) as http,
    ):
        answer = await http.get(f"https://127.0.0.1:{public}/sign-in?token={token_for('one', Role.SENIOR)}")
    assert (answer.headers["location"], answer.headers["set-cookie"].endswith("; secure")) == ("/", True)


@pytest.mark.parametrize("prefix", ["", "/safepoint"])
async def test_the_gateways_streams_bodies_and_signed_addresses_pass_the_proxy(world, tmp_path, monkeypatch, prefix):
    monkeypatch.setenv("SAFEPOINT_GATEWAY_TWILIO_SECRET", "twilio-token")
    (public,), go_on = free_ports(1), host(world.sp)
    address = f"https://127.0.0.1:{public}{prefix}"
    async with (
        on_a_socket(world, url=address if prefix else "") as (direct, gateway),
        tls_proxy(tmp_path, public, direct.base_url.port) as trust,
        httpx2.AsyncClient(base_url=address, headers=bearer(), verify=trust, trust_env=False, timeout=60) as http,
    ):
        async with http.stream("GET", f"{PATH}/events") as response:
            stream = Stream(response)
            assert await stream.take(1) == [("start", None)]
            await world.sp.send("support", ID, "a wait", message_id="m1", wait=0)  # The id has a slash in it.
            assert await stream.take(1) == [("chunk", "a")]  # Before the turn has ended, so nothing buffered it.
            go_on.set()
        await until(lambda: not gateway.streams)

        large = await http.put("/v1/profiles/c-1", content=b'{"fields": {}' + b" " * 7_000_000 + b"}", headers=JSON)
        assert large.status_code == 200

        form = {"CallSid": "CA1", "CallStatus": "ringing", "Direction": "inbound", "From": "+447700900123"}
        url = f"{address}/v1/contacts/twilio?next=https%3A%2F%2Fexample.com%2Fa%20b"
        for signed, expected in [(url, 200), (url.replace("https:", "http:"), 401)]:
            text = signed + "".join(name + value for name, value in sorted(form.items()))
            signature = base64.b64encode(hmac.digest(b"twilio-token", text.encode(), "sha1")).decode()
            assert (await http.post(url, data=form, headers={"X-Twilio-Signature": signature})).status_code == expected
