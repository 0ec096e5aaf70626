import re
import time
from types import SimpleNamespace

import pytest

from safepoint import ConfigError
from safepoint.apps.console import identity
from safepoint.apps.console.identity import Viewer, issue_token, read_token
from safepoint.apps.console.settings import load_console_settings
from safepoint.core.policy.reviewing import Role
from tests.console.harness import SECRET, Browser, command, console_app, person, token_for

REVIEW = "0" * 32
PAGES = ["/", "/next", "/overview", "/runs", "/run?id=a", "/calibration", f"/reviews/{REVIEW}"]
FORMS = [f"/reviews/{REVIEW}/assess", f"/reviews/{REVIEW}/decide", "/sign-out"]


@pytest.fixture
async def app(unused_servers):
    async with console_app(unused_servers) as built:
        yield built


async def test_every_page_and_form_needs_a_session(app):
    async with Browser(app) as browser:
        responses = [await browser.get(path) for path in PAGES] + [await browser.submit(path) for path in FORMS]
        assert all(each.url.path == "/sign-in" or each.status_code == 401 for each in responses)
        # Signing in leads to the page last asked for.
        pasted = await browser.submit("/sign-in", token=f" {token_for('one', Role.REVIEWER)} ")
        assert pasted.url.path == PAGES[-1]
        # No server is there.
        assert pasted.status_code == 503
        assert "cannot reach its data" in pasted.text
        await browser.submit("/sign-out")
        assert await browser.who() is None


async def test_only_a_current_token_under_the_secret_signs_in(app, monkeypatch):
    good = token_for("one", Role.READ_ONLY)
    promoted = token_for("one", Role.SENIOR).rpartition(".")[0] + "." + good.rpartition(".")[2]
    expired = issue_token(SECRET, Viewer(name="one", role=Role.SENIOR, tenant="default", expires=time.time() - 1))
    foreign = issue_token("another secret", Viewer.lasting(1, "one", Role.SENIOR, "default"))
    async with Browser(app) as browser:
        for token in (promoted, expired, foreign, "", "é\0."):
            assert (await browser.get("/sign-in", params={"token": token})).status_code == 401
            assert await browser.who() is None
        opened = await browser.get("/sign-in", params={"token": good}, follow_redirects=False)
        assert "httponly; samesite=lax" in opened.headers["set-cookie"]
        assert await browser.who() == ("one", "Read-only", "default")
        # The session ends when the token would have.
        monkeypatch.setattr(identity, "time", SimpleNamespace(time=lambda: time.time() + 3601))
        assert await browser.who() is None


async def test_a_form_must_come_from_the_same_session_and_be_of_bounded_size(app):
    async with person(app, "one", Role.SENIOR) as one, person(app, "two", Role.SENIOR) as two:
        theirs = re.search(r'name="csrf" value="([^"]+)"', (await two.get("/sign-in")).text)[1]
        for path in [*FORMS, "/sign-in"]:
            assert (await one.post(path, data={"text": "a"})).status_code == 403
            assert (await one.submit(path, csrf=theirs)).status_code == 403
            assert (await one.submit(path, csrf="é")).status_code == 403
        assert (await one.assess(REVIEW, "a" * 2**20)).status_code == 413
        assert await one.who()


async def test_copies_share_sessions_and_answer_only_to_their_own_name(unused_servers):
    address = "https://reviews.example"
    async with (
        console_app(unused_servers, address) as one,
        console_app(unused_servers, address) as two,
        Browser(one, address) as at_one,
        Browser(two, address) as at_two,
    ):
        opened = await at_one.get(f"/sign-in?token={token_for('one', Role.SENIOR)}", follow_redirects=False)
        assert re.fullmatch(r"__Host-.*; secure", opened.headers["set-cookie"])
        at_two.cookies = at_one.cookies
        assert await at_two.who() == ("one", "Senior reviewer", "default")

        for host, status in [("other.example", 400), ("reviews.example.other.example", 400), ("[::1]:8750", 200)]:
            assert (await at_one.get("/sign-in", headers={"host": host})).status_code == status
        assert (await at_one.get("/healthz", headers={"host": "copy-1:8750"})).status_code == 200
        for path in ("/sign-in", "/missing"):
            headers = (await at_one.get(path)).headers
            assert headers["content-security-policy"].startswith("default-src 'none'")
            assert "unsafe" not in headers["content-security-policy"]
            assert headers["cache-control"] == "no-store"


@pytest.mark.parametrize(
    ("given", "named"),
    [
        ({"host": "0.0.0.0"}, "SECRET and SAFEPOINT_CONSOLE_URL"),
        ({"host": ""}, "SECRET"),
        ({"url": "https://reviews.example"}, "SECRET"),
        ({"secret": "too-short"}, "SECRET"),
        ({"secret": SECRET, "url": "https://reviews.example/console"}, "URL"),
        ({"secret": SECRET, "oidc_issuer": "https://id.example"}, "OIDC_CLIENT_ID"),
        ({"secret": SECRET, "oidc_issuer": "http://id.example", "oidc_client_id": "a"}, "OIDC_ISSUER"),
        ({"trace_url": "https://traces.example/"}, "TRACE_URL"),
    ],
)
def test_unsafe_or_incomplete_settings_are_refused_by_name(given, named):
    with pytest.raises(ConfigError, match=f"SAFEPOINT_CONSOLE_{named}") as refused:
        load_console_settings(**given)
    assert "too-short" not in str(refused.value)


async def test_the_command_issues_a_token_bound_to_name_role_and_tenant(unused_servers):
    arguments = ["tokens", "issue", "one", "--role", "senior", "--tenant", "acme", "--hours", "2"]
    before = time.time()
    issued = await command(unused_servers, *arguments, SAFEPOINT_CONSOLE_SECRET=SECRET)
    viewer = read_token(SECRET, issued.stdout.strip())
    assert (viewer.name, viewer.role, viewer.tenant) == ("one", Role.SENIOR, "acme")
    assert before <= viewer.expires - 7200 <= time.time()
    assert "SAFEPOINT_CONSOLE_SECRET" in str((await command(unused_servers, *arguments)).exception)
