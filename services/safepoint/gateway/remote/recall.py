"""What a remote agent has been told during its opening.

The SDK keeps this in memory. Any copy of the gateway may serve the next request, so here it is read from the headers
of the opening's records. The next opening starts with none of it.
"""

from dataclasses import dataclass, field

from safepoint.core.log.journal import Journal
from safepoint.core.log.records import Header, Kind, Outcome

# The agent was sent an effect's recorded outcome.
EFFECT_REPORTED = "effect_reported"
# The agent recorded an outcome that the code which asked for the effect will not get.
EFFECT_OUTLIVED_CALLER = "effect_outlived_caller"
# The agent asked after a handoff with a summary that may differ from the recorded one.
HANDOFF_REPEATED = "handoff_repeated"


@dataclass(slots=True)
class Recall:
    # The effects whose outcomes the agent has, each with the number of the request that gave or reported it.
    effects: dict[str, int] = field(default_factory=dict)
    summaries: dict[str, str] = field(default_factory=dict)  # A hash of each repeated handoff's last summary.

    def apply(self, header: Header, seq: int) -> None:
        name = header.name or ""
        if header.kind is Kind.RESULT:
            if header.outcome is not Outcome.NOT_APPLIED and header.event != EFFECT_OUTLIVED_CALLER:
                self.effects.setdefault(name, seq)
        elif header.kind is Kind.FENCE and header.event == EFFECT_REPORTED:
            self.effects.setdefault(name, seq)
        elif header.kind is Kind.FENCE and header.event == HANDOFF_REPEATED:
            self.summaries[name] = (header.attributes or {})["summary"]

    def effects_seen_before(self, seq: int) -> set[str]:
        """Return the effects whose outcomes the agent had when it sent this request, however often it is retried."""
        return {name for name, told in self.effects.items() if told < seq}

    def may_lack_something(self, journal: Journal) -> bool:
        """Whether records earlier than those applied could add anything that a later request depends on."""
        unknown = journal.unseen_effects.keys() - self.effects.keys()
        return bool(journal.interrupted_handoffs) or any(journal.effects[name].outcome for name in unknown)
