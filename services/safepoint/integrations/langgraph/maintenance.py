"""Work on whole threads: copying them in, and hiding checkpoints."""

from collections.abc import Callable, Collection, Iterable
from typing import Any

from langgraph.checkpoint.base import WRITES_IDX_MAP, CheckpointTuple

from safepoint.core.errors import RunExists
from safepoint.core.log.head import Head
from safepoint.integrations.langgraph import checkpoints
from safepoint.integrations.langgraph.address import Address, customers_in
from safepoint.integrations.langgraph.checkpoints import Writes
from safepoint.integrations.langgraph.codec import Codec
from safepoint.integrations.langgraph.invocation import NO_TASK
from safepoint.integrations.langgraph.latest import ROOT, LatestCheckpoints
from safepoint.integrations.langgraph.past_checkpoints import History, Key
from safepoint.integrations.langgraph.reading import from_history
from safepoint.integrations.langgraph.secret_names import names_a_secret
from safepoint.integrations.langgraph.threads import Threads
from safepoint.integrations.langgraph.writing import encode_writes

Choice = Callable[[History], Collection[Key]]


def without_secrets(found: CheckpointTuple) -> CheckpointTuple:
    """Other savers have copied `configurable` into the metadata, where only its name gives a secret away."""
    kept: Any = {name: value for name, value in found.metadata.items() if not names_a_secret(name)}
    return found._replace(metadata=kept)


async def copy_in(
    threads: Threads, thread_id: str, source: Iterable[CheckpointTuple], origin: Head | None = None
) -> int:
    """Add what the thread lacks, oldest first, and return how many checkpoints that was.

    `origin` is the head of the thread that is copied, if that is a run. The copy belongs to the same customers.
    """
    origin, codec = origin or Head(), threads.codec
    by_key = {(Address.of(each.config).ns, each.checkpoint["id"]): each for each in source}
    if not by_key:
        return 0
    async with threads.pin(thread_id, origin.customer), threads.use(thread_id) as thread:
        latest, history = thread.latest, await threads.history(thread_id)
        threads.read_sets.shared(thread_id).update(latest)
        missing = by_key.keys() - history.checkpoints.keys()
        if (latest_id := latest.id_of(ROOT)) and (ROOT, latest_id) not in by_key:
            if missing:
                raise RunExists(
                    f"Thread {thread_id!r} has gone on here, and its source has checkpoints that it lacks. "
                    "Nothing was copied. To keep the source's, delete the thread here and copy it again."
                )
            return 0
        thread.link_customer_keys(origin.linked_customers)
        thread.link_customers(customers_in(*(each.metadata for each in by_key.values())))
        for key in sorted(by_key, key=lambda key: key[1]):
            found = by_key[key]
            if key in missing:
                parent = Address.of(found.parent_config).checkpoint_id if found.parent_config else None
                stored = checkpoints.store(codec, latest.lists, found.checkpoint, found.metadata, {}, parent, None)
                latest.add(key[0], stored)
            latest.add_writes(*key, _writes_of(codec, latest, found, history.writes_of(key)))
            thread.paused = latest.is_interrupted()
            await thread.save("checkpoint_copied")
        threads.read_sets.shared(thread_id).update(latest)
        return len(missing)


def _writes_of(codec: Codec, latest: LatestCheckpoints, found: CheckpointTuple, known: Writes) -> Writes:
    """Encode the writes that are not `known`. A saver lists no task paths, so each task's position is its path."""
    by_task: dict[str, list[tuple[str, Any]]] = {}
    for task_id, channel, value in found.pending_writes or ():
        by_task.setdefault(task_id, []).append((channel, value))
    writes: Writes = {}
    for place, (task_id, own) in enumerate(by_task.items()):
        own.sort(key=lambda write: write[0] in WRITES_IDX_MAP)
        writes |= encode_writes(codec, latest, own, task_id, "" if task_id == NO_TASK else f"{place:06}")
    return {key: write for key, write in writes.items() if key not in known}


async def copy(threads: Threads, source_id: str, target_id: str) -> None:
    history = await threads.history(source_id)
    found = (from_history(threads.codec, history, source_id, key) for key in history.checkpoints)
    await copy_in(threads, target_id, found, await threads.head(source_id))
    await hide(threads, target_id, lambda target: history.hidden - target.hidden)


def all_but_the_latest(history: History) -> set[Key]:
    shown = history.newest_first()
    return set(shown) - _latest(history, shown)


def of_runs(run_ids: Collection[str]) -> Choice:
    return lambda history: [
        key for key in history.newest_first() if history.checkpoints[key]["meta"].get("run_id") in run_ids
    ]


def _latest(history: History, shown: list[Key]) -> set[Key]:
    latest = dict(reversed(shown)) | dict(history.latest_ids.items() & set(shown))
    return set(latest.items())


async def hide(threads: Threads, thread_id: str, choose: Choice) -> None:
    if not choose(await threads.history(thread_id)):
        return
    async with threads.use(thread_id) as thread:
        latest, paused = thread.latest, (await threads.head(thread_id)).awaiting_input
        while (history := await threads.history(thread_id)).latest_ids != latest.ids() or latest.changed:
            await thread.opened.check_open()  # A graph in this process wrote meanwhile.
        hidden = set(choose(history))
        remaining = {
            key[0]: (latest.at(*key) or history.checkpoints[key], history.writes_of(key))
            for key in _latest(history, [key for key in history.newest_first() if key not in hidden])
        }
        root = latest.id_of(ROOT)
        latest.hide(sorted(hidden), remaining, history.items)
        if latest.id_of(ROOT) != root:
            paused = latest.is_interrupted()
        thread.paused = paused
        threads.read_sets.shared(thread_id).update(latest)
        await thread.save("checkpoints_hidden")
