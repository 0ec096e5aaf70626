"""Confidence against outcome, for one field at a time."""

from starlette.responses import Response

from safepoint.admin.calibration import stored_reports
from safepoint.apps.console.charts import Axes, risk_axes
from safepoint.apps.console.visit import Visit, signed_in
from safepoint.core.errors import InvalidArgument

_DEFAULT_PERCENT = "3"


@signed_in
async def show(visit: Visit) -> Response:
    percent = visit.query("max_error_percent") or _DEFAULT_PERCENT
    policy = visit.site.connection.policy
    reports = await stored_reports(
        visit.backend.store, visit.viewer.tenant, policy, _share(percent), keep=lambda claim: not claim.awaits_review
    )
    report = next((each for each in reports if each.group == visit.query("field")), reports[0] if reports else None)
    return visit.render(
        "calibration.html",
        reports=reports,
        report=report,
        percent=percent,
        unit=Axes(),
        risk=report and risk_axes(report),
    )


def _share(percent: str) -> float:
    try:
        if 0 < float(percent) < 100:
            return float(percent) / 100
    except ValueError:
        pass
    raise InvalidArgument("The error limit must be a percentage above 0 and below 100, such as 3.")
