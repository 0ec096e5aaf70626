"""A real S3 server on loopback."""

import contextlib
import json
import subprocess

import httpx2
from obstore.exceptions import BaseError
from obstore.store import S3Store

from safepoint.local.ports import HOST, free_ports
from safepoint.local.tools import Tools
from tests.support.waiting import until_sync

BUCKET = "runs"
_SERVERS = ("master", "volume", "filer", "s3")


@contextlib.contextmanager
def seaweed(directory):
    """Yields the variables that lead a client to it. With them all set, the client asks nothing of anyone else."""
    weed, free = Tools().extra("seaweedfs") / "weed", iter(free_ports(2 * len(_SERVERS)))
    ports = {f"{server}.port{kind}": next(free) for server in _SERVERS for kind in ("", ".grpc")}
    user = {"name": "test", "credentials": [{"accessKey": "test", "secretKey": "secret"}], "actions": ["Admin"]}
    (directory / "s3.json").write_text(json.dumps({"identities": [user]}))
    options = ports | {
        "ip": HOST,
        "dir": directory,
        "s3": "true",
        "s3.config": directory / "s3.json",
        "s3.port.iceberg": 0,
        "master.telemetry": "false",
        "master.peers": "none",
        "master.volumeSizeLimitMB": 8,
        "volume.max": 20,
        "volume.minFreeSpace": "10MiB",
    }
    endpoint = f"http://{HOST}:{ports['s3.port']}"
    store = S3Store(
        BUCKET,
        endpoint=endpoint,
        access_key_id="test",
        secret_access_key="secret",
        client_options={"allow_http": True},
        retry_config={"max_retries": 0},
    )

    def takes_objects():
        assert server.poll() is None, (directory / "log").read_text()
        with contextlib.suppress(BaseError, OSError, httpx2.HTTPError):
            httpx2.post(f"http://{HOST}:{ports['filer.port']}/buckets/{BUCKET}/", trust_env=False)
            return store.put("ready", b"yes")

    command = [weed, "server", *(f"-{name}={value}" for name, value in options.items())]
    with (
        (directory / "log").open("w") as log,
        subprocess.Popen(command, cwd=directory, stdout=log, stderr=log) as server,
    ):
        try:
            until_sync(takes_objects, 120)
            variables = {"ENDPOINT_URL": endpoint, "ACCESS_KEY_ID": "test", "SECRET_ACCESS_KEY": "secret"}
            yield store, {f"AWS_{name}": value for name, value in (variables | {"ALLOW_HTTP": "true"}).items()}
        finally:
            server.kill()
