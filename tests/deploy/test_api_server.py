"""The manifests on a real Kubernetes API server, on loopback. It has no nodes and no controllers, so no pod runs."""

import contextlib
import json
import re
import secrets
import shutil
import subprocess
import sys
from datetime import UTC, datetime, timedelta

import pytest

from safepoint.local.ports import free_ports
from tests.deploy.rendering import GUIDE, container, of_kind, pods
from tests.deploy.schemas import definition_files
from tests.support.tools import cluster_tool, output_of
from tests.support.waiting import until_sync

pytestmark = pytest.mark.slow


class Cluster:
    def __init__(self, folder, port):
        self.folder = folder
        self.server = f"https://127.0.0.1:{port}"
        self.certificate = folder / "apiserver.crt"
        self.token = secrets.token_hex(16)

    def kubectl(self, *arguments, **options):
        access = [f"--server={self.server}", f"--certificate-authority={self.certificate}", f"--token={self.token}"]
        command = [cluster_tool("kubectl"), *access, "--namespace=safepoint", *arguments]
        return output_of(*command, env={"HOME": str(self.folder)}, **options)

    def create(self, manifest, *arguments):
        return json.loads(self.kubectl("create", "-f-", "-ojson", *arguments, input=json.dumps(manifest)))

    def answers(self):
        with contextlib.suppress(AssertionError):
            return self.kubectl("get", "--raw=/readyz")

    def snapshots(self):
        return {each["metadata"]["name"] for each in json.loads(self.kubectl("get", "vs", "-ojson"))["items"]}


@contextlib.contextmanager
def running(*command, **options):
    with subprocess.Popen(list(map(str, command)), **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture(scope="module")
def cluster(tmp_path_factory, overlay):
    folder = tmp_path_factory.mktemp("cluster")
    port, client_port, peer_port = free_ports(3)
    cluster = Cluster(folder, port)
    store, peer = f"http://127.0.0.1:{client_port}", f"http://127.0.0.1:{peer_port}"
    (folder / "tokens.csv").write_text(f"{cluster.token},admin,admin,system:masters\n")
    output_of("openssl", "genrsa", "-out", folder / "accounts.key", "2048")
    with (
        (folder / "servers.log").open("w") as log,
        running(
            cluster_tool("etcd"),
            f"--listen-client-urls={store}",
            f"--advertise-client-urls={store}",
            f"--listen-peer-urls={peer}",
            f"--initial-advertise-peer-urls={peer}",
            f"--initial-cluster=default={peer}",
            cwd=folder,
            env={},
            stderr=log,
        ),
        running(
            cluster_tool("kube-apiserver"),
            f"--etcd-servers={store}",
            "--bind-address=127.0.0.1",
            "--advertise-address=127.0.0.1",
            f"--secure-port={port}",
            "--endpoint-reconciler-type=none",
            "--service-cluster-ip-range=10.96.0.0/16",
            f"--cert-dir={folder}",
            "--token-auth-file=tokens.csv",
            "--authorization-mode=RBAC",
            "--service-account-issuer=https://kubernetes.default.svc",
            "--service-account-key-file=accounts.key",
            "--service-account-signing-key-file=accounts.key",
            cwd=folder,
            env={},
            stderr=log,
        ),
    ):
        until_sync(cluster.answers, timeout=180)
        for path in definition_files().values():
            cluster.kubectl("create", "-f", path)
        cluster.kubectl("wait", "--for=condition=Established", "crd", "--all")
        cluster.kubectl("apply", "--validate=strict", "--warnings-as-errors", "-k", overlay)
        cluster.kubectl("create", "serviceaccount", "default")
        yield cluster


def test_every_pod_is_admitted_as_restricted(cluster, manifests):
    def admit(name, spec):
        cluster.create(
            {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}, "--dry-run=server"
        )

    for name, pod in pods(manifests).items():
        mounted = {each["name"] for each in container(pod)["volumeMounts"]}
        claims = mounted - {each["name"] for each in pod["spec"]["volumes"]}
        volumes = [{"name": each, "persistentVolumeClaim": {"claimName": each}} for each in claims]
        assert claims == ({"data"} if name == "postgres" else set())
        admit(name, pod["spec"] | {"volumes": pod["spec"]["volumes"] + volumes})
    with pytest.raises(AssertionError, match="violates PodSecurity"):
        admit("unrestricted", pods(manifests)["gate"]["spec"] | {"securityContext": {}})


def test_an_upgrade_is_accepted_once_the_migration_is_gone(cluster, overlay):
    newer = shutil.copytree(overlay, overlay.with_name("newer"))
    kustomization = newer / "kustomization.yaml"
    kustomization.write_text(kustomization.read_text().replace("newTag: ", "newTag: after-"))
    with pytest.raises(AssertionError, match="immutable"):
        cluster.kubectl("apply", "-k", newer)
    cluster.kubectl("delete", "job", "migrate")
    assert "job.batch/migrate created" in cluster.kubectl("apply", "-k", newer)


def test_the_guide_s_restored_claim_is_accepted(cluster):
    (claim,) = re.findall(r"<<END\n(.*?)^END", GUIDE, re.DOTALL | re.MULTILINE)
    assert "data-postgres-0 created" in cluster.kubectl("create", "--validate=strict", "-f-", input=claim)


def test_the_snapshot_job_takes_one_and_prunes_only_when_it_is_ready(cluster, manifests, tmp_path):
    for name, labels in {"old": {"safepoint-scheduled": "data-postgres-0"}, "kept": {}}.items():
        made = cluster.create(
            {
                "apiVersion": "snapshot.storage.k8s.io/v1",
                "kind": "VolumeSnapshot",
                "metadata": {"name": name, "labels": labels},
                "spec": {"source": {"persistentVolumeClaimName": "data-postgres-0"}},
            }
        )
    # The server stamps each object itself, so "old" is made to mean two seconds.
    aged = datetime.fromisoformat(made["metadata"]["creationTimestamp"]) + timedelta(seconds=2)
    until_sync(lambda: datetime.now(UTC) > aged)

    pod = pods(manifests)["snapshot"]
    (volume,) = pod["spec"]["volumes"]
    (tmp_path / "snapshot.py").write_text(
        of_kind(manifests, "ConfigMap")[volume["configMap"]["name"]]["data"]["snapshot.py"]
    )
    (tmp_path / "token").write_text(cluster.kubectl("create", "token", pod["spec"]["serviceAccountName"]).strip())
    (tmp_path / "namespace").write_text("safepoint")
    shutil.copy(cluster.certificate, tmp_path / "ca.crt")
    arguments = [each.replace("$(JOB_NAME)", "new") for each in container(pod)["args"]]
    here = [f"--server={cluster.server}", f"--account={tmp_path}", "--keep-days=0.00001"]

    with running(sys.executable, tmp_path / "snapshot.py", *arguments, *here) as job:
        until_sync(lambda: "new" in cluster.snapshots(), timeout=60)
        assert cluster.snapshots() == {"old", "kept", "new"}
        ready = json.dumps({"status": {"readyToUse": True}})
        cluster.kubectl("patch", "vs", "new", "--subresource=status", "--type=merge", "-p", ready)
        assert job.wait(60) == 0
    assert cluster.snapshots() == {"kept", "new"}
