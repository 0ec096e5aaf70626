"""Exports from a `World`, and the stored sample."""

from safepoint.admin.export.exporting import Export
from safepoint.admin.export.selection import RunChoice
from safepoint.core.ports import RunFilter
from schemas.documents import FOLDER

SAMPLE = FOLDER / "samples/exported-runs/v1.jsonl"


def export_of(sp, *ids, actor="analyst", tenant="default", limit=None, **where):
    return Export(sp._connected(), RunChoice(tenant, RunFilter(**where), ids, limit), actor=actor)


async def lines(sp, *ids, **options):
    return [each async for each in export_of(sp, *ids, **options).lines()]
