"""Finds an entry of a run's journal by name, and reads it from the run's records if it was offloaded."""

import asyncio
from dataclasses import replace
from typing import cast

from safepoint.core.engine.opening import erased
from safepoint.core.errors import BadRecord, Unavailable
from safepoint.core.log.entries import EffectEntry, RequestEntry
from safepoint.core.log.journal import Journal
from safepoint.core.log.offloaded import Key, Stretch
from safepoint.core.log.offloading import Recallable
from safepoint.core.log.records import StepCall
from safepoint.core.log.view import apply_external, chain_of, whole_journal
from safepoint.core.ports import EVERYTHING, Entry, Scope
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.writer import Writer

# The second read takes in this many records on each side of its entry, and each later one twice as many. So code that
# asks for every entry, in any order, makes few reads, and they add up to a few times the run at most.
_READ_AHEAD_RECORDS = 16


class Recall:
    def __init__(self, writer: Writer) -> None:
        self._writer = writer
        self._reading = asyncio.Lock()

    async def effect(self, name: str) -> EffectEntry | None:
        """Return the effect that is recorded under this name, with its result."""
        entry = self._writer.journal.effects.get(name)
        if entry is None or entry.is_offloaded:
            return cast(EffectEntry | None, await self._entry(("effect", name)))
        return entry

    async def proposal(self, name: str) -> RequestEntry | None:
        entry = self._writer.journal.proposals.get(name)
        return entry or cast(RequestEntry | None, await self._entry(("proposal", name)))

    async def handoff(self, name: str) -> RequestEntry | None:
        entry = self._writer.journal.handoffs.get(name)
        return entry or cast(RequestEntry | None, await self._entry(("handoff", name)))

    async def step_call(self, name: str, arguments: str | None) -> StepCall | None:
        """Return the call of a step that is done. It may be None if `arguments` do not differ from the call's."""
        journal = self._writer.journal
        if name in journal.steps or arguments is None or journal.has_offloaded(("step_call", name, arguments)):
            return journal.step_calls.get(name)
        return self._writer.stored.recalled.step_calls[name] if await self._load(("step", name)) else None

    async def claims(self) -> None:
        """Put the offloaded claims back in the journal, until its next snapshot."""
        whole, journal = whole_journal(await self._read(EVERYTHING)), self._writer.journal
        journal.claims = whole.claims | journal.claims

    async def steps(self) -> None:
        """Put the offloaded steps back in the journal, if there are any."""
        journal = self._writer.journal
        if journal.offloaded and journal.offloaded.has_steps:
            whole = whole_journal(await self._read(EVERYTHING))
            journal.steps |= whole.steps
            journal.step_calls |= whole.step_calls

    async def _entry(self, key: Key) -> Recallable | None:
        recalled = self._writer.stored.recalled
        return recalled.get(key) or (recalled.get(key) if await self._load(key) else None)

    async def _load(self, key: Key) -> bool:
        """Have an offloaded entry in memory. Return False, without waiting, if there is no such entry."""
        index, recalled = self._writer.journal.offloaded, self._writer.stored.recalled
        if index is None or (stretch := index.locate(key)) is None:
            return False

        def is_in_memory() -> bool:
            return key[1] in recalled.step_calls if key[0] == "step" else recalled.get(key) is not None

        async with self._reading:
            if not is_in_memory():
                recalled.add_read(await self._fold(stretch, with_external=key[0] in ("proposal", "handoff")))
                recalled.reads += 1
            if not is_in_memory():
                raise self._broken()
        return True

    async def _fold(self, stretch: Stretch, *, with_external: bool) -> Journal:
        ahead = _READ_AHEAD_RECORDS * (2 ** min(self._writer.stored.recalled.reads, 24) - 1)
        depth = self._writer.stored.depth
        first, last = max(stretch.first - ahead, 1), min((stretch.last or depth) + ahead, depth)
        entries = await self._read(Scope(chain=True, whole=True, depth_after=first - 1, depth_through=last))
        if [each.depth for each in entries] != list(range(first, last + 1)):
            raise self._broken()
        starts = (
            index for index, each in enumerate(chain_of(entries)) if each.header.snapshot or not each.header.parent
        )
        journal = whole_journal(entries[next(starts, 0) :])
        if with_external:
            apply_external(journal, await self._read(Scope(answers_after=journal.answers, depth_through=last)))
        return journal

    async def _read(self, scope: Scope) -> list[Entry]:
        writer, reader = self._writer, Reader(self._writer.backend, self._writer.ref)
        await writer.flush()
        depth = scope.depth_through or writer.stored.depth
        try:
            cursor = await reader.read(scope)
            if cursor.head.after != writer.generation:  # Postgres may still have a deleted run of the same id.
                cursor = await reader.read(replace(scope, depth_through=None))
        except Unavailable as outage:
            outage.args = (f"The run's earlier work could not be read, and was not done again. {outage}",)
            raise
        if cursor.head.after != writer.generation:
            raise erased(writer.ref, cursor.head)
        within = replace(scope, depth_through=depth)
        return [each for each in cursor.entries if within.covers(cursor.head, each.depth, each.answer)]

    def _broken(self) -> BadRecord:
        return BadRecord(
            f"broken_chain: Postgres lacks an earlier record of run {self._writer.ref.id!r}. "
            "Restore a Postgres snapshot from before the damage: the persister refills it from the log."
        )
