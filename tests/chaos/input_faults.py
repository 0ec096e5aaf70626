"""Single inputs that must not stop the rest. What a fault observes goes in `strike.seen`, for the checker."""

import asyncio
import contextlib
import secrets
from urllib.parse import urlsplit

import httpx2

from safepoint.adapters.kafka.log import KafkaLog
from safepoint.adapters.kafka.pauses import paused_partitions
from safepoint.core.ports import Topic
from tests.chaos.evidence import connect, stored_offsets
from tests.chaos.rig import PATIENCE_SECONDS
from tests.support.kafka import closing
from tests.support.pipeline import cli
from tests.support.poison import append_later_record
from tests.support.slow_clients import SlowClients
from tests.support.waiting import until

_LARGE_RUNS = 4
_UPLOADS = 100
_UPLOAD_BYTES = 6_000_000
_OPERATOR = "operator"
_POLL_SECONDS = 0.25


async def large_records(strike):
    """The consumers that read every record are frozen meanwhile, so that they meet the burst as one backlog."""
    readers = strike.rig.fleet.usable("persister", "tracer", "hydrator")
    for each in readers:
        each.freeze()
    try:
        await _have_finished(strike.rig, [strike.load.new_call("large") for _ in range(_LARGE_RUNS)])
    finally:
        for each in readers:
            each.thaw()


async def huge_claim(strike):
    """Make claims of 7 MB, which Unicode normalisation would make 18 times as long."""
    strike.seen["runs"] = [strike.load.new_call("huge") for _ in range(2)]
    await _have_finished(strike.rig, strike.seen["runs"])


async def _have_finished(rig, runs):
    await until(lambda: rig.told.catch_up().finished.issuperset(runs), PATIENCE_SECONDS)


async def slow_uploads(strike):
    """They go to one copy of the gateway, and each stops just short of its end."""
    rig = strike.rig
    headers = {"Authorization": f"Bearer {rig.token}", "Content-Type": "application/json"}
    async with SlowClients(urlsplit(strike.chance.choice(rig.gateway_urls)).port) as clients:
        uploads = [
            await clients.upload("/v1/runs/x/checkpoint", _UPLOAD_BYTES, headers, unsent=10) for _ in range(_UPLOADS)
        ]
        await _wait_for(rig, lambda: all(each.status or each.is_closed for each in uploads))
        strike.seen["statuses"] = [each.status or ("closed" if each.is_closed else None) for each in uploads]


async def unreadable_record(strike):
    """A later release's record pauses the persister, until an operator skips it with the command line."""
    rig, seen = strike.rig, strike.seen
    async with closing(KafkaLog(rig.settings)) as log, connect(rig) as postgres:
        (_, paused), offset = await append_later_record(log, f"later-{secrets.token_hex(4)}", parent="1" * 32)
        seen["record"], seen["operator"] = f"checkpoints:{paused}:{offset}", _OPERATOR
        rig.unreadable.add((paused, offset))

        async def listed():
            return [each.id for each in await paused_partitions(rig.settings, log) if each.consumer == "persister"]

        await _wait_for(rig, listed)
        ends = await log.ends(Topic.CHECKPOINTS)

        async def stopped():
            stored = await stored_offsets(postgres)
            return [f"checkpoints:{each}:{stored[each]}" for each, end in ends.items() if stored[each] <= end]

        async def others_have_gone_on():
            return len(await stopped()) <= 1

        await _wait_for(rig, others_have_gone_on)
        seen["paused"], seen["stopped"] = await listed(), await stopped()
        reason = f"Injected {seen['record']}"
        await _command(rig, "paused", "skip", seen["record"], "--reason", reason, "--yes")
        seen["skipped_by"] = [
            row[0] for row in await postgres.fetch("SELECT actor FROM skips WHERE reason = $1", reason)
        ]


async def revoke_token(strike):
    """It has the same name as the load's token, which must go on working."""
    rig = strike.rig
    token = rig.issue_token()
    async with httpx2.AsyncClient(trust_env=False, headers={"Authorization": f"Bearer {token}"}, timeout=30) as http:

        async def all_answer(status):
            replies = [await http.get(f"{url}/v1/runs/no-such-run") for url in rig.gateway_urls]
            strike.seen["statuses"] = [each.status_code for each in replies]
            return set(strike.seen["statuses"]) == {status}

        await until(lambda: all_answer(404), PATIENCE_SECONDS)
        await _command(rig, "tokens", "revoke", token)
        await _wait_for(rig, lambda: all_answer(401))


async def _command(rig, *arguments):
    (await cli(rig.settings, *arguments, "--actor", _OPERATOR, "--json")).json()


async def _wait_for(rig, condition):
    """Give up in silence, as the checker judges what was seen."""

    async def after_a_pause():
        await asyncio.sleep(_POLL_SECONDS)
        return await answer if asyncio.iscoroutine(answer := condition()) else answer

    with contextlib.suppress(AssertionError):
        await until(after_a_pause, rig.patience_seconds)
