"""What a long conversation leaves in Postgres."""

from typing import Any

import orjson

from benchmarks.contenders.ours import Ours
from benchmarks.results import Section
from benchmarks.rig import Rig
from benchmarks.workload import conversation

_TABLES = """
SELECT oid::regclass::text, pg_relation_size(oid) + coalesce(pg_relation_size(nullif(reltoastrelid, 0)), 0)
FROM pg_class WHERE relkind = 'r' AND relnamespace = $1::text::regnamespace
"""


async def _bytes(postgres: Any, schema: str) -> int:
    """Of the tables' files and their TOAST files, packed first so that old free space hides no growth."""
    for table, _ in await postgres.fetch(_TABLES, schema):
        await postgres.execute(f"VACUUM FULL {table}")
    return sum(size for _, size in await postgres.fetch(_TABLES, schema))


async def storage(rig: Rig, section: Section) -> None:
    main, talk = await rig.main(), conversation(rig.sizes.long_turns)
    plain = section.add_one("the messages as JSON", "KB", len(orjson.dumps(talk.messages)) / 1000)
    ours = Ours(main)
    for each in [ours, *(peer for peer in await rig.peers() if peer.schema and not peer.typed)]:
        await each.settle()
        before = await _bytes(main.postgres, each.schema)
        await each.converse(talk)
        await each.settle()
        stored = section.add_one(each.name, "KB", (await _bytes(main.postgres, each.schema) - before) / 1000)
        if each is ours:
            section.compare(stored, plain, "<=", 3)
