"""A world's runs, as `safepoint runs export` writes them."""

from safepoint.core.log.exported import exported_run
from safepoint.core.ports import EVERYTHING
from safepoint.sdk.client import setup_of
from safepoint.sdk.host import Reader


async def exported(world):
    await world.settle()
    setup, found = setup_of(world.sp), []
    for ref in sorted((setup.ref(each.id) for each in await world.sp.runs()), key=lambda each: each.id):
        cursor = await Reader(setup.connected().backend, ref).existing(EVERYTHING)
        found.append(exported_run(ref, cursor.head, cursor.entries))
    return found


def differences(report):
    return [str(difference) for run in report.runs for turn in run.turns for difference in turn.differences]
