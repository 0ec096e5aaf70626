"""Finds the runs whose open reviews withhold a fork's page. A fork opens no review, but copies its source's state."""

from dataclasses import dataclass

from safepoint.core.errors import InvalidArgument
from safepoint.core.log.head import Head, ReviewKind
from safepoint.core.log.records import Record
from safepoint.core.log.view import data_of
from safepoint.core.names import RunRef
from safepoint.core.policy.lineage import CLOCK_SKEW_MICROSECONDS, may_be_source, recorded_source
from safepoint.core.ports import EVERYTHING, HEAD_ONLY, ReviewFilter, RunFilter, Topic
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection

# Both bound what one page reads.
_ANCESTORS_MAX = 20
SEARCH_ROWS_MAX = 2000


@dataclass(frozen=True, slots=True)
class Sources:
    heads: list[Head]
    certain: bool = True  # False if an ancestor is gone, and `heads` are all the runs that could be the source.


async def sources_of(connection: Connection, fork_root: Record) -> Sources:
    """Return the fork's source; none if that was removed, as its reviews went with it; or every run that it may be."""
    backend, tenant = connection.backend, fork_root.header.tenant
    for _ in range(_ANCESTORS_MAX):
        if source := recorded_source(fork_root):
            head = (await Reader(backend, RunRef(tenant, source["run"])).read(HEAD_ONLY)).head
            return Sources([head] if head.root == source["root"] else [])
        origin = await Reader(backend, RunRef(tenant, data_of(fork_root)["run"])).read(EVERYTHING)
        if origin.head.root != fork_root.header.origin_root:
            break
        if not origin.head.fork:
            return Sources([origin.head])
        fork_root = origin.entries[0].record
    return Sources(await _possible_sources(connection, fork_root), certain=False)


async def _possible_sources(connection: Connection, fork_root: Record) -> list[Head]:
    store, fork = connection.backend.store, fork_root.header
    await connection.persisted(Topic.CHECKPOINTS)
    keys: set[str] = set()
    for kind in (ReviewKind.CLAIM, ReviewKind.SAMPLE, ReviewKind.PROPOSAL):
        where = ReviewFilter(fork.tenant, kind=kind, open_at=connection.backend.now(), limit=SEARCH_ROWS_MAX + 1)
        reviews = await store.reviews(where)
        if len(reviews) > SEARCH_ROWS_MAX:
            raise InvalidArgument(
                "The run that this fork copies is unknown, and too many reviews are open to tell whether it gives one "
                "away. Use `safepoint runs show`."
            )
        keys.update(review.ref.key for review in reviews)
    _, under_review = await store.heads(sorted(keys))
    # A claim that waits for the gate is not in the queue yet, so the runs just before the fork are searched too.
    before = (fork.at + CLOCK_SKEW_MICROSECONDS, "f" * 32)
    recent = await store.runs(
        RunFilter(fork.tenant, customer=fork.customer, agent=fork.agent, before=before, limit=SEARCH_ROWS_MAX)
    )
    heads = under_review | {run.ref.key: run.head for run in recent}
    return [head for head in heads.values() if may_be_source(head, fork_root)]
