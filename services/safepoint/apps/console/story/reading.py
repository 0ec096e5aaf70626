"""Reads one part of a run's story, with a summary of the whole, as one reader may see them."""

import asyncio
import itertools
from collections import Counter
from dataclasses import dataclass, replace

from safepoint.apps.console.fork_sources import sources_of
from safepoint.apps.console.story.fields import brief, fields_of
from safepoint.apps.console.story.items import Call, Item, Note, Question, Said
from safepoint.apps.console.story.narration import Narration
from safepoint.apps.console.story.withheld import WithheldItems
from safepoint.core.chat.chat_forms import text_of
from safepoint.core.chat.thread_state import is_a_thread, values_of
from safepoint.core.conversation.readable import readable
from safepoint.core.conversation.transcript import content_of_value, part_heard
from safepoint.core.log.cursor import ReadCursor
from safepoint.core.log.head import Head, Subject
from safepoint.core.log.view import View, data_of, view_of
from safepoint.core.names import RunRef
from safepoint.core.policy.withholding import Withholding, is_expired, unassessed
from safepoint.core.ports import EVERYTHING, RunRow
from safepoint.core.state.values import Json
from safepoint.sdk.calls.inspection import effects_in_doubt
from safepoint.sdk.chain.reader import Reader
from safepoint.sdk.connection import Connection

PART_ITEMS = 200
SUMMARY_ROWS_MAX = 50
_PART_CHARS_MAX = 1_000_000


@dataclass(frozen=True, slots=True)
class Story:
    run: str
    is_whole: bool  # If not, only the latest records were read, and the summary covers only those.
    items: dict[int, Item]  # By index, from `start` to `end`, of the `length` that the run has.
    start: int
    end: int
    length: int
    has_messages: bool
    conversation_id: str | None
    actions: dict[int, Call]  # The latest, and all that are in doubt.
    earlier_actions: int
    other_tools: dict[str, int]  # How often each was called, of the tools that made no effect.
    decisions: dict[int, Question]
    ending: Note | None
    crashes: int
    facts: dict[str, Json]
    state: Json  # None if it is withheld.
    in_doubt: list[str]
    open_reviews: dict[str, Subject]
    withheld_for: list[Subject]
    source_is_known: bool

    # For the templates.
    fields = staticmethod(fields_of)
    brief = staticmethod(brief)

    @property
    def first_end(self) -> int:
        return min(PART_ITEMS, self.start)

    @property
    def later(self) -> int | None:
        """Where the next part ends, or None if that is the newest."""
        return self.end + PART_ITEMS if self.end + PART_ITEMS < self.length else None


async def read_story(connection: Connection, ref: RunRef, reader: str | None, *, until: str | None = None) -> Story:
    """Read the run's newest part, or with `until` the part that ends where that review opened."""
    cursor = await Reader(connection.backend, ref).existing(EVERYTHING)
    return await story_of(connection, ref, cursor, reader, until=until)


async def story_of(
    connection: Connection,
    ref: RunRef,
    cursor: ReadCursor,
    reader: str | None,
    *,
    until: str | None = None,
    end: int | None = None,
) -> Story:
    """Return the story that the cursor's records tell. `end` is the index before which its part ends."""
    withholding, source_is_known = await withholding_for(connection, cursor, reader)
    (in_doubt,) = await effects_in_doubt(connection.backend, [RunRow(ref, cursor.head)])
    now = connection.backend.now()
    return await asyncio.to_thread(_story, ref, cursor, withholding, source_is_known, in_doubt, now, until, end)


async def withholding_for(connection: Connection, cursor: ReadCursor, reader: str | None) -> tuple[Withholding, bool]:
    """Return what is withheld from this reader, and False if the run is a fork whose source is not known for sure."""
    now = connection.backend.now()
    if not cursor.head.fork:
        return Withholding.of(cursor.head, (each.record for each in cursor.entries), reader, now), True
    sources = await sources_of(connection, cursor.entries[0].record)
    return Withholding(each for head in sources.heads for each in unassessed(head, reader, now)), sources.certain


