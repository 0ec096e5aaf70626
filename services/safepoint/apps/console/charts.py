"""Where a calibration report's points go on the two charts. The template draws them as SVG."""

from dataclasses import dataclass

from safepoint.admin.calibration import Report

_LEFT, _RIGHT, _TOP, _BOTTOM = 56, 464, 14, 264
# Tops for the error axis whose fifths are round numbers.
_ERROR_TOPS = (0.05, 0.1, 0.25, 0.5, 1.0)
_TICKS = 5


@dataclass(frozen=True, slots=True)
class Axes:
    """Shares from 0 to 1 across, and from 0 to `top` up."""

    top: float = 1.0

    def x(self, share: float) -> float:
        return round(_LEFT + share * (_RIGHT - _LEFT), 1)

    def y(self, share: float) -> float:
        return round(_BOTTOM - share / self.top * (_BOTTOM - _TOP), 1)

    @property
    def ticks(self) -> list[tuple[float, float]]:
        return [(step / _TICKS, step / _TICKS * self.top) for step in range(_TICKS + 1)]


def risk_axes(report: Report) -> Axes:
    rates = [point.error_rate for point in report.risk_coverage]
    highest = max(*rates, report.error_rate or 0, report.recommended_error_rate or 0, report.max_error or 0)
    return Axes(next((top for top in _ERROR_TOPS if highest <= top), 1.0))
