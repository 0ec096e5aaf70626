import copy
import re

import jsonschema
import pytest

from safepoint.adapters.kafka.topic_configs import RETENTION_DAYS
from safepoint.core.ports import Topic
from safepoint.pipeline.gate.handler import Gate
from safepoint.pipeline.hydrator.handler import Hydrator
from safepoint.pipeline.notifier.handler import Notifier
from safepoint.pipeline.persister.handler import Persister
from safepoint.pipeline.tracer.handler import Tracer
from tests.deploy import schemas
from tests.deploy.rendering import CONSUMERS, GUIDE, INFRA, SERVICES, container, kustomize, of_kind, pods, triggers
from tests.support.tools import go_module


def selects(selector, pod):
    labels = pod["metadata"]["labels"]
    assert all(each["operator"] == "In" for each in selector.get("matchExpressions", []))
    return selector.get("matchLabels", {}).items() <= labels.items() and all(
        labels.get(each["key"]) in each["values"] for each in selector.get("matchExpressions", [])
    )


def allows(manifests, pod, direction, port, cidr=None):
    return any(
        each["port"] <= port <= each.get("endPort", each["port"])
        for policy in of_kind(manifests, "NetworkPolicy").values()
        if selects(policy["spec"]["podSelector"], pod)
        for rule in policy["spec"].get(direction, [])
        if "to" not in rule or any(each.get("ipBlock", {}).get("cidr") in (None, cidr) for each in rule["to"])
        for each in rule["ports"]
    )


def test_every_manifest_passes_its_schema(manifests):
    base = kustomize(INFRA / "kubernetes/base")
    assert set(of_kind(base, "Deployment")) == SERVICES
    assert {(each["kind"], each["metadata"]["name"]) for each in base if each["kind"] != "ConfigMap"} < {
        (each["kind"], each["metadata"]["name"]) for each in manifests
    }
    for manifest in manifests:
        schemas.validate(manifest)


@pytest.mark.parametrize("kind", ["Deployment", "ScaledObject"])
def test_a_misspelt_field_fails_its_schema(manifests, kind):
    manifest = copy.deepcopy(of_kind(manifests, kind)["gate"])
    manifest["spec"]["minReplica"] = 1
    with pytest.raises(jsonschema.ValidationError):
        schemas.validate(manifest)


def test_each_service_has_probes_resources_and_a_budget(manifests):
    for name in SERVICES:
        pod = pods(manifests)[name]
        assert {"startupProbe", "livenessProbe", "readinessProbe"} <= container(pod).keys()
        budgets = of_kind(manifests, "PodDisruptionBudget")
        assert [each for each in budgets if selects(budgets[each]["spec"]["selector"], pod)] == [name]
    for name, service in of_kind(manifests, "Service").items():
        pod = pods(manifests)[name]
        assert selects({"matchLabels": service["spec"]["selector"]}, pod)
        assert {each["targetPort"] for each in service["spec"]["ports"]} <= {e["name"] for e in container(pod)["ports"]}
    for pod in pods(manifests).values():
        assert container(pod)["resources"]["requests"].keys() == {"cpu", "memory"}
        assert container(pod)["resources"]["limits"]["memory"]
        assert container(pod)["securityContext"]["readOnlyRootFilesystem"]
        assert pod["spec"]["securityContext"]["runAsNonRoot"]


def test_no_secret_is_shipped_and_each_reaches_only_who_needs_it(manifests, secrets):
    assert not of_kind(manifests, "Secret")
    holders = {}
    for name, pod in pods(manifests).items():
        for variable in container(pod).get("env", []):
            if (source := variable.get("valueFrom", {}).get("secretKeyRef")) and not source.get("optional"):
                holders.setdefault(source["key"], set()).add(name)
    assert holders == {
        "SAFEPOINT_POSTGRES_PASSWORD": SERVICES | {"migrate", "retention", "postgres"},
        "SAFEPOINT_ENCRYPTION_KEYS": SERVICES - {"persister", "tracer"} | {"migrate", "retention"},
        "SAFEPOINT_GATEWAY_SECRET": {"gateway"},
        "SAFEPOINT_CONSOLE_SECRET": {"console"},
        "SAFEPOINT_HANDOFF_SECRET": {"notifier"},
    }
    assert holders.keys() == secrets.keys()


def test_whatever_reads_runs_can_be_given_the_archive(manifests):
    source = {"secretRef": {"name": "archive", "optional": True}}
    holders = {name for name, pod in pods(manifests).items() if source in container(pod).get("envFrom", [])}
    assert holders == {"retention", "gateway", "console", "worker"}


