"""The sources in a run's records and its journal."""

from collections.abc import Iterable, Iterator

from safepoint.core.conversation.tool_results import shown_part
from safepoint.core.customers.context import Context
from safepoint.core.engine.tools import arguments_of
from safepoint.core.evidence.own_words import is_model_response
from safepoint.core.evidence.sources import CONTEXT, INPUT, TRANSCRIPT, Source, SourceIndex
from safepoint.core.evidence.texts import Texts, whole_text
from safepoint.core.log import record_types as types
from safepoint.core.log.body import Body, read_body
from safepoint.core.log.entries import EffectEntry
from safepoint.core.log.journal import Journal
from safepoint.core.log.offloaded import Key
from safepoint.core.log.offloading import Recallable
from safepoint.core.log.records import Kind, Outcome, Record
from safepoint.core.log.view import data_of
from safepoint.core.state.values import Json

_HAS_ANSWER = frozenset({Outcome.APPLIED, Outcome.REJECTED})


def sources_of(body: Body | None) -> list[Source]:
    """Return the sources that a record holds by itself. An effect's outcome is taken from the journal."""
    match body:
        case types.MessageReceived():
            return [Source((TRANSCRIPT,), body.value, is_customers=True)]
        case types.SourceAdded():
            return [Source((body.id,), body.text)]
        case types.Signalled():
            return [Source((body.signal,), body.value)]
        case types.Decided(outcome=Outcome.HANDED_BACK):
            return [Source((body.name or "handoff",), each) for each in (body.value, body.note) if each is not None]
        case types.ToolCalled(result=dict() as result) if not is_model_response(result.get("value")):
            return [Source((body.tool, TRANSCRIPT), shown_part(result.get("value")), arguments=body.arguments)]
        case types.ToolCalled(error_type="EffectRejected"):
            return [Source((body.tool, TRANSCRIPT), body.reason, arguments=body.arguments)]
        case types.CallEnded(result=dict() as result) if not _is_a_models(body, result.get("value")):
            return [Source((body.function.rpartition(".")[2], body.function), result.get("value"))]
        case types.TurnStarted(cause={"type": "call", "value": carried}):  # What a live call brings from another run.
            return [
                Source((each.tool, TRANSCRIPT) if each.tool else (TRANSCRIPT,), each.text, is_customers=not each.tool)
                for each in Texts(carried).messages
            ]
    return []


def _is_a_models(call: types.CallEnded, result: Json) -> bool:
    return call.is_model or (call.attributes or {}).get("gen_ai.operation.name") == "chat" or is_model_response(result)


def effect_sources(journal: Journal, name: str, recalled: EffectEntry | None = None) -> list[Source]:
    """Return the effect's result, or the reason for which its provider rejected it, if it has either."""
    effect = recalled or journal.effects.get(name)
    if effect is None or effect.outcome not in _HAS_ANSWER or effect.is_offloaded:
        return []
    if effect.is_model or is_model_response(effect.value):
        return []
    if journal.conversation and (action := journal.conversation.actions.get(name)):
        return [
            Source((name, action.tool, TRANSCRIPT), shown_part(effect.value), arguments=arguments_of(journal, name))
        ]
    aliases = [alias for alias, recorded in journal.effect_aliases.items() if recorded == name]
    return [Source((name, *aliases), effect.value)]


class JournalSources:
    """Keeps the sources of the journal as it last was, so that an unchanged value is not prepared again."""

    def __init__(self) -> None:
        # By name and by the value's identity. Each entry has its value, which keeps that identity from being reused.
        self._sources: dict[tuple[str, int], tuple[Json, list[Source]]] = {}

    def index(self, journal: Journal, recalled: Iterable[tuple[Key, Recallable]] = ()) -> SourceIndex:
        last, self._sources = self._sources, {}
        for name, value in _values_of(journal):
            self._sources[name, id(value)] = last.get((name, id(value))) or (value, [Source((name,), value)])
        effects = {key[1]: each for key, each in recalled if isinstance(each, EffectEntry)}
        effects |= {name: each for name, each in journal.effects.items() if not each.is_offloaded}
        for name, effect in effects.items():
            key = f"{name} {effect.outcome} {len(journal.effect_aliases)}", id(effect.value)
            self._sources[key] = last.get(key) or (effect.value, effect_sources(journal, name, effect))
        return SourceIndex(source for _, sources in self._sources.values() for source in sources)


def _values_of(journal: Journal) -> Iterator[tuple[str, Json]]:
    if journal.input is not None:
        yield INPUT, journal.input
    for name, inbox in journal.inboxes.items():
        yield from ((name, value) for value in inbox.values.values())
    for name, handoff in journal.handoffs.items():
        yield from ((name, each) for each in (handoff.value, handoff.note) if each is not None)


def context_sources(context: Context | None) -> list[Source]:
    """Return the profile and the recent interactions. The session is left out, as its facts were claims."""
    parts = [context.profile, *context.recent] if context else []
    return [Source((CONTEXT,), whole_text(each), is_prepared=True) for each in parts if each]


def sources_in_log(records: Iterable[Record]) -> SourceIndex:
    """Return the sources that only the log keeps: added ones, signals, and the results of recorded calls."""
    wanted = (each for each in records if each.header.kind in (Kind.FENCE, Kind.SIGNAL, Kind.CALL))
    return SourceIndex(source for each in wanted for source in sources_of(read_body(each.header, data_of(each))))


class ConversationSources:
    """The sources of a conversation's run, as its history folds them.

    The results of recorded calls may be large, so an ended turn's are left in the log, and only their names are kept.
    """

    def __init__(self) -> None:
        self.index = SourceIndex()
        self.calls = SourceIndex()  # Of the turn in hand.
        self.earlier_calls: set[str] = set()
        self.added: set[str] = set()  # The digests of the sources that the code added.

    def apply(self, body: Body | None, journal: Journal) -> None:
        """Take in a record that the journal has not yet applied."""
        (self.calls if isinstance(body, types.CallEnded) else self.index).add(sources_of(body))
        if isinstance(body, types.SourceAdded):
            self.added.add(body.digest)
        elif isinstance(body, types.TurnEnded):
            self.earlier_calls.update(self.calls.names)
            self.calls = SourceIndex()
            for action in (body.changes or {}).get("actions", ()):  # These leave the journal.
                self.index.add(effect_sources(journal, action))
