"""Which runs an export or a replay is of."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from safepoint.core.errors import InvalidArgument
from safepoint.core.log.exported import ExportedRun
from safepoint.core.ports import RunFilter
from safepoint.core.times import to_datetime


@dataclass(frozen=True, slots=True)
class RunChoice:
    """The runs with these ids, or else those that pass the filter: at most `limit`, newest first."""

    tenant: str
    where: RunFilter
    ids: Sequence[str] = ()
    limit: int | None = None

    def __post_init__(self) -> None:
        if self.ids and (self._conditions() or self.limit):
            raise InvalidArgument("Give the runs' ids or a filter such as --since, not both.")

    @property
    def is_everything(self) -> bool:
        return not (self.ids or self._conditions() or self.limit)

    def page(self, rows: int) -> RunFilter:
        return replace(self.where, tenant=self.tenant, limit=rows)

    def matches(self, run: ExportedRun) -> bool:
        """Whether a line of a file is chosen, apart from `limit`. A file may be of any tenant."""
        where = self.where
        return (
            (not self.ids or run.id in self.ids)
            and where.agent in (None, run.agent)
            and where.outcome in (None, run.outcome)
            and (where.labels or {}).items() <= run.labels.items()
            and (where.since is None or run.created_at >= to_datetime(where.since))
            and (where.until is None or run.created_at < to_datetime(where.until))
        )

    def describe(self) -> str:
        """Return the choice for the audit trail. Ids are only counted, as an id may name a customer."""
        if self.ids:
            return f"{len(set(self.ids))} by id"
        conditions = {**self._conditions(), **({"limit": str(self.limit)} if self.limit else {})}
        return " ".join(f"{name}={value}" for name, value in conditions.items()) or "all"

    def _conditions(self) -> Mapping[str, str]:
        where = self.where
        times = {"since": where.since, "until": where.until}
        named = {name: to_datetime(at).isoformat(timespec="seconds") for name, at in times.items() if at is not None}
        named |= {name: value for name, value in {"agent": where.agent, "outcome": where.outcome}.items() if value}
        return named | {f"label.{name}": value for name, value in (where.labels or {}).items()}
