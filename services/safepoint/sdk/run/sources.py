"""Knows an open run's sources, adds to them, and checks evidence against them.

The check is made here because only the run's owner has the sources. Its outcome travels in the claim, for the gate.
"""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Generator, Iterable, Iterator
from typing import Any

from safepoint.core.customers.context import Context
from safepoint.core.errors import InvalidArgument, StateTooLarge, Unavailable
from safepoint.core.evidence.checking import check, names_meant
from safepoint.core.evidence.recorded_sources import (
    ConversationSources,
    JournalSources,
    context_sources,
    sources_in_log,
    sources_of,
)
from safepoint.core.evidence.sources import CONTEXT, SourceIndex, name_key
from safepoint.core.evidence.state_sources import StateSources
from safepoint.core.limits import SOURCE_BYTES_MAX, SOURCES_BYTES_MAX, SOURCES_LISTED_MAX
from safepoint.core.log.body import Body
from safepoint.core.log.record_types import CallEnded, SourceAdded, ToolCalled, TurnStarted
from safepoint.core.log.records import EvidenceCheck
from safepoint.core.log.view import whole_journal
from safepoint.core.names import check_name
from safepoint.core.ports import EVERYTHING
from safepoint.core.state.values import Json, fingerprint, thaw, through_json
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.chain.recall import Recall
from safepoint.sdk.chain.writer import Writer
from safepoint.sdk.connection import Connection
from safepoint.sdk.customers.context import read_context
from safepoint.sdk.run.state_tracker import StateTracker

_DIGEST_CHARS = 16
# Later pieces of one claim's evidence are checked all the same. Their passages could outgrow its record.
_PASSAGES_MAX = 50
# Outlasts a broker's failover. Past this, what could not be read counts as not found, and a person sees the claim.
_READ_SECONDS = 20

States = Callable[[], Iterable[Any]]


