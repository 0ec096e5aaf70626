"""Takes a VolumeSnapshot, and once it is ready deletes the old ones. So a good snapshot always remains.

Only snapshots with this script's label are deleted. Remove the label to keep one.
"""

import argparse
import ssl
import time
from collections.abc import Callable, Generator
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

import httpx2

LABEL = "safepoint-scheduled"
_POLL_SECONDS = 10
_READY_SECONDS_MAX = 5 * 3600


class ServiceAccount(httpx2.Auth):
    def __init__(self, directory: Path) -> None:
        self._directory = directory

    def auth_flow(self, request: httpx2.Request) -> Generator[httpx2.Request, httpx2.Response, None]:
        # Read each time, as the token is replaced during a long wait.
        request.headers["Authorization"] = f"Bearer {(self._directory / 'token').read_text()}"
        yield request


def take(api: httpx2.Client, name: str, claim: str, snapshot_class: str) -> None:
    snapshot = {
        "apiVersion": "snapshot.storage.k8s.io/v1",
        "kind": "VolumeSnapshot",
        "metadata": {"name": name, "labels": {LABEL: claim}},
        "spec": {"volumeSnapshotClassName": snapshot_class, "source": {"persistentVolumeClaimName": claim}},
    }
    response = api.post("volumesnapshots", json=snapshot)
    if response.status_code != httpx2.codes.CONFLICT:  # An earlier try of this job made it.
        _body(response)


def wait_until_ready(api: httpx2.Client, name: str, sleep: Callable[[float], None] = time.sleep) -> datetime:
    """Returns when the snapshot was asked for, by the cluster's clock."""
    for _ in range(_READY_SECONDS_MAX // _POLL_SECONDS):
        snapshot = _body(api.get(f"volumesnapshots/{name}"))
        status = snapshot.get("status", {})
        if status.get("readyToUse"):
            print(f"{name} is ready.")
            return _created(snapshot)
        if error := status.get("error"):  # The controller tries again, and then clears it.
            print(f"{name} is not ready: {error.get('message')}")
        sleep(_POLL_SECONDS)
    raise SystemExit(f"{name} is still not ready, so nothing was pruned. See `kubectl describe volumesnapshot {name}`.")


def prune(api: httpx2.Client, claim: str, before: datetime) -> None:
    for snapshot in _body(api.get("volumesnapshots", params={"labelSelector": f"{LABEL}={claim}"}))["items"]:
        if _created(snapshot) < before:
            name = snapshot["metadata"]["name"]
            response = api.delete(f"volumesnapshots/{name}")
            if response.status_code != httpx2.codes.NOT_FOUND:
                _body(response)
            print(f"Deleted {name}.")


def _created(snapshot: dict[str, Any]) -> datetime:
    return datetime.fromisoformat(snapshot["metadata"]["creationTimestamp"])


def _body(response: httpx2.Response) -> Any:
    if not response.is_success:
        raise SystemExit(f"Kubernetes answered {response.status_code} to {response.request.url.path}: {response.text}")
    return response.json()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--name", required=True)
    parser.add_argument("--claim", required=True)
    parser.add_argument("--snapshot-class", required=True)
    parser.add_argument("--keep-days", type=float, required=True)
    parser.add_argument("--server", default="https://kubernetes.default.svc")
    parser.add_argument("--account", type=Path, default="/var/run/secrets/kubernetes.io/serviceaccount")
    given = parser.parse_args()
    if not 0 < given.keep_days <= 3650:
        parser.error("--keep-days must be above 0, and at most 3650")

    namespace = (given.account / "namespace").read_text()
    with httpx2.Client(
        base_url=f"{given.server}/apis/snapshot.storage.k8s.io/v1/namespaces/{namespace}",
        auth=ServiceAccount(given.account),
        verify=ssl.create_default_context(cafile=given.account / "ca.crt"),
        timeout=30,
        trust_env=False,
    ) as api:
        take(api, given.name, given.claim, given.snapshot_class)
        taken = wait_until_ready(api, given.name)
        prune(api, given.claim, before=taken - timedelta(days=given.keep_days))


if __name__ == "__main__":
    main()
