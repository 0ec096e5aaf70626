"""The calibration page, which compares confidence with outcomes for one field at a time."""

from dataclasses import dataclass

from starlette.responses import Response

from safepoint.admin.calibration.report import Report
from safepoint.admin.calibration.stored import stored_reports
from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.errors import InvalidArgument

_DEFAULT_PERCENT = "3"
_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 464, 14, 264
# Tops for the error axis whose fifths are round numbers.
_ERROR_TOPS = (0.05, 0.1, 0.25, 0.5, 1.0)
_TICKS = 5


@dataclass(frozen=True, slots=True)
class Axes:
    """Maps shares to a chart's SVG coordinates: 0 to 1 across, and 0 to `top` upwards."""

    top: float = 1.0

    def x(self, share: float) -> float:
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def y(self, share: float) -> float:
        return round(_BOTTOM - share / self.top * (_BOTTOM - _TOP), 1)

    @property
    def ticks(self) -> list[tuple[float, float]]:
        return [(step / _TICKS, step / _TICKS * self.top) for step in range(_TICKS + 1)]


@signed_in
async def show(visit: Visit) -> Response:
    percent = visit.query("max_error_percent") or _DEFAULT_PERCENT
    policy = visit.site.connection.policy
    reports = await stored_reports(
        visit.backend.store, visit.viewer.tenant, policy, _share(percent), keep=lambda claim: not claim.awaits_review
    )
    report = next((each for each in reports if each.group == visit.query("field")), reports[0] if reports else None)
    risk = report and _risk_axes(report)
    return visit.render("calibration.html", reports=reports, report=report, percent=percent, unit=Axes(), risk=risk)


def _risk_axes(report: Report) -> Axes:
    rates = [point.error_rate for point in report.risk_coverage]
    highest = max(*rates, report.error_rate or 0, report.recommended_error_rate or 0, report.max_error or 0)
    return Axes(next((top for top in _ERROR_TOPS if highest <= top), 1.0))


def _share(percent: str) -> float:
    try:
        if 0 < float(percent) < 100:
            return float(percent) / 100
    except ValueError:
        pass
    raise InvalidArgument("The error limit must be a percentage above 0 and below 100, such as 3.")