class Sources:
    def __init__(self, connection: Connection, writer: Writer, tracker: StateTracker[Any], recall: Recall) -> None:
        # A conversation's owner replaces these two.
        self.conversation: Callable[[], ConversationSources | None] = lambda: None
        self.read_context: Callable[[], Awaitable[Context]] = self._read_own_context
        self._connection, self._writer, self._tracker, self._recall = connection, writer, tracker, recall
        self._is_resumed = writer.stored.has_boundary
        self._journal, self._state = JournalSources(), StateSources()
        self._added, self._digests = SourceIndex(), set[str]()  # In this opening.
        self._calls = (
            SourceIndex()
        )  # Of the attempt in hand. A conversation's history has them only once they are read.
        self._context: Context | None = None
        self._log = SourceIndex()
        self._log_read_at: object = None

    # --- Adding ---

    def add(self, source_id: str, text: str) -> Awaitable[None]:
        """Enqueue a source, unless the run has it. The next write makes it durable, and so does awaiting the result."""
        if not isinstance(text, str):
            raise InvalidArgument("A source's text must be a string. Pass other values as `json.dumps(value)`.")
        source_id, text = check_name(source_id, "source's id"), through_json(text, "the source's text")
        if (size := len(text.encode())) > SOURCE_BYTES_MAX:
            raise InvalidArgument(
                f"This source has {size:,} bytes, and the limit is {SOURCE_BYTES_MAX:,}. "
                "Add only the part that the model is given."
            )

        async def from_thread() -> None:
            self._enqueue(source_id, text, size)

        loop = self._connection.loop
        if _is_running_in(loop):
            self._enqueue(source_id, text, size)
        else:  # A function that is not async runs in a thread of its own.
            asyncio.run_coroutine_threadsafe(from_thread(), loop).result(self._writer.backend.timeout_seconds)
        return _Flush(self._writer)

    def _enqueue(self, source_id: str, text: str, size: int) -> None:
        writer, conversation = self._writer, self.conversation()
        writer.check_open()
        digest = fingerprint([source_id, text])[:_DIGEST_CHARS]
        if digest in self._digests:
            return
        added = SourceAdded(head=writer.stored.head_id or "", id=source_id, digest=digest, text=text)
        if digest not in (conversation.added if conversation else writer.journal.sources):
            if (total := writer.journal.source_bytes + size) > SOURCES_BYTES_MAX:
                raise StateTooLarge(total, SOURCES_BYTES_MAX)
            writer.enqueue(added)
        self._digests.add(digest)
        self._added.add(sources_of(added))

    def add_enqueued(self, body: Body) -> None:
        """Add the sources in a record that the run's conversation has just enqueued."""
        if isinstance(body, TurnStarted):
            self._calls, self._context = SourceIndex(sources_of(body)), None
        elif isinstance(body, CallEnded | ToolCalled):
            self._calls.add(sources_of(body))

    async def context(self) -> Context:
        """Read the customer's context, and keep a copy as a source, which the code cannot change."""
        context = await self.read_context()
        self._context = context.model_copy(update={"profile": thaw(context.profile), "recent": list(context.recent)})
        return context

    async def _read_own_context(self) -> Context:
        writer = self._writer
        left_out = None if self._is_resumed else writer.ref  # A run is its own session only when it is resumed.
        return await read_context(self._connection, writer.ref.tenant, writer.stored.customer, left_out)

    # --- Checking ---

    @property
    def are_expected(self) -> bool:
        """False if this agent's policy says that its sources live elsewhere, so a miss is nothing to warn of."""
        return self._connection.policy.gate.verify_excerpts

    async def check(self, evidence: list[Json], states: States | None) -> list[EvidenceCheck]:
        """Check each piece against what is in memory, and read the rest only if one is not found there.

        `states` gives the live state, if that is not the run's own.
        """
        checks = self._check_in_memory(evidence, states)
        cited = self._offloaded_effects(each["source"] for each in evidence)
        reads: list[tuple[Callable[[], bool], Callable[[], Awaitable[object]]]] = [
            (lambda: bool(cited), functools.partial(self._recall_effects, cited)),
            (self._lacks_context, self.context),
            (self._lacks_log, self._read_log),
        ]
        for is_needed, read in reads:
            if is_needed() and not all(each.found for each in checks):
                with contextlib.suppress(Unavailable, TimeoutError):
                    async with asyncio.timeout(_READ_SECONDS):
                        await read()
                checks = self._check_in_memory(evidence, states)
        for index, each in enumerate(checks):
            each.incomplete = not each.found and (self._lacks_context() or self._lacks_log())
            if index >= _PASSAGES_MAX:
                each.passage, each.marks = "", []
        return checks

    def _check_in_memory(self, evidence: list[Json], states: States | None) -> list[EvidenceCheck]:
        conversation = self.conversation()
        in_journal = functools.cache(
            lambda: self._journal.index(self._writer.journal, self._writer.stored.recalled.items())
        )
        in_state = functools.cache(
            lambda: self._state.index(states() if states else [self._tracker.state], has_transcript=not conversation)
        )

        def indexes() -> Iterator[SourceIndex]:
            yield from (self._added, self._calls, in_journal())
            if conversation:
                yield from (conversation.calls, conversation.index)
            yield in_state()
            yield from (SourceIndex(context_sources(self._context)), self._log)

        return [check(each["source"], each["excerpt"], indexes, self._is_unread) for each in evidence]

    def _offloaded_effects(self, citations: Iterable[str]) -> list[str]:
        """Return the offloaded effects that the citations may name."""
        if (journal := self._writer.journal).offloaded is None:
            return []
        names = (name for each in citations for key in (str.strip, name_key) for name in names_meant(each, key))
        recorded = dict.fromkeys(map(journal.effect_name, names))
        return [name for name in recorded if journal.has_offloaded(("effect", name))]

    async def _recall_effects(self, names: list[str]) -> None:
        for name in names:
            await self._recall.effect(name)

    def _is_unread(self, name: str) -> bool:
        """Whether the run may have a source of this name that is not in memory."""
        if name == CONTEXT and self._lacks_context():
            return True
        if not self._lacks_log():
            return False
        if conversation := self.conversation():
            return name in conversation.earlier_calls
        journal = self._writer.journal
        is_listed = name in map(name_key, (*journal.sources.values(), *journal.inboxes))
        if journal.offloaded and not is_listed:
            is_listed = name in map(name_key, journal.effect_aliases)
            is_listed = is_listed or journal.has_offloaded(("effect", name)) or journal.has_offloaded(("source", name))
        return is_listed or len(journal.sources) >= SOURCES_LISTED_MAX

    def _lacks_context(self) -> bool:
        context, customer = self._context, self._writer.stored.customer
        if context is None:  # A conversation's context has its last run, even if the customer is unknown.
            return bool(customer or self.conversation())
        return customer is not None and (context.customer != customer or bool(context.missing))

    def _lacks_log(self) -> bool:
        return (only_there := self._only_in_log()) is not None and only_there != self._log_read_at

    def _only_in_log(self) -> object:
        """Return None if the log has no source that memory lacks, and otherwise a value that changes as they do."""
        journal = self._writer.journal
        if conversation := self.conversation():
            return journal.conversation.turns if journal.conversation and conversation.earlier_calls else None
        taken = sum(inbox.taken for inbox in journal.inboxes.values())
        has_earlier = len(journal.sources) >= SOURCES_LISTED_MAX or not journal.sources.keys() <= self._digests
        offloaded = len(journal.offloaded.located) if journal.offloaded else 0
        return (taken, offloaded) if taken or has_earlier or offloaded else None

    async def _read_log(self) -> None:
        read_at, cursor = self._only_in_log(), await Reader(self._writer.backend, self._writer.ref).read(EVERYTHING)
        self._log, self._log_read_at = sources_in_log(entry.record for entry in cursor.entries), read_at
        if self._writer.journal.offloaded:
            self._log.add(JournalSources().index(whole_journal(cursor.entries)).all)


def _is_running_in(loop: asyncio.AbstractEventLoop) -> bool:
    try:
        return asyncio.get_running_loop() is loop
    except RuntimeError:
        return False


class _Flush:
    """Confirms what is enqueued, if it is awaited. Unlike a coroutine, it need not be."""

    def __init__(self, writer: Writer) -> None:
        self._writer = writer

    def __await__(self) -> Generator[Any, None, None]:
        return self._writer.flush().__await__()
