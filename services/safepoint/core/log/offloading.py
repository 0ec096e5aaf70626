"""Chooses what a snapshot leaves out of the journal, so that a long run costs what a short one does.

Only what no later record can change is offloaded. Nothing is written for it but a row of the index: the records
since the last snapshot still fold to the entry, and `sdk/chain/recall.py` reads them if the code asks for it again.
"""

from collections import defaultdict
from collections.abc import Container, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import orjson

from safepoint.core.evidence.sources import name_key
from safepoint.core.log.entries import ClaimEntry, EffectEntry, RequestEntry
from safepoint.core.log.facts import UNDECIDED, claims_without_bearing
from safepoint.core.log.journal import SLEEP_PREFIX, Journal
from safepoint.core.log.offloaded import Key, Offloaded

# Up to this many bytes of finished entries stay, which is all of an ordinary run's.
ENTRY_BYTES_MAX = 16 * 1024
# The same for the names of steps and sleeps, and the ids of signals.
NAMES_MAX = 100
# Of an entry without its values.
ENTRY_BYTES = 200
# The entry of an unseen effect stays in any case, so only a larger value is worth taking out of it.
_UNSEEN_BYTES_MIN = 1024

Recallable = EffectEntry | RequestEntry


@dataclass(slots=True)
class Needed:
    """What a writer's host looks up in the journal itself, and so must stay there."""

    steps: bool = False
    requests: bool = False


def size_of(entry: Recallable | ClaimEntry) -> int:
    values = (entry.value, entry.declared) if isinstance(entry, EffectEntry) else entry.value
    return ENTRY_BYTES + len(orjson.dumps(values))


def final_entries(journal: Journal) -> Iterator[tuple[Key, Recallable]]:
    """Yield the effects, proposals and handoffs that no later record can change."""
    yield from ((("effect", name), each) for name, each in journal.effects.items() if each.has_final_result)
    yield from ((("proposal", name), each) for name, each in journal.proposals.items() if each.outcome)
    yield from ((("handoff", name), each) for name, each in journal.handoffs.items() if each.outcome and each.passed)


def excess_bytes(journal: Journal) -> int:
    """Return about how many bytes the next snapshot would leave out."""
    return sum(_entries_to_offload(journal, Needed()).values())


def offloaded(journal: Journal, needed: Needed, first: int, last: int, now: int) -> Journal | None:
    """Return a copy of the journal for a snapshot, or None if it is small enough as it is.

    `first` and `last` are the depths of the last snapshot, or of the root, and of the last record.
    """
    leaving = _entries_to_offload(journal, needed)
    steps = set() if needed.steps or journal.conversation else journal.steps
    sleeps = {name for name, due in journal.timers.items() if name.startswith(SLEEP_PREFIX) and due < now}
    has_many_names = len(steps) + len(sleeps) + sum(len(each.ids) for each in journal.inboxes.values()) > NAMES_MAX
    if not (leaving or has_many_names):
        return None
    index = journal.offloaded.model_copy() if journal.offloaded else Offloaded()
    lean, listed, located = journal.model_copy(update={"offloaded": index}), list[Key](), list[Key]()
    for key in leaving:
        if key[0] == "claim":
            listed.append(("claim", journal.claims[key[1]].field, journal.claims[key[1]].fingerprint))
        else:
            located.append(key)
            if key[0] == "handoff" or (key[0] == "effect" and name_key(key[1]) != key[1]):
                listed.append(("source", name_key(key[1])))  # As evidence cites it.
    lean.effects = {
        name: each.without_result() if ("effect", name) in leaving else each
        for name, each in journal.effects.items()
        if ("effect", name) not in leaving or name in journal.unseen_effects
    }
    lean.proposals = {name: each for name, each in journal.proposals.items() if ("proposal", name) not in leaving}
    lean.handoffs = {name: each for name, each in journal.handoffs.items() if ("handoff", name) not in leaving}
    lean.claims = {key: each for key, each in journal.claims.items() if ("claim", key) not in leaving}
    if has_many_names:
        listed += [("sleep", name) for name in sleeps]
        lean.timers = {name: due for name, due in journal.timers.items() if name not in sleeps}
        listed += [("signal", name, each) for name, inbox in journal.inboxes.items() for each in inbox.ids]
        lean.inboxes = {
            name: inbox.model_copy(update={"ids": set(), "ids_offloaded": inbox.arrived})
            for name, inbox in journal.inboxes.items()
        }
    if has_many_names and steps:
        listed += [("step", name) for name in steps - journal.step_calls.keys()]
        listed += [("step_call", name, call.arguments) for name, call in journal.step_calls.items()]
        located += [("step", name) for name in journal.step_calls]
        lean.steps, lean.step_calls, index.has_steps = set(), {}, True
    index.add(listed, located, first, last)
    return lean


