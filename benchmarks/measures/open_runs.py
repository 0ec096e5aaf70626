"""Many runs held open by one process."""

import orjson

from benchmarks.results import Section
from benchmarks.rig import Rig


async def open_runs(rig: Rig, section: Section) -> None:
    count = rig.sizes.open_runs
    async with rig.deploy("persister", "tracer") as deployment:
        holder = await deployment.spawn("benchmarks.holder", str(count))
        found = orjson.loads(await holder.says(r'(\{"per_run".*\})\n', seconds=600))
        await holder.stop()
        await deployment.persisted()
        # A lease that lapsed and was taken again raises nothing, but leaves a second fence.
        retaken = await deployment.postgres.fetchval("SELECT count(*) FROM records WHERE kind = 'fence'") - count
    state = section.add_one("state of a run, as JSON", "KB", found["state"] / 1000)
    memory = section.add_one("memory for each open run", "KB", found["per_run"] / 1000)
    section.require("memory beyond three times the state", memory.value - 3 * state.value, "<=", 50, "KB")
    section.require("leases lost", found["lost"] + retaken, "<=", 0)
    few = section.add(f"boundary, {count // 10:,} open", "ms", [found["few"]])
    section.compare(section.add(f"boundary, {count:,} open", "ms", [found["many"]]), few, "<=", 1.5)
