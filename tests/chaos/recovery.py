"""Watches every process through one fault, and then until each has done new work."""

import asyncio
import contextlib
import time
from dataclasses import dataclass, field

import httpx2
import psutil
from prometheus_client.parser import text_string_to_metric_families

from safepoint.local.ports import HOST

# The series that rises when a service has done its job, and not when it has only tried.
_WORK = {
    "persister": ("runs_ended", {"status": "completed"}),
    "gate": ("verdicts", {"outcome": "committed"}),
    "hydrator": ("stagings", {"result": "made"}),
    "tracer": ("spans", {"result": "exported"}),
    "notifier": ("handoff_posts", {"result": "delivered"}),
    "gateway": ("gateway_requests", {"route": "POST /v1/runs/{id}/open", "status": "200"}),
}
_POLL_SECONDS = 0.5
_SAMPLE_SECONDS = 0.05


@dataclass
class Process:
    role: str
    pid: int
    grew_bytes: int = 0  # At its peak, from the fault's start.
    worked_after: float | None = None  # Seconds from the fault's end. None if it never did.


@dataclass
class Recovery:
    kind: str
    only_delays: bool
    processes: list[Process]  # Those that ran before the fault.
    began: float
    ended: float = 0  # When the watch did.
    seen: dict = field(default_factory=dict)  # What the fault itself observed, for the checker.

    @property
    def idle(self):
        """The processes that have done no work since."""
        return [each for each in self.processes if each.worked_after is None]


async def watch(rig, kind, only_delays, injecting, seen):
    """Await `injecting`, and return once every process has worked since, or the rig's patience is over."""
    members = {each: Process(each.role, each.pid) for each in rig.fleet.usable()}
    recovery = Recovery(kind, only_delays, list(members.values()), time.monotonic(), seen=seen)
    sampling = asyncio.create_task(_sample_memory(recovery.processes))
    try:
        await injecting
        async with httpx2.AsyncClient(trust_env=False, verify=False) as http:
            await _wait_for_work(rig, http, members)
    finally:
        sampling.cancel()
    recovery.ended = time.monotonic()
    return recovery


async def _sample_memory(processes):
    first = {}
    while True:
        for each in processes:
            with contextlib.suppress(psutil.Error):
                size = psutil.Process(each.pid).memory_info().rss
                each.grew_bytes = max(each.grew_bytes, size - first.setdefault(each.pid, size))
        await asyncio.sleep(_SAMPLE_SECONDS)


async def _wait_for_work(rig, http, members):
    start, first_line, counts = time.monotonic(), len(rig.told.catch_up().lines), {}

    async def has_worked(member):
        if member.role not in _WORK:
            return _has_opened_and_saved(member.pid, rig.told.catch_up().lines[first_line:])
        count = await _work_count(http, member)
        return count is not None and count > counts.setdefault(member, count)

    waiting = dict(members)
    while waiting and time.monotonic() - start < rig.patience_seconds:
        for member in list(waiting):
            if await has_worked(member):
                waiting.pop(member).worked_after = round(time.monotonic() - start, 1)
        await asyncio.sleep(_POLL_SECONDS)


def _has_opened_and_saved(pid, lines):
    own = {(each["what"], each["run"]) for each in lines if each["pid"] == pid}
    return any(what == "step" and ("opened", run) in own for what, run in own)


async def _work_count(http, member):
    """Return None if the process has ended, or does not answer."""
    name, labels = _WORK[member.role]
    if not member.usable:
        return None
    try:
        text = (await http.get(f"http://{HOST}:{member.metrics_port}/metrics")).text
    except httpx2.TransportError:
        return None
    own = "\n".join(line for line in text.splitlines() if line.startswith(f"safepoint_{name}_total"))
    samples = (sample for family in text_string_to_metric_families(own) for sample in family.samples)
    return sum(each.value for each in samples if labels.items() <= each.labels.items())