def offload_as(journal: Journal, lean: Journal) -> None:
    """Take out of `journal` what a snapshot's journal, `lean`, has left out. `journal` may have read more signals."""
    if (index := lean.offloaded) is None:
        return
    journal.offloaded = index
    tables: list[tuple[dict[str, Any], Container[str]]] = [
        (journal.effects, lean.effects),
        (journal.proposals, lean.proposals),
        (journal.handoffs, lean.handoffs),
        (journal.claims, lean.claims),
        (journal.step_calls, lean.step_calls),
        (journal.timers, lean.timers),
    ]
    for entries, kept in tables:
        for name in [name for name in entries if name not in kept]:
            del entries[name]
    journal.effects.update({name: each for name, each in lean.effects.items() if each.is_offloaded})
    journal.steps &= lean.steps
    for name, inbox in journal.inboxes.items():
        arrived, inbox.ids = inbox.arrived, {each for each in inbox.ids if not index.lists(("signal", name, each))}
        inbox.ids_offloaded = arrived - len(inbox.ids)


def _entries_to_offload(journal: Journal, needed: Needed) -> dict[Key, int]:
    """Return the entries that should leave, with their sizes.

    A few stay: the first, which code that starts from the top asks for at each opening, and the last.
    """
    if journal.conversation:  # The end of each turn removes its entries.
        return {}
    sizes: dict[Key, int] = {}
    for key, entry in final_entries(journal):
        if key[0] == "effect":
            if (size := size_of(entry)) >= _UNSEEN_BYTES_MIN or key[1] not in journal.unseen_effects:
                sizes[key] = size
        elif not needed.requests:
            sizes[key] = size_of(entry)
    for claim_id in _spent_claims(journal.claims):
        sizes["claim", claim_id] = size_of(journal.claims[claim_id])
    if sum(sizes.values()) <= ENTRY_BYTES_MAX:
        return {}
    recallable = [key for key in sizes if key[0] != "claim"]
    for keys in (recallable, recallable[::-1]):
        room = ENTRY_BYTES_MAX // 8
        for key in keys:
            if key in sizes and sizes[key] <= room:
                room -= sizes.pop(key)
    return sizes


def _spent_claims(claims: Mapping[str, ClaimEntry]) -> Iterator[str]:
    """Yield the claims that no fact depends on, of those that no verdict or decision can reach.

    An answer to an undecided claim may be in the log and not yet read, unless a later claim's verdict has been.
    """
    by_field: defaultdict[str, list[str]] = defaultdict(list)
    for claim_id, claim in claims.items():
        by_field[claim.field].append(claim_id)
    for ids in (each for each in by_field.values() if len(each) > 1):
        count = 0
        for number, claim in enumerate((claims[each] for each in ids), start=1):
            if claim.sampled:
                break
            if claim.outcome is not None:
                count = number - (claim.outcome in UNDECIDED)
        yield from claims_without_bearing({each: claims[each] for each in ids[:count]})
