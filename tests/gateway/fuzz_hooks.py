"""Loaded by schemathesis. Gives its requests a real lease, so that they get past the gateway's first check."""

import os
import uuid

import requests
import schemathesis

_session = requests.Session()
_session.trust_env = False
_session.headers["Authorization"] = f"Bearer {os.environ['FUZZ_TOKEN']}"


def _post(run_id, route, **body):
    response = _session.post(f"{os.environ['FUZZ_URL']}/v1/runs/{run_id}/{route}", json=body, timeout=60)
    response.raise_for_status()
    return response.json()


@schemathesis.hook
def before_call(ctx, case, kwargs):
    body = case.body if isinstance(case.body, dict) else {}
    for fields in (body, case.query or {}):
        if type(wait := fields.get("wait")) in (int, float) and 0 < wait <= 30:
            fields["wait"] = 0
    if case.path.endswith(("/open", "/claim", "/messages")) and isinstance(case.body, dict):
        body.setdefault("wait", 0)
    named = str((case.path_parameters or {}).get("id", ""))
    # The other half keep their odd ids, which name no run.
    names_a_run = named and "/runs/" in case.path
    if names_a_run and not case.path.endswith("/open") and (isinstance(body.get("lease"), str) or len(named) % 2):
        if len(named) > 100:
            return
        case.path_parameters["id"] = run_id = uuid.uuid4().hex
        lease = _post(run_id, "open")["lease"]
        if (
            case.path.endswith("/result")
            and str(body.get("name")).isprintable()
            and 0 < len(str(body.get("name"))) < 99
        ):
            _post(run_id, "effects/intent", lease=lease, seq=1, name=str(body.get("name")))
        if isinstance(body.get("lease"), str):
            body["lease"] = lease
        if isinstance(acks := body.get("acks"), list) and all(isinstance(each, str) for each in acks):
            acks.clear()
