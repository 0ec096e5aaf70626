import httpx2
import pytest
from joserfc.jwk import RSAKey

from tests.console.harness import Browser, console_app
from tests.console.provider import CLIENT_ID, CLIENT_SECRET, stand_in_provider

ACCOUNT = {"email": "one@example.com", "safepoint_role": ["reviewer", "senior", "staff"], "org": "acme"}


@pytest.fixture
async def provider(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    async with stand_in_provider() as running:
        running.claims = dict(ACCOUNT)
        yield running


def _console(settings, issuer, tenant_claim="org"):
    client = {"oidc_client_id": CLIENT_ID, "oidc_client_secret": CLIENT_SECRET}
    return console_app(settings, oidc_issuer=issuer, oidc_tenant_claim=tenant_claim, **client)


@pytest.fixture
async def app(unused_servers, provider):
    async with _console(unused_servers, provider.issuer) as built:
        yield built


async def _callback(browser):
    """Where the provider sends this browser back to."""
    started = await browser.get("/oidc/start", follow_redirects=False)
    async with httpx2.AsyncClient(trust_env=False) as outside:
        return (await outside.get(started.headers["location"])).headers["location"]


async def test_the_provider_says_who_signs_in_and_any_copy_can_finish(app, provider, unused_servers):
    async with Browser(app) as browser, _console(unused_servers, provider.issuer) as copy, Browser(copy) as at_copy:
        callback = await _callback(browser)
        assert (await at_copy.get(callback)).status_code == 401  # Another browser did not start this.
        at_copy.cookies = browser.cookies
        assert (await at_copy.get(callback, follow_redirects=False)).headers["location"] == "/"
        assert await at_copy.who() == ("one@example.com", "Senior reviewer", "acme")


async def test_without_a_tenant_claim_people_are_in_the_consoles_tenant(provider, unused_servers):
    settings = unused_servers.model_copy(update={"tenant": "brand"})
    async with _console(settings, provider.issuer, tenant_claim=None) as app, Browser(app) as browser:
        await browser.get(await _callback(browser), follow_redirects=False)
        assert await browser.who() == ("one@example.com", "Senior reviewer", "brand")


async def test_a_token_or_an_account_that_falls_short_opens_no_session(app, provider):
    async def status():
        async with Browser(app) as browser:
            answer = await browser.get(await _callback(browser), follow_redirects=False)
            assert await browser.who() is None
            return answer.status_code

    for change, expected in [
        ({"aud": "another-client"}, 401),
        ({"iss": "https://another.example"}, 401),
        ({"nonce": "another"}, 401),
        ({"exp": 1}, 401),
        ({"safepoint_role": "not-senior"}, 403),
        ({"email_verified": False}, 403),
        ({"email": None}, 403),
        ({"org": ["acme", "other"]}, 403),
    ]:
        provider.claims = ACCOUNT | change
        assert await status() == expected, change
    provider.claims, provider.signing_key = ACCOUNT, RSAKey.generate_key(2048, {"kid": "one"})
    assert await status() == 401


async def test_a_provider_that_does_not_answer_is_reported(provider, unused_servers):
    async with _console(unused_servers, f"{provider.issuer}/missing") as app, Browser(app) as browser:
        assert (await browser.get("/oidc/start")).status_code == 502
