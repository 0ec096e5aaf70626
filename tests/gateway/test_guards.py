"""Tokens, tenants, limits and the shape of errors."""

import asyncio
import json
import time

from prometheus_client import generate_latest
from typer.testing import CliRunner

from safepoint import metrics
from safepoint.apps.console.identity import Role, Viewer, issue_token, read_token
from safepoint.cli.tokens import app as tokens_command
from safepoint.core.limits import DEPTH_MAX, RECORD_BYTES_MAX
from safepoint.gateway.remote.openings import Openings
from tests.gateway.agent import Agent
from tests.gateway.copies import SECRET, Copy, refused, token

HEADERS = {"Authorization": f"Bearer {token()}", "Content-Type": "application/json"}


def problem(response):
    (error,) = response.json().values()
    assert error.keys() == {"code", "message", "details"}
    return response.status_code, error["code"]


def nested(depth):
    return json.loads('{"a":' * depth + "1" + "}" * depth)


async def test_every_route_but_the_webhooks_needs_an_agents_token(copies, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(time, "time", lambda: 0)
        expired = token()
    reviewer = issue_token(SECRET, Viewer.lasting(1, "senior", Role.SENIOR, "default"))
    lease = (await Agent(copies, token()).open("case")).opened["lease"]
    paths = (await copies[0].get("/openapi.json")).json()["paths"]
    routes = [(method, path) for path in paths for method in paths[path] if not path.startswith("/v1/contacts/")]
    assert len(routes) > 20
    for method, path in routes:
        assert problem(await copies[0].request(method, path, content=b"{")) == (401, "unauthorized")
    for wrong in (expired, reviewer, lease, token(secret=SECRET.upper()), token()[:-2], "x"):
        with refused(401, "unauthorized"):
            await Agent(copies, wrong).open("another")
    # Reviews are decided in the console, which does not take it even under the same secret.
    assert read_token(SECRET, token()) is None
    assert not [path for path in paths if "review" in path or "settle" in path]


async def test_a_secret_is_replaced_without_losing_a_run(world, agent):
    run = await agent.open("case")
    await run.call("checkpoint", via=Copy(world.sp, secret=SECRET.upper(), secret_2=SECRET))
    with refused(401, "unauthorized"):
        await run.call("checkpoint", via=Copy(world.sp, secret=None, secret_2=SECRET))


async def test_the_command_issues_a_token_for_a_tenant_with_a_secret_from_a_file(world, copies, tmp_path):
    (tmp_path / "secret").write_text(SECRET + "\n")
    arguments = ["issue", "cards", "--role", "agent", "--tenant", "acme"]
    assert "SAFEPOINT_GATEWAY_SECRET" in str(CliRunner().invoke(tokens_command, arguments).exception)
    env = {"SAFEPOINT_GATEWAY_SECRET_FILE": f"{tmp_path}/secret", "SAFEPOINT_KAFKA": "127.0.0.1:0"}
    issued = await asyncio.to_thread(CliRunner().invoke, tokens_command, arguments, env=env)
    await Agent(copies, issued.stdout.strip()).open("case")
    assert await world.sp.status("case", tenant="acme") == "working"


async def test_a_second_tenant_reaches_nothing_of_the_first(world, copies, agent):
    await agent.send("PUT", "/v1/profiles/c-42", {"addresses": ["a@example.com"], "fields": {"secret": 1}})
    await world.sp.contacts.send("call-1", address="a@example.com")
    run = await agent.open("case", customer="c-42")
    await run.call("checkpoint", state={"secret": 1})
    await world.settle()
    assert (await agent.send("GET", "/v1/contexts/call-1"))["customer"] == "c-42"
    assert (await run.post("context"))["profile"] == {"secret": 1}

    other = Agent(copies, token("other"))
    for route in ("", "status", "history", "state"):
        with refused(404, "run_not_found"):
            await other.get("case", route, tenant="default")
    with refused(404, "run_not_found"):
        await other.send("POST", "/v1/runs/case/signal", {"signal": "go", "signal_id": "1"})
    assert await other.send("GET", "/v1/runs", tenant="default") == {"runs": []}
    assert (await other.send("GET", "/v1/contexts/call-1"))["customer"] is None
    own = await other.open("case", customer="c-42", wait=0)
    assert "secret" not in repr([own.opened, await own.post("context"), await other.send("GET", "/v1/contexts/call-1")])
    own.opened["lease"] = run.opened["lease"]
    for call in (own.post("context"), own.call("checkpoint"), own.call("checkpoint", event="tool_called")):
        with refused(422, "invalid_argument"):
            await call


async def test_bad_requests_get_one_shape_of_error_that_quotes_no_content(world, copies, agent):
    lease = (await agent.open("case")).opened["lease"]

    def body(state):
        return f'{{"lease":"{lease}","seq":1,"state":{state}}}'

    for content, expected in [
        (body('{"pin": PRIVATE}'), (422, "invalid_json")),
        (body('{"pin": NaN}'), (422, "invalid_json")),
        (body('{"pin": "PRIVATE\\ud800"}'), (422, "invalid_json")),
        (b'{"lease": "PRIVATE\xff"}', (422, "invalid_json")),
        (body('"PRIVATE"'), (422, "invalid_argument")),
        (body('{}, "step": "PRIVATE"'), (422, "invalid_argument")),
        (body('{}, "steps": ["PRIVATE\\u0000"]'), (422, "invalid_argument")),
        (body(f'{{}}, "event": "{"é" * 300}"'), (422, "invalid_argument")),
        ("", (422, "invalid_argument")),
        (body(f'{{"pin": {2**64}}}'), (422, "unstorable_value")),
        (body('{"pin": 1e999}'), (422, "unstorable_value")),
        (body(json.dumps(nested(DEPTH_MAX + 1))), (422, "unstorable_value")),
        (body(json.dumps(nested(150))), (422, "nested_too_deep")),
        (body("[" * 1_000_000), (422, "nested_too_deep")),
        (body(f'{{"pin": "{"x" * RECORD_BYTES_MAX}"}}'), (413, "state_too_large")),
    ]:
        response = await copies[0].post("/v1/runs/case/checkpoint", content=content, headers=HEADERS)
        assert problem(response) == expected, content[-60:]
        assert "PRIVATE" not in response.text
    plain = HEADERS | {"Content-Type": "text/plain"}
    assert problem(await copies[0].post("/v1/runs", content="{}", headers=plain)) == (415, "unsupported_media_type")
    assert problem(await copies[0].get("/v1/runs/%ff", headers=HEADERS)) == (422, "invalid_argument")
    assert problem(await copies[0].get("/v2", headers=HEADERS)) == (404, "not_found")
    wrong_method = await copies[0].delete("/v1/runs", headers=HEADERS)
    assert (*problem(wrong_method), wrong_method.headers["Allow"]) == (405, "method_not_allowed", "POST, GET")

    assert await world.sp.history("case") == []
    deepest = nested(DEPTH_MAX)
    assert (
        await copies[0].post("/v1/runs/case/checkpoint", content=body(json.dumps(deepest)), headers=HEADERS)
    ).is_success
    assert (await agent.get("case", "state"))["state"] == (await agent.get("case"))["state"] == deepest


async def test_a_body_that_is_too_large_or_too_slow_is_not_read_to_its_end(world):
    copy, sent = Copy(world.sp, body_bytes_max=4096, body_seconds=0.05), []

    async def chunks(count):
        for _ in range(count):
            sent.append(1)
            yield b" " * 1024
        await asyncio.Event().wait()

    declared = HEADERS | {"Content-Length": "4097"}
    assert problem(await copy.post("/v1/runs", content=chunks(1), headers=declared)) == (413, "body_too_large")
    assert not sent
    patient = Copy(world.sp, body_bytes_max=4096)
    assert problem(await patient.post("/v1/runs", content=chunks(100), headers=HEADERS)) == (413, "body_too_large")
    assert len(sent) == 5
    assert problem(await copy.post("/v1/runs", content=chunks(1), headers=HEADERS)) == (408, "body_too_slow")


async def test_each_caller_has_its_own_rate(world, monkeypatch):
    copy, now = Copy(world.sp, requests_per_second=2), time.time()
    monkeypatch.setattr(time, "time", lambda: now)
    for _ in range(3):
        assert (await copy.post("/v1/runs")).status_code == 401
    responses = [await copy.post("/v1/runs", headers=HEADERS) for _ in range(3)]
    assert [each.status_code for each in responses] == [200, 200, 429]
    assert (problem(responses[2])[1], responses[2].headers["Retry-After"]) == ("rate_limited", "1")
    await Agent([copy], token("other")).open()
    now += 1.5
    assert (await copy.post("/v1/runs", headers=HEADERS)).is_success


async def test_a_copy_that_is_full_says_so_at_once(world):
    agent = Agent([Copy(world.sp, requests_at_once=1)], token())
    run = await agent.open("case")
    waiting = asyncio.create_task(run.call("wait-for", signal="reply", wait=30))
    await world.settle()
    with refused(503, "overloaded"):
        await agent.get("case")
    await world.sp.signal("case", "reply")
    assert (await waiting)["status"] == "received"
    await agent.get("case")


async def test_a_bug_is_a_500_that_logs_no_content(agent, monkeypatch, caplog):
    async def broken(*_, **__):
        raise KeyError("PRIVATE")

    monkeypatch.setattr(Openings, "open", broken)
    with refused(500, "internal"):
        await agent.open("case")
    assert "KeyError" in caplog.text
    assert "PRIVATE" not in caplog.text


async def test_metrics_name_routes_and_never_what_a_request_held(copies, agent):
    counted = metrics.GATEWAY_REQUESTS.labels("POST /v1/runs/{id}/open", "200")
    before = counted._value.get()
    await agent.open("PRIVATE")
    await copies[0].get("/PRIVATE")
    await copies[0].request("PRIVATE", "/v1/runs")
    assert counted._value.get() == before + 1
    assert b"PRIVATE" not in generate_latest(metrics.GATEWAY_REQUESTS)
