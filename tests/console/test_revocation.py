"""Revoking tokens and sessions, with two copies of the console and of the gateway on servers in memory."""

import contextlib
import dataclasses
import hashlib
import string
import time

import pytest
from itsdangerous import URLSafeSerializer

from safepoint.adapters.frozen import _EndedLog
from safepoint.admin import access
from safepoint.apps.console import sessions
from safepoint.apps.console.identity import read_token
from safepoint.cli.tokens import _described
from safepoint.common.access_events import append_event, event_about, longest_revocation, now
from safepoint.core.access.events import AccessEventKind, Credential
from safepoint.core.access.ledger import Ledger
from safepoint.core.errors import Unavailable
from safepoint.core.policy.reviewing import Role
from safepoint.core.ports import Topic
from safepoint.gateway.app import create_app
from safepoint.pipeline.runtime import access_list
from tests.console.harness import SECRET, Browser, console_on, token_for
from tests.gateway import copies as gateway
from tests.gateway.test_conversations import events, host, on_a_socket
from tests.support.waiting import until

DAY = 86_400 * 10**6


@pytest.fixture(autouse=True)
def _quick_polls(monkeypatch):
    monkeypatch.setattr(access_list, "_POLL_SECONDS", 0.01)


@pytest.fixture(scope="module")
def routes():
    return create_app()


@pytest.fixture
async def log(world):
    return world.sp._connected().backend.log


@pytest.fixture
async def consoles(world):
    return [console_on((await world.client())._connected()) for _ in range(2)]


@pytest.fixture
async def copy(world, routes):
    return gateway.Copy(await world.client(), routes)


def token_of_the_first_release(purpose, secret, **fields):
    signer = URLSafeSerializer([secret], salt=f"safepoint.{purpose}", signer_kwargs={"digest_method": hashlib.sha256})
    return signer.dumps({"tenant": "default", "expires": time.time() + 3600} | fields)


async def status(copy, token):
    return (await copy.get("/v1/runs", headers={"Authorization": f"Bearer {token}"})).status_code


async def becomes(copy, token, expected):
    async def has_it():
        return await status(copy, token) == expected

    await until(has_it)


async def signed_in(console, token):
    browser = Browser(console)
    assert (await browser.get("/sign-in", params={"token": token}, follow_redirects=False)).status_code == 303
    return browser


def copied(browser, console):
    thief = Browser(console)
    thief.cookies = browser.cookies
    return thief


async def is_signed_out(browser):
    async def nobody():
        return await browser.who() is None

    await until(nobody)
    assert (await browser.get("/runs")).url.path == "/sign-in"


@contextlib.contextmanager
def cut_off(backend):
    """One process loses Kafka."""

    async def refuse(*_):
        raise Unavailable("Kafka is out of reach.")

    with pytest.MonkeyPatch.context() as patch:
        for name in ("read", "bounds", "append"):
            patch.setattr(backend.log, name, refuse)
        yield


@pytest.mark.parametrize("release", ["first", "this"])
async def test_an_agents_token_is_revoked_alone_and_stays_so_in_a_new_copy(world, copy, routes, log, release):
    old = token_of_the_first_release("gateway.token", gateway.SECRET, name="tester")
    leaked, other = old if release == "first" else gateway.token(), gateway.token()
    assert await status(copy, leaked) == 200
    await access.revoke(log, _described(leaked), "operator")
    await becomes(copy, leaked, 401)
    # The last character of a signature has two spare bits, so a token has four spellings.
    alphabet = string.ascii_uppercase + string.ascii_lowercase + string.digits + "-_"
    respelled = leaked[:-1] + alphabet[alphabet.index(leaked[-1]) ^ 1]
    assert "revoked" in (await copy.get("/v1/runs", headers={"Authorization": f"Bearer {respelled}"})).text
    restarted = gateway.Copy(await world.client(), routes)
    assert [await status(restarted, each) for each in (leaked, other)] == [401, 200]


def test_a_tokens_id_is_a_stored_format():
    expected = hashlib.sha256(b"token\0acme\0bot\0agent\x001772444400250000").hexdigest()[:32]
    assert Credential.of_token("acme", "bot", "agent", 0, 1772444400.25).id == expected


async def test_a_request_asks_no_server_about_its_token(world, routes, monkeypatch):
    monkeypatch.setattr(access_list, "_POLL_SECONDS", 3600)
    copy, token = gateway.Copy(await world.client(), routes), gateway.token()
    assert await status(copy, token) == 200
    with cut_off(copy.backend):
        assert await copy.app.state.gateway.callers.identify(token)