def _story(
    ref: RunRef,
    cursor: ReadCursor,
    withholding: Withholding,
    source_is_known: bool,
    in_doubt: list[str],
    now: int,
    until: str | None,
    end: int | None,
) -> Story:
    head, narration = (
        cursor.head,
        Narration((each.record for each in cursor.entries), is_conversation=cursor.head.conversation is not None),
    )
    items = narration.items
    _bring_up_to_date(items, head, in_doubt, now)
    withheld = WithheldItems(items, withholding)
    end = min(
        next((at + 1 for at, each in enumerate(items) if until and until in _ids(each)), end or len(items)), len(items)
    )
    start, part = _part_before(end, items, withheld)

    def latest(indexes: list[int]) -> dict[int, Json]:
        return {index: withheld.shown(index, items[index]) for index in sorted(indexes)}

    calls = {index: each for index, each in enumerate(items) if isinstance(each, Call)}
    actions = [index for index, each in calls.items() if each.role == "action" or each.status == "in_doubt"]
    listed = {*actions[-SUMMARY_ROWS_MAX:], *(index for index in actions if calls[index].status == "in_doubt")}
    decisions = [index for index, each in enumerate(items) if _is_for_a_person(each, head, withholding)]
    notes = {index: each for index, each in enumerate(items) if isinstance(each, Note)}
    endings = [index for index, each in notes.items() if each.is_end and head.ended]
    is_whole = len(cursor.entries) == head.records
    view = view_of(cursor.entries) if is_whole else View()
    return Story(
        run=ref.id,
        is_whole=is_whole,
        items=part,
        start=start,
        end=end,
        length=len(items),
        has_messages=any(isinstance(each, Said) for each in items),
        conversation_id=narration.conversation_id,
        actions=latest(list(listed)),
        earlier_actions=len(actions) - len(listed),
        other_tools=dict(Counter(each.name for each in calls.values() if each.role in ("tool", "look_up"))),
        decisions=latest(decisions[-SUMMARY_ROWS_MAX:]),
        ending=next(iter(latest(endings[-1:]).values()), None),
        crashes=narration.crashes,
        facts=withholding.facts(view.journal.facts),
        state=None if withholding else values_of(view.state) if is_a_thread(view.state) else view.state,
        in_doubt=in_doubt,
        open_reviews={} if head.fork else {each.id: each for each in head.in_review if not is_expired(each, now)},
        withheld_for=list(withholding.subjects.values()),
        source_is_known=source_is_known,
    )


def _bring_up_to_date(items: list[Item], head: Head, in_doubt: list[str], now: int) -> None:
    """Apply what no record says: that a writer is dead, or that a review has expired or was withdrawn."""
    for item in [each for each in items if isinstance(each, Call | Question)]:
        if isinstance(item, Call) and item.effect in in_doubt:
            if item.status == "running" and not head.ended:
                rest = "and no other agent has taken over yet."
                items.append(
                    Note(at=head.updated_at, tone="crash", words="The agent stopped during", name=item.name, rest=rest)
                )
            item.status = "in_doubt"
        elif item.status in ("open", "awaiting_approval"):
            subject = head.subjects.get(_ids(item)[0] or "")
            item.status = "withdrawn" if subject is None else "expired" if is_expired(subject, now) else item.status


def _ids(item: Item) -> list[str | None]:
    return [item.review, item.intent] if isinstance(item, Call) else [item.id] if isinstance(item, Question) else []


def _is_for_a_person(item: Item, head: Head, withholding: Withholding) -> bool:
    if not isinstance(item, Question):
        return False
    if item.kind == "claim" and item.name in withholding.fields:
        return item.id in withholding.subjects
    return item.kind != "claim" or item.id in head.subjects or item.decided_by is not None


def _part_before(end: int, items: list[Item], withheld: WithheldItems) -> tuple[int, dict[int, Item]]:
    """Return where the part that ends at `end` starts, and its items. It is filled from the newest back."""
    start, chars, part = end, 0, dict[int, Item]()
    for start in itertools.islice(range(end - 1, -1, -1), PART_ITEMS):
        item = items[start]
        if isinstance(item, Said):
            item = replace(item, text=readable(_text(item)), record=None, heard=None)
            if not (item.text or item.is_cut_off):
                continue
        elif _is_left_out(item):
            continue
        part[start] = withheld.shown(start, item)
        if (chars := chars + len(readable(repr(item)))) > _PART_CHARS_MAX:
            break
    return start, dict(reversed(part.items()))


def _is_left_out(item: Item) -> bool:
    if isinstance(item, Call):
        return item.role == "model" and item.status == "applied"
    return isinstance(item, Question) and item.is_repeated


def _text(said: Said) -> str:
    if said.record is None:
        return said.text
    value = data_of(said.record)["value" if said.speaker == "customer" else "reply"]
    if said.heard is not None:
        return part_heard("" if value is None else value, said.heard)
    return "" if value is None and said.speaker == "agent" else text_of(content_of_value(value))
