"""What a fork starts from."""

from jsonpointer import JsonPointerException

from safepoint.core.errors import NotFound
from safepoint.core.log.entries import ANY_ARGUMENTS, EffectEntry
from safepoint.core.log.facts import UNDECIDED
from safepoint.core.log.history import pointer_to
from safepoint.core.log.journal import Journal
from safepoint.core.log.records import Outcome
from safepoint.core.state.values import Json


def set_paths(state: Json, values: dict[str, Json]) -> Json:
    for path, value in values.items():
        try:
            state = pointer_to(path).set(state, value, inplace=bool(path))
        except (JsonPointerException, LookupError, TypeError):
            raise NotFound(f"The state has no place for {path!r}. `safepoint runs show` prints the state.") from None
    return state


def forked_journal(journal: Journal, results: dict[str, Json]) -> Journal:
    """Return a fork's journal. It leaves out what was open, as verdicts and decisions go only to the original."""
    given = {
        name: EffectEntry(id="", arguments=ANY_ARGUMENTS, key="", since=0, outcome=Outcome.APPLIED, value=value)
        for name, value in results.items()
    }
    effects = {name: each for name, each in journal.effects.items() if each.outcome} | given
    aliases = {alias: name for alias, name in journal.effect_aliases.items() if name in effects and alias not in given}
    return journal.model_copy(
        update={
            "answers": 0,
            "result": None,
            "conversation": None,
            "effects": effects,
            "unseen_effects": {},
            "sources": {},
            "source_bytes": 0,
            "effect_aliases": aliases,
            "claims": {key: each for key, each in journal.claims.items() if each.outcome not in UNDECIDED},
            "proposals": {name: each for name, each in journal.proposals.items() if each.outcome},
            "handoffs": {name: each for name, each in journal.handoffs.items() if each.outcome},
        }
    )
