"""The calibration page: a verdict for each field, and the evidence for one field at a time."""

from dataclasses import dataclass
from datetime import datetime

from starlette.responses import Response

from safepoint.admin.calibration.budgets import ThresholdChange, threshold_history
from safepoint.admin.calibration.fields import FieldCalibration, JudgedBudget, calibration_of
from safepoint.admin.calibration.verdicts import DEFAULT_MAX_ERROR
from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.errors import InvalidArgument
from safepoint.core.times import to_datetime

HISTORIES_MAX = 5

_LEFT, _RIGHT, _TOP, _BOTTOM = 62, 460, 14, 258
# Tops for the error axis whose fifths are round numbers.
_ERROR_TOPS = (0.05, 0.1, 0.25, 0.5, 1.0)
# Likewise, bottoms for the axis of thresholds.
_THRESHOLD_BOTTOMS = (0.95, 0.9, 0.75, 0.5, 0.0)
_TICKS = 5


@dataclass(frozen=True, slots=True)
class Axes:
    """Maps shares to a chart's SVG coordinates: 0 to 1 across, and `bottom` to `top` upwards."""

    top: float = 1.0
    bottom: float = 0.0

    def x(self, share: float) -> float:
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def y(self, share: float) -> float:
        return round(_BOTTOM - (share - self.bottom) / (self.top - self.bottom) * (_BOTTOM - _TOP), 1)

    @property
    def ticks(self) -> list[tuple[float, float]]:
        return [(step / _TICKS, self.bottom + step / _TICKS * (self.top - self.bottom)) for step in range(_TICKS + 1)]


@dataclass(frozen=True, slots=True)
class History:
    """A budget's changes of threshold, oldest first."""

    budget: JudgedBudget
    changes: list[ThresholdChange]
    now: datetime

    @property
    def axes(self) -> Axes:
        lowest = min((each.threshold for each in self.changes if each.threshold is not None), default=0.0)
        return Axes(bottom=next((each for each in _THRESHOLD_BOTTOMS if each < lowest), 0.0))

    @property
    def spans(self) -> list[tuple[float, float, ThresholdChange]]:
        """Return from where to where each threshold was in force, as shares of the time until now."""
        first = min(each.at for each in self.changes)
        seconds = max((max(self.now, *(each.at for each in self.changes)) - first).total_seconds(), 1e-6)
        starts = [(each.at - first).total_seconds() / seconds for each in self.changes]
        return list(zip(starts, [*starts[1:], 1.0], self.changes, strict=True))


@signed_in
async def show(visit: Visit) -> Response:
    backend, tenant, percent = visit.backend, visit.viewer.tenant, visit.query("max_error_percent")
    policy, limit = visit.site.connection.policy, percent and _share(percent)
    found = await calibration_of(backend, tenant, policy, limit or None, keep=lambda claim: not claim.awaits_review)
    fields = sorted(found.fields, key=lambda each: each.verdict.kind.urgency)
    field = next((each for each in fields if each.name == visit.query("field")), fields[0] if fields else None)
    histories = [
        History(each, await threshold_history(backend.store, tenant, each.status), to_datetime(backend.now()))
        for each in (field.budgets[:HISTORIES_MAX] if field else [])
    ]
    return visit.render(
        "calibration.html",
        fields=fields,
        field=field,
        histories=histories,
        percent=percent,
        default_percent=f"{DEFAULT_MAX_ERROR * 100:g}",
        unit=Axes(),
        risk=field and _risk_axes(field),
    )


def _risk_axes(field: FieldCalibration) -> Axes:
    report, verdict = field.report, field.verdict
    rates = [report.error_rate or 0, *(point.error_rate for point in report.risk_coverage)] if report else []
    highest = max([*rates, verdict.max_error, verdict.suggested.error_rate if verdict.suggested else 0])
    return Axes(next((top for top in _ERROR_TOPS if highest <= top), 1.0))


def _share(percent: str) -> float:
    try:
        if 0 < float(percent) < 100:
            return float(percent) / 100
    except ValueError:
        pass
    raise InvalidArgument("The error limit must be a percentage above 0 and below 100, such as 3.")
