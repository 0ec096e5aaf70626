"""schemathesis, against the gateway's own OpenAPI."""

import asyncio
import os
import re
import sys
from pathlib import Path

import pytest

from safepoint.pipeline.runtime.http import listen, serve_http
from tests.gateway.copies import Copy, served, token
from tests.support.pipeline import consumers

_OPTIONS = "--seed 1 --no-color --generation-database none --suppress-health-check all --request-timeout 60"
_TOKEN = token(hours=24)


async def fuzz(address, folder, options):
    env = {
        "SCHEMATHESIS_HOOKS": str(Path(__file__).with_name("fuzz_hooks.py")),
        "FUZZ_URL": address,
        "FUZZ_TOKEN": _TOKEN,
        "NO_PROXY": "127.0.0.1",
    }
    # A request may fit the schema and not the run, so only this check is left out.
    arguments = f"{_OPTIONS} {options} --exclude-checks positive_data_acceptance".split()
    arguments += ["--exclude-operation-id", "conversation_events"]  # Its answer never ends.
    child = await asyncio.create_subprocess_exec(
        Path(sys.executable).with_name("schemathesis"),
        *["run", f"{address}/openapi.json", "--header", f"Authorization: Bearer {_TOKEN}", *arguments],
        env=os.environ | env,
        cwd=folder,
        stdout=asyncio.subprocess.PIPE,
        stderr=asyncio.subprocess.STDOUT,
    )
    try:
        report = (await child.communicate())[0].decode()
    finally:
        if child.returncode is None:
            child.kill()
    print(report)
    assert child.returncode == 0
    assert int(re.search(r"Tested: (\d+)", report)[1]) > 20


@pytest.mark.slow
async def test_generated_requests_get_the_answers_that_the_schema_promises(world, tmp_path):
    stopping = asyncio.Event()
    with listen("127.0.0.1", 0) as listener:
        serving = asyncio.create_task(serve_http(Copy(world.sp).app, listener, stopping))
        try:
            await fuzz(f"http://127.0.0.1:{listener.getsockname()[1]}", tmp_path, "--phases fuzzing --max-examples 3")
        finally:
            stopping.set()
            await serving


@pytest.mark.slow
@pytest.mark.timeout(1800)
async def test_many_generated_requests_on_real_servers(settings, tmp_path):
    # The webhooks that take a bearer token take this one.
    sources = {f"SAFEPOINT_GATEWAY_{each}_SECRET": _TOKEN for each in ("AMAZON_CONNECT", "GENESYS", "CLOUDEVENTS")}
    async with consumers(settings, "persister", "gate", "hydrator"), served(settings, **sources) as (_, address):
        await fuzz(address, tmp_path, "--phases coverage,fuzzing --max-examples 40 --no-shrink")
