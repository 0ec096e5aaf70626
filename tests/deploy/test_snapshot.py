"""The snapshot job's failures. test_api_server.py runs it whole."""

import json
from datetime import UTC, datetime

import httpx2
import pytest

from infra.kubernetes.aws import snapshot
from tests.deploy import schemas

NOW = datetime(2026, 3, 9, tzinfo=UTC)


def api(answer):
    return httpx2.Client(base_url="https://kubernetes.invalid", transport=httpx2.MockTransport(answer))


def stored(name, day, **status):
    return {"metadata": {"name": name, "creationTimestamp": f"2026-03-{day:02}T00:00:00Z"}, "status": status}


@pytest.mark.parametrize("status", [201, 409])
def test_a_valid_snapshot_is_asked_for_and_a_retry_finds_it_made(status):
    sent = []
    snapshot.take(api(lambda request: sent.append(request) or httpx2.Response(status, json={})), "one", "data", "class")
    (request,) = sent
    schemas.validate(json.loads(request.content))


def test_a_refusal_fails_the_job_with_the_reason():
    with pytest.raises(SystemExit, match=r"403.*no such right"):
        snapshot.take(api(lambda _: httpx2.Response(403, text="no such right")), "one", "data", "class")


def test_it_waits_through_an_error_that_passes(capsys):
    states = iter(
        [stored("one", 9), stored("one", 9, error={"message": "throttled"}), stored("one", 9, readyToUse=True)]
    )
    assert (
        snapshot.wait_until_ready(api(lambda _: httpx2.Response(200, json=next(states))), "one", lambda _: None) == NOW
    )
    assert "throttled" in capsys.readouterr().out


def test_a_snapshot_that_is_never_ready_fails_the_job(monkeypatch):
    monkeypatch.setattr(snapshot, "_READY_SECONDS_MAX", 30)
    never = api(lambda _: httpx2.Response(200, json=stored("one", 9, readyToUse=False)))
    with pytest.raises(SystemExit, match="nothing was pruned"):
        snapshot.wait_until_ready(never, "one", lambda _: None)


def test_only_its_own_old_snapshots_are_pruned():
    deleted = []

    def answer(request):
        if request.method == "DELETE":
            deleted.append(request.url.path.rpartition("/")[2])
            return httpx2.Response(404 if deleted[-1] == "gone" else 200, json={})
        assert request.url.params["labelSelector"] == "safepoint-scheduled=data"
        return httpx2.Response(200, json={"items": [stored("gone", 1), stored("old", 3), stored("young", 5)]})

    snapshot.prune(api(answer), "data", before=NOW.replace(day=4))
    assert deleted == ["gone", "old"]
