"""What the specification of CloudEvents' webhooks asks of a target, beyond reading events."""

import asyncio
import contextlib
from urllib.parse import quote, quote_plus

import httpx2
import pytest

from safepoint.local import free_ports
from safepoint.testing import World
from tests.support.pipeline import process
from tests.support.waiting import until
from tests.webhooks import events
from tests.webhooks.test_receiving import client, published

SECRET = "hunter2+a secret/="
PATH = "/v1/contacts/cloudevents"
ORIGIN = {"WebHook-Request-Origin": "eventgrid.azure.net"}


@pytest.fixture
async def world(monkeypatch):
    for source in ("CLOUDEVENTS", "GENESYS"):
        monkeypatch.setenv(f"SAFEPOINT_GATEWAY_{source}_SECRET", SECRET)
    async with World() as world:
        yield world


async def test_a_sender_is_given_consent_and_a_rate_only_while_the_source_is_on(world, monkeypatch):
    monkeypatch.setenv("SAFEPOINT_GATEWAY_REQUESTS_PER_SECOND", "5")
    http = client(world)
    answer = await http.options(PATH, headers=ORIGIN | {"WebHook-Request-Rate": "120"})
    consent = [answer.headers[name] for name in ("webhook-allowed-origin", "webhook-allowed-rate", "allow")]
    assert (answer.status_code, consent) == (200, ["eventgrid.azure.net", "300", "OPTIONS, POST"])
    assert (await http.post(PATH, json=events.cloud_event(), headers=ORIGIN)).status_code == 401

    refused = [await http.options(PATH), await http.options("/v1/contacts/genesys", headers=ORIGIN)]
    monkeypatch.delenv("SAFEPOINT_GATEWAY_CLOUDEVENTS_SECRET")
    refused.append(await client(world).options(PATH, headers=ORIGIN))
    assert [each.status_code for each in refused] == [422, 404, 404]
    assert not any("webhook-allowed-origin" in each.headers for each in refused)


async def test_only_cloudevents_may_bring_their_token_in_the_url(world):
    http = client(world)
    for token, status in (
        ("", 401),
        ("hunter2", 401),
        ("%ff", 401),
        (quote(SECRET, "+"), 202),
        (quote_plus(SECRET), 202),
    ):
        answer = await http.post(f"{PATH}?p=q&access_token={token}", json=events.cloud_event())
        assert answer.status_code == status
    other = await http.post(f"/v1/contacts/genesys?access_token={quote(SECRET)}", json=events.genesys())
    assert (other.status_code, len(await published(world))) == (401, 2)


async def test_a_token_in_the_url_reaches_no_log_no_metric_and_no_answer(settings, tmp_path):
    port, metrics_port = free_ports(2)
    variables = {"SAFEPOINT_GATEWAY_CLOUDEVENTS_SECRET": SECRET, "SAFEPOINT_METRICS_PORT": str(metrics_port)}
    url = f"http://127.0.0.1:{port}{PATH}?access_token={quote(SECRET)}"
    with (tmp_path / "log").open("wb") as log:
        command = ("-m", "safepoint", "serve", "gateway", "--port", port)
        async with (
            process(settings, *command, env=variables, stdout=log, stderr=log) as gateway,
            httpx2.AsyncClient(trust_env=False, timeout=30) as http,
        ):

            async def accepts():
                with contextlib.suppress(httpx2.ConnectError):
                    return (await http.post(url, json=events.cloud_event())).status_code == 202

            await until(accepts, 90)
            upgrade = {"Connection": "Upgrade", "Upgrade": "websocket", "Sec-WebSocket-Version": "13"}
            answers = [
                await http.options(url, headers=ORIGIN),
                await http.options(url),
                await http.post(url, content=b"{"),
                await http.post(url + "x", json=events.cloud_event()),
                await http.post(url.replace("?", "/?")),
                await http.get(url, headers=upgrade | {"Sec-WebSocket-Key": "A" * 22 + "=="}),
                await http.get(f"http://127.0.0.1:{metrics_port}/metrics"),
            ]
            gateway.terminate()
            await asyncio.wait_for(gateway.wait(), 60)
    assert (answers[0].status_code, answers[0].headers["cache-control"]) == (200, "no-store")
    assert (logged := (tmp_path / "log").read_text())
    assert "hunter2" not in logged + "".join(f"{each.headers}{each.text}" for each in answers)