def test_each_consumer_is_scaled_by_its_own_lag_up_to_the_partition_count(manifests):
    assert {(name, each["consumerGroup"], each["topic"]) for name, each in triggers(manifests)} == {
        (handler.name, f"safepoint.{handler.name}", f"safepoint.{topic}")
        for handler in (Persister, Gate, Hydrator, Tracer, Notifier)
        for topic in handler.topics
    }
    partitions = int(container(pods(manifests)["migrate"])["args"][-1])
    for name in CONSUMERS:
        spec = of_kind(manifests, "ScaledObject")[name]["spec"]
        assert 1 <= spec["minReplicaCount"] < spec["maxReplicaCount"] == partitions
        assert "replicas" not in of_kind(manifests, "Deployment")[name]["spec"]
        lag = int(spec["triggers"][0]["metadata"]["lagThreshold"])
        assert f"| `{name}` | {spec['minReplicaCount']} to {partitions} | {lag:,}" in GUIDE


def test_keda_knows_each_setting_of_the_triggers(manifests):
    """To the schema a trigger's settings are any strings, so they are held against the scaler's own declarations."""
    scaler = (go_module(schemas.KEDA) / "pkg/scalers/kafka_scaler.go").read_text()
    sources = dict(re.findall(r'keda:"name=(\w+),order=([\w;]+)', scaler))
    for _, trigger in triggers(manifests):
        for name in trigger:
            source = "resolvedEnv" if name.endswith("FromEnv") else "triggerMetadata"
            assert source in sources[name.removesuffix("FromEnv")]
    for each in of_kind(manifests, "TriggerAuthentication")["kafka"]["spec"]["env"]:
        assert "authParams" in sources[each["parameter"]]


def test_keda_is_given_a_tls_value_that_every_version_takes(manifests):
    """KEDA makes an unset variable an empty `tls`, which versions before 2.20 refuse."""
    sources = of_kind(manifests, "TriggerAuthentication")["kafka"]["spec"]["env"]
    (variable,) = (each["name"] for each in sources if each["parameter"] == "tls")
    for name in CONSUMERS:
        settings = container(pods(manifests)[name])["envFrom"][0]["configMapRef"]["name"]
        assert of_kind(manifests, "ConfigMap")[settings]["data"][variable] == "disable"


def test_the_network_policies_let_through_what_is_needed_and_no_more(manifests):
    every = pods(manifests)
    closing = of_kind(manifests, "NetworkPolicy")["deny-all-but-dns"]["spec"]
    assert closing["policyTypes"] == ["Ingress", "Egress"]
    assert all(selects(closing["podSelector"], pod) for pod in every.values())

    def who(direction, port, cidr=None):
        return {name for name, pod in every.items() if allows(manifests, pod, direction, port, cidr)}

    assert who("egress", 53) == set(every)
    for server in (9092, 6379, 26379, 5432):
        assert who("egress", server) == SERVICES | {"migrate", "retention"}
    assert who("egress", 4318) == {"tracer"}
    assert who("egress", 443) == set(every) - {"persister", "gate", "migrate", "postgres"}
    assert who("egress", 80) == set()
    for pod_identity in ("169.254.170.23/32", "fd00:ec2::23/128"):
        assert who("egress", 80, pod_identity) == SERVICES | {"migrate", "retention"}
    assert who("ingress", 8080) == who("ingress", 8750) == {"gateway", "console"}
    assert who("ingress", 5432) == {"postgres"}
    assert who("ingress", 9464) >= SERVICES


def test_postgres_is_on_the_storage_class_and_its_volume_is_the_one_snapshotted(manifests):
    storage = of_kind(manifests, "StorageClass")["agent-checkpoint-ssd"]
    assert storage["parameters"] == {
        "type": "gp3",
        "iops": "4000",
        "throughput": "250",
        "encrypted": "true",
        "tagSpecification_1": "workload=agent-checkpoint",
    }
    assert (storage["reclaimPolicy"], storage["volumeBindingMode"]) == ("Retain", "WaitForFirstConsumer")
    assert storage["allowVolumeExpansion"]

    (claim,) = of_kind(manifests, "StatefulSet")["postgres"]["spec"]["volumeClaimTemplates"]
    assert claim["spec"]["storageClassName"] == "agent-checkpoint-ssd"
    assert int(claim["spec"]["resources"]["requests"]["storage"].removesuffix("Gi")) * 500 >= 4000
    mounts = {each["name"]: each["mountPath"] for each in container(pods(manifests)["postgres"])["volumeMounts"]}
    assert mounts[claim["metadata"]["name"]] == "/var/lib/postgresql"

    options = dict(each.split("=") for each in container(pods(manifests)["snapshot"])["args"])
    assert options["--claim"] == f"{claim['metadata']['name']}-postgres-0"
    snapshots = of_kind(manifests, "VolumeSnapshotClass")[options["--snapshot-class"]]
    assert (snapshots["driver"], snapshots["deletionPolicy"]) == (storage["provisioner"], "Delete")
    assert float(options["--keep-days"]) + 1 < min(RETENTION_DAYS[Topic.CHECKPOINTS], RETENTION_DAYS[Topic.PROFILES])
