"""Services as processes of their own, scraped by a real Prometheus."""

import contextlib
import json
import re
import secrets
import socket
from base64 import b64encode

import httpx2
import pytest

from safepoint.adapters.servers import server_backend
from safepoint.core.ports import Topic
from safepoint.tools.demo.bank import running_bank
from safepoint.tools.demo.collector import running_collector
from safepoint.tools.demo.conversations import read_conversations
from safepoint.tools.demo.kills import KillPoint, Moment
from safepoint.tools.demo.playback import Playback
from safepoint.tools.demo.processes import running, start_python
from safepoint.tools.demo.stage import Stage
from tests.monitoring.prometheus import running_prometheus
from tests.monitoring.reading import PROMETHEUS, ROOT, dashboard_queries
from tests.support.pipeline import consumers
from tests.support.waiting import until
from tests.workers.hosting import GROUNDS, decide

SERVICES = {
    **{name: ("serve", name) for name in ("persister", "gate", "hydrator", "tracer", "notifier")},
    "gateway": ("serve", "gateway", "--port", "0"),
    "worker": ("worker", f"{ROOT}/tests/monitoring/agents.py:sp"),
}
TOKEN = secrets.token_hex(32)
CALL = {"id": "a", "type": "function", "function": {"name": "refund", "arguments": "{}"}}
CONVERSATION = {
    "id": "recorded",
    "write_tools": ["refund"],
    "messages": [
        {"role": "user", "content": "Refund me."},
        {"role": "assistant", "content": None, "tool_calls": [CALL]},
        {"role": "tool", "tool_call_id": "a", "content": "Refunded"},
    ],
}
UNKNOWN_EVENT = {"specversion": "1.0", "id": "1", "source": "/test", "type": "safepoint.contact.paused"}
RULES = (PROMETHEUS / "alerts.yml").read_text()


def impatient_rules():
    """The same rules, with a second of lag or age in place of minutes, and no waiting."""
    quick, changes = re.subn(r"((?:consumer_lag|message_age)_seconds\)) > \d+", r"\1 > 1", RULES)
    assert changes == 2
    return re.sub(r"for: \w+", "for: 0s", quick)


@pytest.fixture
async def exits():
    async with contextlib.AsyncExitStack() as stack:
        yield stack


async def scraped(exits, names, environment, folder, rules):
    """Starts these services and a Prometheus, and returns once it sees them all ready."""
    environment = environment | {"SAFEPOINT_METRICS_PORT": "0"}
    children = {name: await start(exits, name, environment) for name in names}
    ports = [(await child.expect("monitoring", 120))["port"] for child in children.values()]
    prometheus = await exits.enter_async_context(running_prometheus(folder, ports, rules))
    await prometheus.shows(f"sum(safepoint_ready) == {len(names)}")
    return children, prometheus


async def start(exits, name, environment):
    child = await start_python(name, "-m", "safepoint", *SERVICES[name], env=environment)
    return await exits.enter_async_context(running(child))


@pytest.mark.timeout(600)
@pytest.mark.parametrize(
    "rules",
    [pytest.param(impatient_rules(), id="impatient"), pytest.param(RULES, id="as shipped")],
)
@pytest.mark.slow
async def test_a_stopped_consumer_fires_its_lag_alert_until_it_is_back(sp, settings, exits, tmp_path, rules):
    children, prometheus = await scraped(exits, ["persister", "gate"], settings.as_environment(), tmp_path, rules)
    for expression in dashboard_queries():
        await prometheus.query(expression)  # It fails on one that is not PromQL.
    firing = 'ALERTS{alertname="SafepointConsumerLagging", alertstate="firing", consumer="gate", topic="claims"}'
    await children["gate"].kill()
    await prometheus.shows(f'safepoint_consumer_lag_records{{consumer="gate"}} == 0 unless on () {firing}')
    async with sp.run("unjudged") as run:
        await run.claim("intent", "billing", **GROUNDS, wait=0)
    await prometheus.shows(firing, 300)
    await prometheus.shows('safepoint_consumer_lag_records{consumer="gate"} == 1')
    await prometheus.shows('ALERTS{alertname="SafepointConsumerMissing", consumer="gate"}')
    async with consumers(settings, "gate"):
        await prometheus.shows(f"absent({firing})")


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_a_message_that_no_host_answers_fires_its_alert_until_one_does(sp, settings, exits, tmp_path):
    _, prometheus = await scraped(exits, ["persister"], settings.as_environment(), tmp_path, impatient_rules())
    firing = 'ALERTS{alertname="SafepointMessagesUnanswered", alertstate="firing", conversation="support"}'
    await sp.send("support", "chat-1", "Hello?", message_id="m1", wait=0)
    await prometheus.shows(firing)
    await start(exits, "worker", settings.as_environment())
    await prometheus.shows(f"absent({firing})")