async def test_a_token_that_is_revoked_during_a_slow_body_does_nothing(world, copy, log):
    token = gateway.token()

    async def body():
        yield b"{"
        await access.revoke(log, _described(token), "operator")
        await becomes(copy, token, 401)
        yield b"}"

    headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
    assert (await copy.post("/v1/runs/case/open", content=body(), headers=headers)).status_code == 401


async def test_a_revoked_tokens_stream_ends_and_anothers_goes_on(world, log):
    host(world.sp)
    leaked = gateway.token()
    async with (
        on_a_socket(world) as (http, serving),
        events(http, headers={"Authorization": f"Bearer {leaked}"}) as ended,
        events(http) as other,
    ):
        await access.revoke(log, _described(leaked), "operator")
        assert await ended.block() is None
        await until(lambda: len(serving.streams) == 1)
        with pytest.MonkeyPatch.context() as patch, cut_off(serving.connection.backend):
            patch.setattr(access_list, "_STALE_SECONDS", 0)
            assert await other.block() is None


async def test_a_copy_that_loses_kafka_serves_for_a_while_and_then_lets_nobody_in(copy, log, monkeypatch):
    good, before, during = (gateway.token() for _ in range(3))
    await access.revoke(log, _described(before), "operator")
    await becomes(copy, before, 401)
    callers = copy.app.state.gateway.callers
    with cut_off(copy.backend):
        await access.revoke(log, _described(during), "operator")
        assert await callers.identify(good)
        monkeypatch.setattr(access_list, "_STALE_SECONDS", 0)
        assert [await status(copy, each) for each in (good, before, during)] == [503, 401, 503]
    assert [await status(copy, each) for each in (good, before, during)] == [200, 401, 401]


async def test_a_copy_that_starts_without_kafka_lets_nobody_in(world, routes):
    sp = await world.client()
    with cut_off(sp._connected().backend):
        copy = gateway.Copy(sp, routes)
        with pytest.raises(Unavailable, match="cannot tell what has been revoked"):
            await copy.app.state.gateway.callers.identify(gateway.token())
    assert await status(copy, gateway.token()) == 200


async def test_a_gateway_on_a_frozen_postgres_still_reads_the_live_revocations(world, routes, log):
    sp, token = await world.client(), gateway.token()
    await access.revoke(log, _described(token), "operator")
    backend = sp._connected().backend
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "log", _EndedLog(backend, []))
        assert await status(gateway.Copy(sp, routes), token) == 401


async def test_a_message_that_is_no_event_hides_no_revocation(copy, log):
    token = gateway.token()
    for junk in (None, b"not JSON", b'{"event": "name_revoked", "v": 1}'):
        await log.append(Topic.ACCESS, b"tokens", junk)
    await access.revoke(log, _described(token), "operator")
    await becomes(copy, token, 401)
    assert await status(copy, gateway.token()) == 200


@pytest.mark.parametrize(("days_kept", "expected"), [(7, 401), (400, 200)])
async def test_a_topic_that_may_have_dropped_a_revocation_vouches_only_for_what_it_has(
    world, routes, log, monkeypatch, days_kept, expected
):
    dropped, kept = gateway.token(), gateway.token()
    for token in (dropped, kept):
        await append_event(log, event_about(_described(token), AccessEventKind.TOKEN_ISSUED, None))
    sp = await world.client()

    async def bounds(*_):
        return 1, 2

    async def lifetime(_):
        return days_kept * 86_400

    monkeypatch.setattr(sp._connected().backend.log, "bounds", bounds)
    monkeypatch.setattr(sp._connected().backend.log, "lifetime", lifetime)
    copy = gateway.Copy(sp, routes)
    assert [await status(copy, each) for each in (dropped, kept)] == [expected, 200]


async def test_signing_out_ends_a_copied_cookie_on_every_copy(consoles):
    token = token_for("one", Role.SENIOR)
    browser, elsewhere = await signed_in(consoles[0], token), await signed_in(consoles[0], token)
    thieves = [copied(browser, console) for console in consoles]
    assert all([await each.who() for each in thieves])
    assert (await browser.submit("/sign-out")).status_code == 200
    assert await thieves[0].who() is None
    await is_signed_out(thieves[1])
    assert await elsewhere.who()


async def test_a_new_session_counts_at_once_on_every_copy_and_ends_the_one_it_replaces(world, monkeypatch):
    monkeypatch.setattr(access_list, "_POLL_SECONDS", 3600)
    one, two = [console_on((await world.client())._connected()) for _ in range(2)]
    await signed_in(two, token_for("two", Role.SENIOR))
    browser = await signed_in(one, token_for("one", Role.SENIOR))
    assert await copied(browser, two).who()
    earlier = copied(browser, one)
    await browser.get("/sign-in", params={"token": token_for("one", Role.REVIEWER)})
    assert (await earlier.who(), await browser.who()) == (None, ("one", "Reviewer", "default"))


