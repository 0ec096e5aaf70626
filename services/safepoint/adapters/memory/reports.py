"""The queries behind reports, in memory."""

from safepoint.adapters.memory.tables import Tables
from safepoint.core.log.records import ANONYMOUS_CALL
from safepoint.core.ports import RunFilter, RunRow
from safepoint.core.reports.tally import Tally
from safepoint.core.reports.traits import RUN_COUNTS, TOOL_COUNTS, WEEK_MICROSECONDS, ReportedRun, Trait


def reported(tables: Tables, run: RunRow, by: str | None) -> ReportedRun:
    head, key = run.head, run.ref.key
    near = [
        (other.head.created_at, other.ref.key)
        for other in (tables.runs.values() if head.customer and not head.fork else ())
        if (other.ref.tenant, other.head.customer, other.head.fork) == (run.ref.tenant, head.customer, False)
        and abs(other.head.created_at - head.created_at) <= WEEK_MICROSECONDS
        and not has_moved(tables, other)
    ]
    return ReportedRun(
        created_at=head.created_at,
        key=key,
        group=head.labels.get(by or ""),
        outcome=head.outcome,
        has_customer=head.customer is not None,
        repeat_contact=any(each < (head.created_at, key) for each in near),
        came_back=any(each > (head.created_at, key) for each in near),
        moved=has_moved(tables, run),
        tally=tables.tally(key),
    )


def has_moved(tables: Tables, run: RunRow) -> bool:
    tally = tables.tally(run.ref.key) if run.head.customer else None
    return tally is not None and ANONYMOUS_CALL in tally.counts


def has_figures(tables: Tables, run: RunRow, where: RunFilter) -> bool:
    """Whether the run passes the filters that lead from a report's figures."""
    if where.having is None and where.tool is None and where.reply_ms_min is None:
        return True
    found = reported(tables, run, None)
    tally = found.tally or Tally()
    tools = [counts for name, counts in tally.tools.items() if where.tool in (None, name)]
    traits: dict[Trait | None, bool] = {
        None: True,
        Trait.OPEN: found.outcome is None,
        Trait.UNCOUNTED: found.tally is None,
        Trait.NO_PERSON: found.tally is not None and "person" not in tally.counts,
        Trait.REPEAT_CONTACT: found.repeat_contact,
        Trait.CAME_BACK: found.came_back,
    }
    for trait, name in RUN_COUNTS.items():
        traits[trait] = name in tally.counts
    for trait, names in TOOL_COUNTS.items():
        traits[trait] = any(each.get(name) for each in tools for name in names)
    is_slow = where.reply_ms_min is None or any(int(each) >= where.reply_ms_min for each in tally.reply_ms)
    return traits[where.having] and is_slow and (where.tool is None or bool(tools))