@pytest.mark.slow
@pytest.mark.timeout(600)
async def test_every_panel_has_data_after_a_playback_with_a_kill(sp, settings, exits, tmp_path):
    (tmp_path / "policy.toml").write_text("[gate]\nsample_rate = 1.0\n")
    (tmp_path / "recorded.jsonl").write_text(json.dumps(CONVERSATION))
    enter, backend = exits.enter_async_context, server_backend(settings)
    exits.push_async_callback(backend.close)
    collector, bank = exits.enter_context(running_collector()), await enter(running_bank())
    deaf = exits.enter_context(socket.socket())  # The handoff webhook, which is down.
    deaf.bind(("127.0.0.1", 0))
    environment = {
        **settings.as_environment(),
        **collector.environment,
        "SAFEPOINT_CONFIG": str(tmp_path / "policy.toml"),
        "SAFEPOINT_GATEWAY_CLOUDEVENTS_SECRET": TOKEN,
        "SAFEPOINT_HANDOFF_URL": f"http://127.0.0.1:{deaf.getsockname()[1]}",
        "SAFEPOINT_HANDOFF_SECRET": b64encode(secrets.token_bytes(32)).decode(),
    }
    children, prometheus = await scraped(exits, SERVICES, environment, tmp_path, RULES)
    gateway_port = (await children["gateway"].expect("listening", 120))["port"]
    gateway = await enter(httpx2.AsyncClient(base_url=f"http://127.0.0.1:{gateway_port}", trust_env=False, timeout=60))

    conversations = read_conversations(tmp_path / "recorded.jsonl")
    playback = Playback(Stage(settings, sp, backend, bank, collector, children), conversations)
    await playback.play([KillPoint("recorded", Moment.AFTER_CALL, conversations[0].writes[0].name)])
    await sp.start("orders", "failing")
    await sp.start("refunds", "hosted", customer="customer")
    await until(lambda: sp.reviews.list(kind="handoff"), 120)
    for kind in ("sample", "claim"):
        (review,) = await sp.reviews.list(run="hosted", kind=kind)
        await decide(sp, review, "override", value="another", note="Misheard")
    await sp.send("unhosted", "chat-1", "Hello?", message_id="m1", wait=0)
    for calls in (1, 2):  # These series begin with their first event, so only the second is an increase.
        await sp.send("support", "chat-1", "Hello.", message_id=f"m{calls}")
        await prometheus.shows(f'safepoint_turns_total{{outcome="answered"}} == {calls}')
        await backend.log.append(Topic.CONTACTS, b"contact", json.dumps(UNKNOWN_EVENT).encode())
        await prometheus.shows(f"safepoint_unknown_keywords_total == {calls}")
        answer = await gateway.post("/v1/contacts/cloudevents", json={})
        assert answer.status_code == 401
        await prometheus.shows(f"safepoint_gateway_requests_total == {calls}")

    for expression in dashboard_queries():
        await prometheus.shows(expression)
    for truth in (
        "sum(safepoint_takeovers_total) == 1",
        'safepoint_effects_total{outcome="in_doubt"} == 2',
        'safepoint_effects_in_doubt{waits_for="person"} == 1',
        'safepoint_reviews_open{kind="handoff"} == 1',
        'safepoint_review_age_seconds{kind="handoff"} > 0',
        'safepoint_context_reads_total{result="miss"} > 0',
        'safepoint_spans_total{result="exported"} > 0',
        'safepoint_ready{component="notifier"} == 0 and on () safepoint_handoff_posts_total{result="failed"} > 0',
    ):
        await prometheus.shows(truth)
