import uuid

from safepoint import Evidence
from safepoint.core.ports import EVERYTHING

HELD = "evidence_not_found"


async def verdict_on(run, source, excerpt):
    """Make a confident claim on a new field. Return "committed", or why it was held."""
    evidence = [Evidence(source=source, excerpt=excerpt)]
    verdict = await run.claim(uuid.uuid4().hex, True, confidence=1, evidence=evidence, wait=30)
    return " ".join(verdict.reasons) or verdict.status


async def stored(sp, run_id):
    return b"".join(entry.record.raw for entry in (await sp._read(run_id, None, EVERYTHING)).entries)