async def test_signing_out_without_kafka_says_so_and_reaches_the_other_copies_later(consoles, monkeypatch):
    browser = await signed_in(consoles[0], token_for("one", Role.SENIOR))
    here, there = (copied(browser, console) for console in consoles)
    assert await there.who()
    with cut_off(consoles[0].site.connection.backend):
        monkeypatch.setattr(access_list, "_STALE_SECONDS", 0)
        assert (await browser.get("/runs")).status_code == 503
        answer = await browser.submit("/sign-out")
        assert (answer.status_code, "signed out of this browser" in answer.text) == (503, True)
        assert (await here.get("/runs")).url.path == "/sign-in"
    await is_signed_out(there)


@pytest.mark.parametrize("release", ["first", "this"])
async def test_revoking_a_session_ends_it_alone_and_revoking_its_token_ends_the_rest(consoles, log, release):
    old = token_of_the_first_release("console.token", SECRET, name="one", role="senior")
    token = old if release == "first" else token_for("one", Role.SENIOR)
    first, second = [await signed_in(console, token) for console in consoles]
    by_another_token = await signed_in(consoles[1], token_for("one", Role.SENIOR))
    session, *_ = await access.live_credentials(log, "one")
    await access.revoke_id(log, session.id, "operator", force=False)
    await is_signed_out(first)
    assert await second.who()
    await access.revoke_id(log, session.token, "operator", force=True)
    await is_signed_out(second)
    assert (await second.get("/sign-in", params={"token": token})).status_code == 401
    assert await by_another_token.who()
    assert len(await access.live_credentials(log)) == 1


async def test_revoking_a_name_ends_all_that_it_has_in_the_tenant_and_nothing_later(consoles, copy, log):
    tokens = [
        token_for("One", Role.SENIOR),
        token_of_the_first_release("console.token", SECRET, name="one", role="senior"),
    ]
    ended, agent = [await signed_in(consoles[0], each) for each in tokens], gateway.token(name="one")
    spared = [await signed_in(consoles[0], token_for(*each)) for each in [("two", "senior"), ("one", "senior", "acme")]]
    await access.revoke_name(log, "default", "ONE", "operator")
    for browser, token in zip(ended, tokens, strict=True):
        await is_signed_out(browser)
        assert (await browser.get("/sign-in", params={"token": token})).status_code == 401
    await becomes(copy, agent, 401)
    spared.append(await signed_in(consoles[1], token_for("one", Role.SENIOR)))
    assert all([await each.who() for each in spared])


async def test_a_session_that_opens_just_after_its_names_revocation_does_not_count(consoles, log):
    viewer, cookie = read_token(SECRET, token_for("one", Role.SENIOR)), {}
    await access.revoke_name(log, "default", "one", "operator")
    await consoles[0].site.sessions.open(cookie, viewer, by_token=True)
    assert await consoles[1].site.sessions.viewer(cookie) is None


async def test_sign_ins_are_bounded_for_each_token_and_in_all(consoles, monkeypatch):
    monkeypatch.setattr(sessions, "_SESSIONS_EACH_MAX", 2)
    monkeypatch.setattr(sessions, "_SESSIONS_MAX", 3)
    one, two = token_for("one", Role.SENIOR), token_for("two", Role.SENIOR)
    answers = [
        await Browser(consoles[0]).get("/sign-in", params={"token": each}, follow_redirects=False)
        for each in (one, one, one, two, two)
    ]
    assert [each.status_code for each in answers] == [303, 303, 429, 303, 429]


def test_a_fast_clock_or_a_repeated_event_changes_nothing_and_entries_go_once_they_have_expired():
    at, ledger = now(), Ledger()
    fast = Credential("a" * 32, "token", "default", "one", "agent", at + DAY, at + 2 * DAY)
    later, alone = dataclasses.replace(fast, id="b" * 32), dataclasses.replace(fast, id="c" * 32, name="two")
    issues = [event_about(each, AccessEventKind.TOKEN_ISSUED, None) for each in (fast, later, alone)]
    by_name = longest_revocation(AccessEventKind.NAME_REVOKED, None, tenant="default", name="one")
    for event in 2 * [issues[0], by_name, *issues[1:], event_about(alone, AccessEventKind.TOKEN_REVOKED, None)]:
        ledger.apply(event, at)
    assert ledger.live(at) == [later]
    ledger.drop_expired(fast.expires)
    assert ledger.is_revoked(alone)
    ledger.drop_expired(at + 3 * DAY)
    assert len(ledger) == 2  # The name's, as a token that is not recorded may last a year.
    ledger.drop_expired(at + 368 * DAY)
    assert len(ledger) == 0
