"""Makes the addresses that lead from a figure to the runs that it counts."""

from dataclasses import dataclass, replace
from datetime import datetime
from typing import Self

from safepoint.apps.console.rendering import url
from safepoint.core.reports.results import IntervalFigures
from safepoint.core.reports.traits import Trait

# The filter that selects the runs behind each of a report's shares.
SHARE_TRAITS = {
    "no_person": Trait.NO_PERSON,
    "handed_off": Trait.HANDOFF,
    "tool_trouble": Trait.TOOL_TROUBLE,
    "repeat_contacts": Trait.REPEAT_CONTACT,
    "came_back": Trait.CAME_BACK,
}


@dataclass(frozen=True, slots=True)
class RunsLink:
    """Some of a report's runs. Calling it with further filters gives the address of their list."""

    since: datetime
    until: datetime
    label: tuple[str, str | None] | None = None

    def __call__(self, **filters: object) -> str:
        if self.label is not None:
            name, value = self.label
            filters |= {"without_label": name} if value is None else {f"label.{name}": value}
        return url("/runs", since=self.since.isoformat(), until=self.until.isoformat(), forks="no", **filters)

    def during(self, interval: IntervalFigures) -> Self:
        return replace(self, since=interval.start, until=interval.end)

    def in_group(self, label: str, value: str | None) -> Self:
        return replace(self, label=(label, value))

    def of_share(self, figure: str) -> str:
        """Return the address for a share, named as a comparison names it: `no_person` or `outcome=resolved`."""
        kind, _, outcome = figure.partition("=")
        return self(outcome=outcome) if kind == "outcome" else self(having=SHARE_TRAITS[figure])
