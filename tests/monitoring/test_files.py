"""The rules, the dashboards, the runbook and the reference agree with the code, and with each other."""

import re
import subprocess

import yaml
from prometheus_client.metrics import MetricWrapperBase

from safepoint import metrics
from safepoint.adapters.kafka.lag import CONSUMER_TOPICS
from safepoint.pipeline import consumers
from safepoint.pipeline.runtime.handler import Handler
from tests.compatibility.surface import metrics as reference
from tests.compatibility.surface.listing import Listing
from tests.monitoring.reading import PROMETHEUS, ROOT, alert_rules, dashboard_queries
from tests.support.programs import debian_program

DEFINED = {
    each._name + ("_total" if each._type == "counter" else ""): (each._type, set(each._labelnames))
    for each in vars(metrics).values()
    if isinstance(each, MetricWrapperBase)
}


def test_promtool_accepts_the_configuration_and_each_alert_fires_when_it_should():
    promtool = debian_program("promtool", "prometheus")
    for command in (["check", "config", "prometheus.yml"], ["test", "rules", "alerts_test.yml"]):
        done = subprocess.run([promtool, *command], cwd=PROMETHEUS, capture_output=True, text=True, timeout=120)
        assert done.returncode == 0, done.stdout + done.stderr
    cases = yaml.safe_load((PROMETHEUS / "alerts_test.yml").read_text())["tests"]
    tried = {(each["alertname"], "exp_alerts" in each) for case in cases for each in case["alert_rule_test"]}
    assert tried == {(rule["alert"], fires) for rule in alert_rules() for fires in (True, False)}


def test_each_alert_links_to_its_runbook_entry():
    rules = alert_rules()
    entries = re.findall(r"^### (\w+)$", (ROOT / "docs/operations/runbook.md").read_text(), re.MULTILINE)
    assert entries == [rule["alert"] for rule in rules]
    assert [rule["annotations"]["runbook"] for rule in rules] == [
        f"docs/operations/runbook.md#{each.lower()}" for each in entries
    ]


def test_the_reference_lists_every_metric_with_its_type_and_labels():
    listing = Listing()
    reference.add_to(listing)
    page = listing.pages["metrics.md"]
    rows = re.findall(r"^\| `(safepoint_\w+)` \| (\w+) \|(?:([^|]*)\|)?[^|]*\|$", page, re.MULTILINE)
    assert {name: (kind, set(re.findall(r"`(\w+)`", labels))) for name, kind, labels in rows} == DEFINED


def test_rules_and_dashboards_use_only_metrics_that_exist():
    queries = " ".join([*dashboard_queries(), *(rule["expr"] for rule in alert_rules())])
    used = {re.sub("_(bucket|count)$", "", name) for name in re.findall(r"safepoint_\w+", queries)}
    assert used == DEFINED.keys()


def test_lag_is_measured_on_the_topics_that_the_consumers_read():
    handlers = [each for each in vars(consumers).values() if Handler in getattr(each, "__bases__", ())]
    assert {each.name: each.topics for each in handlers} == CONSUMER_TOPICS
